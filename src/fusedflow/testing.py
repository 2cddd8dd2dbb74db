"""For the authors of ops: the checker that the built-in ops pass, and a plugin for the length of one test."""

from fusedflow._features.authoring.checker import check_op
from fusedflow._features.authoring.discovery import load_plugin

__all__ = ["check_op", "load_plugin"]
