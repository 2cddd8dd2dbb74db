"""Training: optimizers, and checkpoints of their state."""
