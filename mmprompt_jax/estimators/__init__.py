"""scikit-learn estimators, which train and predict without a workdir."""
