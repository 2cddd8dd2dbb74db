"""Structured control flow: the functions that users call, the ops that they record, and those ops' rules."""
