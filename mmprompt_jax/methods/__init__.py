"""Ways to adapt a frozen backbone, one to a file. Each fills in a `Tuning` for every layer."""
