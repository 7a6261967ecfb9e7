"""Treadle's plugin for JAX."""
