"""Ways to adapt a frozen backbone, one to a file. `config/defaults.py` lists them."""
