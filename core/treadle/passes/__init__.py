"""Analyses and rewrites of the IR that do not depend on how code is emitted."""
