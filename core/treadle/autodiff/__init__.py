"""Derivatives of kernels, from IR to IR.

`flatten` makes one function in which every flow of a derivative is an op, and `activity` finds the ops that matter.
`forward` then adds tangents. `adjoint` drives the other mode: `replay` makes the function free of side effects, so
that any part of it can run again, and `reverse` and `loops` append its adjoint.
"""
