"""Dynamic batching: concurrent calls of one function are merged, and run as one call."""
