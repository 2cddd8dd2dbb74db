"""What is built on compiled functions: sessions, training, serving, clusters and new ops."""
