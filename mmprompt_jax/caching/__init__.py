"""Computes once what training cannot change, and keeps it on disk."""
