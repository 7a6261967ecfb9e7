"""`python -m treadle`: describe this installation, for a first check or a bug report."""

import platform
from importlib.metadata import version

import treadle
from treadle._native import lib
from treadle.backends.target import host_target, llvm_version
from treadle.compiler.cache import cache_folder, why_refused
from treadle.interop import plugin_states


def report() -> str:
    target, folder = host_target(), cache_folder()
    rows = [
        ("Treadle", treadle.__version__),
        ("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        ("NumPy", version("numpy")),
        ("LLVM", f"{llvm_version()} (llvmlite {version('llvmlite')})"),
        ("Devices", ", ".join(map(str, treadle.get_devices()))),
        ("SIMD width", f"{target.lanes} lanes ({target.cpu})"),
        ("Threads", lib.tr_thread_count()),
        ("Kernel cache", f"{folder} {refusal}" if (refusal := why_refused(folder)) else folder),
    ]
    for plugin in plugin_states():
        rows.append((f"Plugin {plugin.name}", f"{'available' if plugin.available else 'unavailable'}: {plugin.detail}"))
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:{width}}  {value}" for label, value in rows)


if __name__ == "__main__":
    print(report())
