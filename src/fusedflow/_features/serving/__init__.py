"""Dynamic batching: concurrent calls of one function, run as one."""
