"""Parallel primitives: sums, scans, sorts, run lengths and casts, on any device and any framework's tensors."""

from treadle.algorithms.cast import array_cast
from treadle.algorithms.reduce import array_inner, array_sum
from treadle.algorithms.runs import runlength_encode
from treadle.algorithms.scan import array_scan, array_scan_temp_storage_size
from treadle.algorithms.segments import segmented_sort_pairs
from treadle.algorithms.sort import radix_sort_pairs

__all__ = [
    "array_cast",
    "array_inner",
    "array_scan",
    "array_scan_temp_storage_size",
    "array_sum",
    "radix_sort_pairs",
    "runlength_encode",
    "segmented_sort_pairs",
]
