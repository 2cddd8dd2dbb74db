"""Helpers for the authors of plugins: checkers for ops and rewrites, and `load_plugin`, which loads one briefly."""

from fusedflow._features.authoring.checker import check_op, check_rewrite
from fusedflow._features.authoring.discovery import load_plugin

__all__ = ["check_op", "check_rewrite", "load_plugin"]
