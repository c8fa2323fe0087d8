"""How each kind of Python value is stored and restored."""
