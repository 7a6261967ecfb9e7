"""The entry point. Treadle loads it for other libraries' tensors too, so it imports PyArrow only when asked."""

import sys

from treadle.interop import Converter, hookimpl


@hookimpl
def treadle_owns(tensor_type: type) -> bool:
    pa = sys.modules.get("pyarrow")
    return pa is not None and issubclass(tensor_type, (pa.Array, pa.ChunkedArray))


@hookimpl
def treadle_converter() -> Converter:
    from treadle_arrow.convert import CONVERTER

    return CONVERTER
