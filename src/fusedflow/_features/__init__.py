"""Features built on compiled functions: sessions, training, serving, clusters and user-defined ops."""
