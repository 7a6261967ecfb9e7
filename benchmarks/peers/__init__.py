"""The work of `workloads.py` in other libraries, on all cores. Each module has `CASES`, as `measure.py` describes."""
