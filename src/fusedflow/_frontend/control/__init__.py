"""Branches and loops: the functions that users call, and the ops that they record, with all their rules."""
