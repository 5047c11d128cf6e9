"""Finds the NumPy type of a stored tensor."""

import numpy as np


def dtype_named(name: str) -> np.dtype:
    """Returns the type with this name: one of NumPy's own, or "bfloat16"."""
    if name == "bfloat16":
        import ml_dtypes  # It takes longer to import than all that reads the data.

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)
