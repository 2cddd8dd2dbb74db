"""NumPy's functions, written over the ops."""
