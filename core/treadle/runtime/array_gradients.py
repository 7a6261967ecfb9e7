"""The part of `array` that keeps its gradient buffer."""

from typing import TYPE_CHECKING, Self

from treadle._native import core
from treadle.runtime import layout, transfer
from treadle.types.describe import type_name

if TYPE_CHECKING:
    from treadle.runtime.array import array


class WithGradient(core.ArrayBase):
    _retain_grad = False

    def _with_gradient(self, requires_grad: bool, retain_grad: bool, grad: "array | None" = None) -> Self:
        if grad is not None:
            self.grad = grad
        elif requires_grad:
            self.requires_grad = True
        if retain_grad:
            self.retain_grad = True
        return self

    @property
    def grad(self) -> "array | None":
        """The gradient buffer, which has the same dtype, shape and strides."""
        return self._grad

    @grad.setter
    def grad(self, grad: "array | None") -> None:
        if grad is not None:
            if not isinstance(grad, WithGradient):
                raise TypeError(f"a gradient must be a Treadle array or None, not {type(grad).__name__}")
            if grad.dtype is not self.dtype:
                raise TypeError(f"the gradient must have dtype {type_name(self.dtype)}, not {type_name(grad.dtype)}")
            if grad.device is not self.device:
                raise ValueError(f"the gradient must be on the array's device, {self.device}, not on {grad.device}")
            if grad.shape != self.shape or not layout.same_steps(self.shape, self.strides, grad.strides):
                raise ValueError(
                    f"the gradient must have the array's shape {self.shape} and strides {self.strides}, "
                    f"not {grad.shape} and {grad.strides}"
                )
            if not grad.writable:
                raise ValueError("the gradient's memory is read-only")
            self._check_distinct_elements()
        self._grad = grad

    @property
    def requires_grad(self) -> bool:
        """Whether there is a gradient buffer. Setting it allocates or drops one."""
        return self._grad is not None

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        if not required:
            self._grad = None
        elif self._grad is None:
            self._check_distinct_elements()
            self._grad = transfer.allocate(
                type(self), self.dtype, self.shape, self.strides, self.device, self.pinned, zeroed=True
            )

    @property
    def retain_grad(self) -> bool:
        """Whether a backward pass must leave the gradient in place after reading it."""
        return self._retain_grad and self.requires_grad

    @retain_grad.setter
    def retain_grad(self, retained: bool) -> None:
        if retained and not self.requires_grad:
            raise ValueError("retain_grad=True needs requires_grad=True")
        self._retain_grad = bool(retained)

    def _check_distinct_elements(self) -> None:
        if layout.may_overlap(self.shape, self.strides, self.dtype._size_):
            raise ValueError(
                f"elements of shape {self.shape} and strides {self.strides} overlap, so they cannot each have a "
                "gradient; make the data contiguous first"
            )
