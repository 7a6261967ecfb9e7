"""A tape as a Graphviz diagram. Each write makes a new node for its array, so the graph has no cycles."""

from collections.abc import Mapping, Sequence
from typing import Any

from treadle.runtime.array import array
from treadle.tape.records import Record
from treadle.types.describe import type_name

_DIRECTIONS = ("LR", "RL", "TB", "BT")
_LONGEST_PERIOD = 64
_FILLS = {"input": "#cfe8cf", "output": "#f6d9b8", "gradient": "#d3e3f5", "plain": "#eeeeee"}

Tracked = dict[array, tuple[str, str | None]]  # the role of each array, and its name if it was given one


def tracked(arrays: Sequence[array] | None, names: Sequence[str] | None, role: str) -> Tracked:
    if names is not None and len(names) != len(arrays or ()):
        raise ValueError(f"track_{role}_names must have one name for each of track_{role}s")
    return {a: (role, names[k] if names else None) for k, a in enumerate(arrays or ())}


class Picture:
    def __init__(
        self,
        records: Sequence[Record],
        marked: Tracked,
        labels: Mapping[array, str],
        prefers_long_names: bool,
        hides_unwritten: bool,
    ) -> None:
        self._records = records
        self._roles = {_key(a): role for a, (role, _) in marked.items()}
        self._names: dict[Any, str] = {}
        for record in records:
            for name, a in (*record.reads(), *record.writes()):
                if _key(a) not in self._names or (prefers_long_names and len(name) > len(self._names[_key(a)])):
                    self._names[_key(a)] = name
        self._names |= {_key(a): name for a, (_, name) in marked.items() if name is not None}
        self._names |= {_key(a): label for a, label in labels.items()}
        written = {_key(a) for record in records for _, a in record.writes()}
        self._hidden = self._names.keys() - written - self._roles.keys() if hides_unwritten else set()
        self._latest: dict[Any, str] = {}
        self._lines: list[str] = []
        self._edges: list[str] = []

    def draw(self, scopes: Sequence[Any], simplifies: bool, direction: str) -> str:
        if direction not in _DIRECTIONS:
            raise ValueError(f"graph_direction must be one of {', '.join(_DIRECTIONS)}, not {direction!r}")
        whole = _Box("")
        open_boxes, position = [whole], 0
        for scope in (*scopes, None):
            end = len(self._records) if scope is None else scope.position
            open_boxes[-1].items += self._records[position:end]
            position = end
            if scope is not None and scope.name is not None:
                open_boxes[-1].items.append(box := _Box(scope.name))
                open_boxes.append(box)
            elif len(open_boxes) > 1:
                open_boxes.pop()
        self._draw_items(whole.items, simplifies)
        body = [f"rankdir={direction};", 'node [fontname="Helvetica", style=filled];', *self._lines, *self._edges]
        return "digraph tape {\n" + "".join(f"  {line}\n" for line in body) + "}\n"

    def _draw_items(self, items: list[Any], simplifies: bool) -> None:
        outlines, position = [_outline(item) for item in items], 0
        while position < len(items):
            period, count = _repetition(outlines, position) if simplifies else (1, 1)
            if count > 1:
                first = items[position : position + period]
                self._draw_box(f"repeated {count} times", first, simplifies)
                self._skip(first, items[position + period * (count - 1) : position + period * count])
            elif isinstance(item := items[position], _Box):
                self._draw_box(item.name, item.items, simplifies)
            else:
                self._draw_record(item)
            position += period * count

    def _draw_box(self, name: str, items: list[Any], simplifies: bool) -> None:
        self._lines.append(f"subgraph cluster_{len(self._lines)} {{ label={_quoted(name)};")
        self._draw_items(items, simplifies)
        self._lines.append("}")

    def _skip(self, drawn: list[Any], last: list[Any]) -> None:
        """Let the results of the repeat that was drawn stand for those of the last."""
        for (_, shown), (_, final) in zip(_results(drawn), _results(last), strict=False):
            self._latest[_key(final)] = self._latest.get(_key(shown), "")

    def _draw_record(self, record: Record) -> None:
        node = f"step_{len(self._lines)}"
        self._lines.append(f'{node} [shape=box, fillcolor="white", label={_quoted(record.name)}];')
        for name, a in record.reads():
            if _key(a) not in self._hidden:
                source = self._latest.get(_key(a)) or self._draw_array(a)
                self._edges.append(f"{source} -> {node} [label={_quoted(name)}];")
        for name, a in record.writes():
            self._edges.append(f"{node} -> {self._draw_array(a)} [label={_quoted(name)}];")

    def _draw_array(self, a: array) -> str:
        node = self._latest[_key(a)] = f"array_{len(self._lines)}"
        fill = _FILLS[self._roles.get(_key(a), "gradient" if a.requires_grad else "plain")]
        label = _quoted(self._names[_key(a)], f"{type_name(a.dtype)} {a.shape}")
        self._lines.append(f'{node} [shape=ellipse, fillcolor="{fill}", label={label}];')
        return node


class _Box:
    def __init__(self, name: str) -> None:
        self.name = name
        self.items: list[Any] = []


def _key(a: array) -> tuple[Any, ...]:
    return a._address, a.shape, a.strides


def _outline(item: Any) -> Any:
    return (item.name, *map(_outline, item.items)) if isinstance(item, _Box) else item.name


def _results(items: list[Any]) -> list[tuple[str, array]]:
    return [pair for item in items for pair in (_results(item.items) if isinstance(item, _Box) else item.writes())]


def _repetition(outlines: list[Any], start: int) -> tuple[int, int]:
    """The length and count of the repeating sequence that covers most from `start` on."""
    best = 1, 1
    for period in range(1, min(_LONGEST_PERIOD, (len(outlines) - start) // 2) + 1):
        pattern, count = outlines[start : start + period], 1
        while outlines[start + count * period : start + (count + 1) * period] == pattern:
            count += 1
        if count > 1 and period * count > best[0] * best[1]:
            best = period, count
    return best


def _quoted(*lines: str) -> str:
    escaped = (str(line).replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") for line in lines)
    return '"' + "\\n".join(escaped) + '"'
