"""The Python side of the CUDA driver's double: building it, attaching it to Treadle, and inspecting it."""

import contextlib
import ctypes
import hashlib
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

from treadle.backends import jit
from treadle.backends.target import gpu_target

SOURCES = Path(__file__).parent / "double"
COMPILER = shutil.which(os.environ.get("CXX", "c++"))
CONSTANTS = {name: int(value) for name, value in re.findall(r"(CU\w+) = (\d+),", (SOURCES / "api.h").read_text())}
_STATUS_NAMES = {value: name for name, value in CONSTANTS.items() if name.startswith(("CUDA_ERROR", "CUDA_SUCCESS"))}


def all_sources():
    """One translation unit, which compiles several times faster than its parts."""
    return "".join(f'#include "{path.name}"\n' for path in sorted(SOURCES.glob("*.cpp")))


def build(folder):
    """Compile the double into `folder`, unless it is there already, and return the library's path."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir())))
    library = folder / f"libcuda-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        options = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread", "-I", SOURCES]
        command = [COMPILER, *options, "-x", "c++", "-", "-ldl", "-o", partial]
        subprocess.run(command, input=all_sources(), text=True, check=True)
        partial.replace(library)
    return library


def attach(library, folder):
    """Make the double this process's CUDA driver. Host code for its kernels goes in `folder`."""
    from host_form import host_library

    def ptx_and_host_library(text, arch):
        target = gpu_target(arch)
        module = jit._optimised(text, target)
        path = host_library(str(module), COMPILER, Path(folder))  # first, since emitting changes the module
        return f"{jit._machine(target).emit_assembly(module)}\n// host library: {path}\n"

    jit.ptx = ptx_and_host_library
    os.environ["TREADLE_CUDA_DRIVER"] = os.fspath(library)
    return Double(library, folder)


class DriverError(Exception):
    """A direct call to the double failed. The message is the name of the status."""


class Double:
    """Controls the double, and calls it as another library in the process would."""

    def __init__(self, library, folder):
        self.path, self._folder = os.fspath(library), os.fspath(folder)
        self._library = ctypes.CDLL(self.path, ctypes.RTLD_GLOBAL)  # Kernels link against it.
        for name in ("double_take_calls", "double_take_violations", "double_counts"):
            getattr(self._library, name).restype = ctypes.c_char_p
        self._library.double_set.restype = ctypes.c_int64
        self._library.double_peek.restype = ctypes.c_bool
        self._defaults = {}

    def calls(self):
        """The names of the driver calls made since the last time, in order and without version suffixes."""
        return self._library.double_take_calls().decode().split()

    def violations(self):
        """The rules broken since the last time. Any that a test leaves here fail it."""
        return self._library.double_take_violations().decode().splitlines()

    def counts(self):
        """Live objects, unfinished work (`pending`), and facts about the last launch."""
        names = ["allocations", "pinned_allocations", "bytes", "contexts"]
        lines = map(str.split, self._library.double_counts().decode().splitlines())
        return dict.fromkeys(names, 0) | {name: int(count) for name, count in lines}

    def peek(self, address, count, dtype=np.float32):
        """Device memory as it is now, without running anything. None if it is not allocated at this moment."""
        values = np.empty(count, dtype)
        found = self._library.double_peek(*map(ctypes.c_uint64, (values.ctypes.data, address, values.nbytes)))
        return values if found else None

    def fail(self, name, status="CUDA_ERROR_UNKNOWN", *, skip=0, times=1):
        """Make a driver call fail, after `skip` more that succeed. `times=-1` is for the rest of the test."""
        self._library.double_fail(name.encode(), CONSTANTS[status], skip, times)

    def break_context(self, ordinal, status="CUDA_ERROR_ILLEGAL_ADDRESS"):
        """Give a device a sticky error, as a crashed kernel does."""
        self._library.double_break_context(ordinal, CONSTANTS[status])

    def set(self, **settings):
        """Change the machine for the rest of the test. The settings are listed in double/calls.cpp."""
        for name, value in settings.items():
            old = self._library.double_set(name.encode(), ctypes.c_int64(value))
            assert old >= 0, f"the double has no setting {name}"
            self._defaults.setdefault(name, old)

    def recover(self):
        """Drop planned failures, run all unfinished work, clear sticky errors and restore the settings."""
        self._library.double_recover()
        self.set(**self._defaults)

    def call(self, name, *arguments):
        """Call the driver. Integers are passed as 64-bit words."""
        function = getattr(self._library, f"{name}_v2", None) or getattr(self._library, name)
        if status := function(*(ctypes.c_int64(each) if isinstance(each, int) else each for each in arguments)):
            raise DriverError(_STATUS_NAMES[status])

    def get(self, name, *arguments):
        """Call a function whose first parameter receives a handle or an address, and return that."""
        result = ctypes.c_uint64()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value

    @contextlib.contextmanager
    def context(self, ordinal=0):
        """Make a device's primary context current."""
        self.call("cuInit", 0)
        context = self.get("cuDevicePrimaryCtxRetain", ordinal)
        self.call("cuCtxPushCurrent", context)
        try:
            yield context
        finally:
            self.get("cuCtxPopCurrent")

    def create_stream(self, ordinal=0, *, blocking=False):
        """The handle of a new stream that Treadle does not know."""
        with self.context(ordinal):
            return self.get("cuStreamCreateWithPriority", int(not blocking), 0)

    def run_script(self, source, *, check=True, **settings):
        """Run a script in a new process that has its own `double` with these settings, and `treadle` as `wp`."""
        prelude = f"""
            import sys
            sys.path.insert(0, {os.fspath(Path(__file__).parent)!r})
            import cuda_double, numpy as np, treadle as wp
            double = cuda_double.attach({self.path!r}, {self._folder!r})
            double.set(**{settings!r})
        """
        ending = "assert not (violations := double.violations()), violations"
        text = "\n".join(map(textwrap.dedent, (prelude, source, ending)))
        script = Path(self._folder) / f"script_{hashlib.sha256(text.encode()).hexdigest()[:16]}.py"
        script.write_text(text)
        result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=180)
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result
