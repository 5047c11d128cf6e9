"""Writes a folder that predicts by itself."""
