"""The models that need modules of their own, beyond the shared encoder and towers."""
