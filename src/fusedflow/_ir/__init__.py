"""The graph IR: specs, ops, nodes, and their evaluation on NumPy."""
