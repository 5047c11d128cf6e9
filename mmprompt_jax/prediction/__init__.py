"""Predictions from a trained run or from its export."""
