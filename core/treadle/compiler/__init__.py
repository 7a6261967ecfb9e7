"""The pipeline from a kernel to loaded machine code, and the disk cache."""
