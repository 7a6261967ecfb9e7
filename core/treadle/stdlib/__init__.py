"""The built-ins. Nearly all are written in the kernel language, on the few tools in `toolkit.py`."""
