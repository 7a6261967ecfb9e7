"""Vectors of booleans on processors that have no mask registers."""

from collections.abc import Sequence

from treadle.backends.text import Body, Operand


def _is_mask(operand: Operand) -> bool:
    return operand.element == "i1" and operand.count > 0


class MaskBody(Body):
    """With `widens`, each mask has a twin of 32-bit lanes, which is what logic, phis and calls work on.

    Left alone, LLVM holds a mask in the narrowest lanes that fill a register, and packs and unpacks it around every
    comparison and blend. Twins that nothing uses cost nothing.
    """

    def __init__(self, declarations: dict[str, str], widens: bool) -> None:
        super().__init__(declarations)
        self._widens = widens
        self._twins: dict[str, Operand] = {}

    def portable(self, operand: Operand) -> Operand:
        """The twin of a mask; anything else as it is."""
        if not (self._widens and _is_mask(operand)):
            return operand
        if operand.name.startswith("%"):
            return self._twins[operand.name]
        return Operand("i32", operand.count, "").filled(-1 if "true" in operand.name else 0)

    def mask_from(self, portable: Operand) -> Operand:
        if not self._widens:
            return portable
        mask = super().value("i1", portable.count, f"icmp slt {portable}, zeroinitializer")
        self._twins[mask.name] = portable
        return mask

    def _opaque(self, twin: Operand) -> Operand:
        fenced = self.intrinsic("arithmetic.fence", self.convert("bitcast", twin, "float"))  # It emits no code.
        return self.convert("bitcast", fenced, "i32")

    def value(self, element: str, count: int, instruction: str) -> Operand:
        result = super().value(element, count, instruction)
        if self._widens and _is_mask(result):
            self._twins[result.name] = self._opaque(self.convert("sext", result, "i32"))
        return result

    def binary(self, name: str, a: Operand, b: Operand) -> Operand:
        if not (self._widens and _is_mask(a)):
            return super().binary(name, a, b)
        return self.mask_from(super().binary(name, self.portable(a), self.portable(b)))

    def select(self, condition: Operand, then: Operand, otherwise: Operand) -> Operand:
        if not (self._widens and _is_mask(then)):
            return super().select(condition, then, otherwise)
        return self.mask_from(super().select(condition, self.portable(then), self.portable(otherwise)))

    def splat(self, value: Operand, count: int) -> Operand:
        if not (self._widens and value.element == "i1" and value.name.startswith("%")):
            return super().splat(value, count)
        return self.mask_from(self._opaque(super().splat(self.convert("sext", value, "i32"), count)))

    def phis(self, incoming: Sequence[Sequence[tuple[Operand, str]]]) -> list[Operand]:
        merged = super().phis([[(self.portable(operand), label) for operand, label in each] for each in incoming])
        return [
            self.mask_from(phi) if _is_mask(each[0][0]) else phi for phi, each in zip(merged, incoming, strict=True)
        ]

    def close_phis(self, place: int, following: Sequence[Operand]) -> None:
        super().close_phis(place, [self.portable(operand) for operand in following])
