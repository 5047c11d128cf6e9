"""Scoring and serving a trained run."""
