"""The half of `op` that knows no framework."""
