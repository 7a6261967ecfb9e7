"""Compiles the GPU form of a kernel for the host, so that the double can run it.

The code is LLVM's after optimising for the GPU. Its NVVM intrinsics become calls into the double, and every memory
access first passes its address to the double, which checks it and maps it to the bytes behind it.
"""

import functools
import hashlib
import itertools
import re
import subprocess

import llvmlite.binding as llvm

from treadle.backends.target import host_target

READ, WRITE, ATOMIC = range(3)

_POINTER = r"ptr (?P<address>%[\w.]+)"
_ALIGN = r"align (?P<align>\d+)"
_SHARED = r"(?P<shared>(?:atomic |volatile )*)"
_TYPE = r"(?P<type>[<\[{].*?[>\]}]|\w+)"
_ACCESSES = [
    (READ, re.compile(rf"= load {_SHARED}{_TYPE}, {_POINTER}.*{_ALIGN}")),
    (WRITE, re.compile(rf"^  store {_SHARED}{_TYPE} .*, {_POINTER}.*{_ALIGN}")),
    (ATOMIC, re.compile(rf"= (?P<shared>atomicrmw \w+|cmpxchg) {_POINTER}, {_TYPE} .*{_ALIGN}")),
]
_BLOCK_ACCESS = re.compile(r"call void @llvm\.mem(?:cpy|move|set)\..*, i64 (?P<count>[^,]+), i1 ")


def _retargeted(text):
    for pattern, replacement in [
        (r"^(target|source_filename) .*", ""),
        (r"ptx_kernel |byval\(\[\d+ x i8\]\) | addrspace\(\d+\)|syncscope\(\"\w+\"\) ", ""),
        (r"\baddrspacecast\b", "bitcast"),
        (r"@llvm\.nvvm\.([\w.]+)", lambda match: "@double_" + match[1].replace(".", "_")),
        (r"@(malloc|free)\(", r"@double_\1("),
        (r"^(attributes #\d+ =).*", r"\1 { nounwind }"),
    ]:
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    return text


def _checked(text):
    lines, numbers = ["declare ptr @double_access(ptr, i64, i64, i32)"], itertools.count()

    def check(address, count, align, use):
        name = f"%checked.{next(numbers)}"
        lines.append(f"  {name} = call ptr @double_access(ptr {address}, i64 {count}, i64 {align}, i32 {use})")
        return name

    def rewritten(line):
        if block := _BLOCK_ACCESS.search(line):
            uses = iter([WRITE, READ])
            return re.sub(
                r"(ptr (?:[\w() ]* )?)(%[\w.]+)", lambda m: m[1] + check(m[2], block["count"], 1, next(uses)), line
            )
        for use, pattern in _ACCESSES:
            if access := pattern.search(line):
                size = f"ptrtoint (ptr getelementptr ({access['type']}, ptr null, i32 1) to i64)"
                name = check(access["address"], size, access["align"], ATOMIC if access["shared"] else use)
                return line[: access.start("address")] + name + line[access.end("address") :]
        return line

    for line in text.splitlines():
        lines.append(rewritten(line))
    return "\n".join(lines)


@functools.cache
def _machine():
    host = host_target()
    target = llvm.Target.from_triple(host.triple)
    return target.create_target_machine(cpu=host.cpu, features=host.features, opt=0, reloc="pic", codemodel="small")


def host_library(optimised, compiler, folder):
    """The path of a shared library that holds the kernel in this LLVM text."""
    module = llvm.parse_assembly(_checked(_retargeted(optimised)))
    module.triple, module.data_layout = _machine().triple, str(_machine().target_data)
    module.verify()
    path = folder / f"{hashlib.sha256(optimised.encode()).hexdigest()[:32]}.so"
    if not path.exists():
        code = path.with_suffix(".o")
        code.write_bytes(_machine().emit_object(module))
        subprocess.run([compiler, "-shared", "-nostdlib", code, "-lgcc", "-o", path], check=True)
    return path
