"""Measurements behind docs/performance.md. Run each from the root with `python -m`."""
