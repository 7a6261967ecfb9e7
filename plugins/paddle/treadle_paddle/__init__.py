"""Treadle's plugin for Paddle."""
