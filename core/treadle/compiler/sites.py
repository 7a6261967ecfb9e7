"""Turns the site numbers and raw values that a kernel reports back into messages."""

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.ir.nodes import Location, Op, Site
from treadle.ir.scalars import F64, I64, U64, Type


@dataclass(frozen=True)
class Report:
    site: Site
    location: Location | None
    types: tuple[Type, ...]

    def explain(self, values: Sequence[int]) -> tuple[type[Exception], str]:
        pairs = zip(self.types, values, strict=True)
        return self.site.explain([type_.from_bytes(U64.to_bytes(bits)) for type_, bits in pairs])


class Sites:
    def __init__(self) -> None:
        self._numbers: dict[Report, int] = {}
        self._reports: list[Report] = []

    def number(self, op: Op) -> int:
        if op.name == "extern":
            report = Report(op.attr.site, op.location, (I64,) * op.attr.reported)
        else:
            types = [arg.type for arg in op.args[op.name == "require" :]]
            report = Report(op.attr, op.location, tuple(F64 if type_.is_float else type_ for type_ in types))
        if report not in self._numbers:
            self._numbers[report] = len(self._reports)
            self._reports.append(report)
        return self._numbers[report]

    def __getitem__(self, number: int) -> Report:
        return self._reports[number]
