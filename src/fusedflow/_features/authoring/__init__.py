"""New ops from plain Python, and finding the plugins that publish them."""
