"""From files as users have them to NumPy batches. Nothing here imports JAX."""
