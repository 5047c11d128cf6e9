"""The published datasets, as their authors lay them out."""
