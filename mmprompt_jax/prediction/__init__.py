"""Predictions from a trained run."""
