"""From Python source to IR.

Lowering is partial evaluation: whatever is known at compile time stays a Python object, and the rest is a `Typed`
value made of scalar IR values.
"""
