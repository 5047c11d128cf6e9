"""Flax modules. They know nothing of files, flags or the training loop."""
