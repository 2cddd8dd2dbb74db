"""Test helpers for the authors of ops: `check_op` verifies an op's rules, and `load_plugin` loads a plugin briefly."""

from fusedflow._features.authoring.checker import check_op
from fusedflow._features.authoring.discovery import load_plugin

__all__ = ["check_op", "load_plugin"]
