"""Prepares a source once, and reads the prepared dataset back."""
