"""NumPy's functions, implemented in terms of the ops."""
