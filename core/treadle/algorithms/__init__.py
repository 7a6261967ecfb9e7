"""Parallel primitives, written as kernels. `treadle.utils` has their public names."""
