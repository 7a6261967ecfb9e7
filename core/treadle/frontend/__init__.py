"""From Python source to IR.

Lowering is partial evaluation: whatever is known at compile time stays a Python object, and the rest is a `Typed`
value made of scalar IR values. Read `values`, `literals` and `lowering` first.

| Files | Job |
|---|---|
| kernel, function, gradients, module | The decorators, and what they record |
| source, lambdas, scope, statics, library | A function's text, and the names that it sees |
| lowering, context | One attempt at a function, and the lessons that make it try again |
| control, loops, iterators, assignments, variables | Statements |
| expressions, operators, access, constructors | Expressions |
| calls, overloads, patterns, references, given_rules | Calls |
| places, arrays, indirect, local_arrays | What can be read and assigned to |
| host_kernel, map_kernel | Kernels that have no source |
| diagnostics, advice, limits | Errors |
"""
