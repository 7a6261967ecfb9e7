"""The NanoVDB format, in NumPy: its layout, and how grids are checked, built, read and written."""
