"""IR as text. The text is also the cache key, so it holds everything that generated code depends on."""

from collections.abc import Callable, Sequence

from treadle.ir.nodes import Function, Op, Region, Site, Value


def format_function(function: Function, describe_site: Callable[[Op], object] | None = None) -> str:
    """`function` after its callees. `describe_site` stands in for the messages of checks and prints."""
    numbers = {each: number for number, each in enumerate(function.with_callees())}
    return "\n".join(_Printer(numbers, describe_site).function(each) for each in numbers)


class _Printer:
    def __init__(self, numbers: dict[Function, int], describe_site: Callable[[Op], object] | None) -> None:
        self.numbers = numbers
        self.describe_site = describe_site
        self.names: dict[Value, str] = {}
        self.lines: list[str] = []

    def function(self, function: Function) -> str:
        self.region(f"func {self.label(function)}", function.body, "")
        return "\n".join(self.lines) + "\n"

    def label(self, function: Function) -> str:
        return f"{function.name}.{self.numbers[function]}"

    def define(self, values: Sequence[Value]) -> str:
        for value in values:
            self.names[value] = f"%{len(self.names)}"
        return ", ".join(f"{self.names[value]}: {value.type}" for value in values)

    def use(self, values: Sequence[Value]) -> str:
        return ", ".join(self.names.get(value) or f"{value.type}({value.const!r})" for value in values)

    def region(self, heading: str, region: Region, indent: str) -> None:
        params = f"({self.define(region.params)})" if region.params else ""
        self.lines.append(f"{indent}{heading}{params}:")
        for op in region.ops:
            self.op(op, indent + "  ")
        if region.yields:
            self.lines.append(f"{indent}  yield {self.use(region.yields)}")

    def op(self, op: Op, indent: str) -> None:
        results = f"{self.define(op.results)} = " if op.results else ""
        self.lines.append(f"{indent}{results}{op.name}{self.attribute(op)} {self.use(op.args)}".rstrip())
        for heading, region in zip(("then", "else") if op.name == "if" else ("do",), op.regions, strict=False):
            if region.ops or region.yields:
                self.region(heading, region, indent + "  ")

    def attribute(self, op: Op) -> str:
        if op.name == "call":
            return f"[{self.label(op.attr)}]"
        if isinstance(op.attr, Site):
            return f"[{self.describe_site(op) if self.describe_site else repr(op.attr.template)}]"
        if op.name == "extern" and self.describe_site:
            return f"[{op.attr!r}, {self.describe_site(op)}]"
        return "" if op.attr is None else f"[{op.attr!r}]"
