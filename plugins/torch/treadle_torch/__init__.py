"""Treadle's plugin for PyTorch."""
