"""Keeping the state of a long job."""
