"""How each kind of input is decoded and made ready for a model."""
