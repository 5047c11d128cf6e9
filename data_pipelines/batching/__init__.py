"""Chooses the examples of each step, and lays them out as arrays."""
