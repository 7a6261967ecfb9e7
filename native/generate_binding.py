"""Write the C source of the cffi extension. Usage: generate_binding.py OUTPUT."""

import re
import sys
from pathlib import Path

import cffi

# Defined in src/python/install.cpp, and kept out of the header because the core knows no Python.
INSTALLER = "int32_t tr_install(const char* module_name);"


def declarations() -> str:
    """Return the header without its preprocessor lines, which cffi cannot parse."""
    header = (Path(__file__).parent / "include" / "treadle.h").read_text()
    header = re.sub(r"^#ifdef __cplusplus$.*?^#endif$", "", header, flags=re.MULTILINE | re.DOTALL)
    return re.sub(r"^#.*$", "", header, flags=re.MULTILINE)


if __name__ == "__main__":
    builder = cffi.FFI()
    builder.cdef(declarations() + INSTALLER)
    builder.set_source("treadle._native._core", f'#include "treadle.h"\n{INSTALLER}')
    builder.emit_c_code(sys.argv[1])
