"""Reads pretrained checkpoints, strictly and without torch."""
