"""The operator that a declaration describes."""

import warnings
from collections.abc import Sequence
from typing import Any

from treadle.compiler.program import program_of
from treadle.frontend.kernel import Kernel
from treadle.interop.ops import dtypes
from treadle.interop.ops.declaration import Declaration, Resolution
from treadle.interop.ops.objects import unstamped
from treadle.interop.ops.observing import FunctionWatch, observing
from treadle.interop.ops.operator import Operator
from treadle.interop.ops.specs import TensorSpec, read_only, size_of, viewed
from treadle.interop.ops.watching import Watch, Watched
from treadle.runtime import handle_ids
from treadle.runtime.array import array
from treadle.runtime.copying import copy
from treadle.runtime.creation import empty
from treadle.runtime.device import Device
from treadle.runtime.launch import launch
from treadle.runtime.tensor_values import TensorValue
from treadle.types import scalars
from treadle.types.aliases import vec3
from treadle.types.arrays import ArrayType
from treadle.types.describe import is_generic


class Primal(Operator):
    """After the inputs, it takes new points for each mesh at a position in `with_points`."""

    def __init__(self, declaration: Declaration, with_points: tuple[int, ...] = ()) -> None:
        self.declaration, self.with_points = declaration, with_points
        self._checked: set[Kernel] = set()
        self.reads_only_tensors = False  # as far as is known
        self.captured_ids: set[int] = set()
        super().__init__(declaration.name, len(declaration.inputs) + len(with_points), len(declaration.results), self)
        self.indirect_inputs = [  # those that may lead to objects or arrays
            (k, type_, f"`{name}` of op `{self.name}`")
            for k, name in enumerate(declaration.inputs)
            if not _is_only_numbers(type_ := declaration.parameters[name].type)
        ]

    def watch(self, operator: Operator) -> Operator:
        return Watched(operator, Watch(self) if self.declaration.is_kernel else FunctionWatch(self))

    def kernel_for(self, resolution: Resolution) -> Kernel:
        declaration = self.declaration
        kernel = declaration.body
        if kernel.is_generic:
            kernel = kernel.instantiate([resolution.types[name] for name in declaration.parameters])
        if kernel in self._checked:
            return kernel
        program = program_of(kernel)
        for name, place in program.signature.arrays.items():
            is_input = name.partition(".")[0] not in declaration.results
            if is_input and program.signature.leaf_offsets[place.data] in program.written:
                remedy = "pass it as a parameter of its own" if "." in name else "name it in `outputs` or `inout`"
                raise ValueError(f"kernel `{self.name}` writes to `{name}`, but an op never changes an input: {remedy}")
        if declaration.defaults_to_one_thread and any(op.name == "tid" for op in program.lowered.body.walk()):
            warnings.warn(
                f"op `{self.name}` runs only one thread, since `dim` defaults to the shape of its output "
                f"`{declaration.results[0]}`; pass `dim=` the name of the input that `tid()` indexes, or else 1",
                stacklevel=2,
            )
        is_closed = not program.uses_handles and not any("." in name for name in program.signature.arrays)
        self.reads_only_tensors = is_closed and (self.reads_only_tensors or not self._checked)
        if program.uses_handles:
            self.captured_ids |= handle_ids.constants_in(program)
        self._checked.add(kernel)
        return kernel

    def _results(self, specs: Sequence[Any]) -> Sequence[TensorSpec]:
        declaration = self.declaration
        self._points(specs)
        resolution = declaration.resolve(specs)
        if declaration.is_kernel and not self._checked:
            self.kernel_for(resolution)  # so that a tracer learns whether there is anything to watch
        arrays, given = resolution.arrays, dict(zip(declaration.inputs, specs, strict=False))
        updated = [
            arrays[name] if _needs_widening(given[name], arrays[name]) else given[name] for name in declaration.inout
        ]
        return [*(arrays[name] for name in declaration.outputs), *updated]

    def _execute(self, specs: Sequence[Any], operands: Sequence[Any], results: Sequence[array], device: Device) -> None:
        declaration = self.declaration
        resolution, operands = declaration.resolve(specs), list(operands)
        for k, position, spec in self._points(specs):
            operands[k] = operands[k]._with_points(viewed(operands[position], spec))
        values = {
            name: self._argument(name, spec, operand, resolution)
            for name, spec, operand in zip(declaration.inputs, specs, operands, strict=False)
        }
        for name, result in zip(declaration.results, results, strict=True):
            shape, dtype = resolution.arrays[name]
            target = viewed(result, TensorSpec(shape or (1,) * resolution.types[name].ndim, dtype))
            if name in values:
                copy(target, values[name])
            values[name] = target
        if declaration.is_kernel:
            arguments = [values[name] for name in declaration.parameters]
            launch(self.kernel_for(resolution), resolution.dim, arguments, device=device)
            return
        with observing([*operands, *results, *values.values()]):
            if declaration.body(**values) is not None:
                raise TypeError(f"the function of op `{self.name}` must write to its outputs, and return nothing")

    def _points(self, specs: Sequence[Any]) -> list[tuple[int, int, TensorSpec]]:
        """The position of each mesh that brings its points, of those, and what they are."""
        found = []
        for position, k in enumerate(self.with_points, len(self.declaration.inputs)):
            what, count = f"`{self.operand_names[position]}` of op `{self.name}`", len(unstamped(specs[k]).points)
            if not isinstance(specs[position], TensorSpec):
                raise TypeError(f"{what} must be a tensor, not {type(specs[position]).__name__}")
            points = dtypes.as_elements(specs[position], ArrayType(vec3), what)
            if points.shape[0] != count:
                raise ValueError(f"{what} has {points.shape[0]} vertices, but the mesh has {count}")
            found.append((k, position, points))
        return found

    def _argument(self, name: str, spec: Any, operand: Any, resolution: Resolution) -> Any:
        declaration, type_ = self.declaration, resolution.types[name]
        if name in resolution.stored:
            return TensorValue(name, viewed(operand, TensorSpec((1,), resolution.stored[name])), type_)
        if name in resolution.arrays:
            elements = resolution.arrays[name]
            view = viewed(_widened(operand, spec) if _needs_widening(spec, elements) else operand, elements)
            return view if declaration.is_kernel else read_only(view)
        follows = (
            not declaration.is_kernel and type_ in scalars.SCALARS and is_generic(declaration.parameters[name].type)
        )
        return type_(operand) if follows and type_ is not scalars.OF_PYTHON.get(type(operand)) else operand


def _is_only_numbers(type_: Any) -> bool:
    if isinstance(type_, ArrayType):
        return getattr(type_.dtype, "_scalar_", None) not in scalars.ID_TYPES
    return getattr(type_, "_scalar_", None) in scalars.FLOATS


def _needs_widening(spec: TensorSpec, elements: TensorSpec) -> bool:
    return spec.dtype in dtypes.SHORT_IDS and elements.dtype._scalar_ in scalars.ID_TYPES


def _widened(ids: array, spec: TensorSpec) -> array:
    from treadle.interop.ops.kernels import convert

    count = size_of(spec)
    wide = empty(count, scalars.uint64, ids.device)
    launch(convert, count, [viewed(ids, TensorSpec((count,), scalars.int32)), wide])
    return wide
