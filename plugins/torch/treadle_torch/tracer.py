"""The plugin's `BytecodeTracer`: the marks that Dynamo looks for. They are plain attributes, so need no torch."""

from typing import Any


def untraced(function: Any) -> Any:
    function._torchdynamo_disable = True
    return function


def trace_instead(function: Any, stand_in: Any) -> None:
    function._torchdynamo_inline = stand_in


def run_while_tracing(function: Any) -> None:
    function._dynamo_marked_constant = True
