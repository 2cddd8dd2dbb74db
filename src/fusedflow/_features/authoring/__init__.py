"""User-defined ops, written in plain Python, and the discovery of the plugins that register them."""
