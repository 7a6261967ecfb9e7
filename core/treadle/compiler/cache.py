"""Compiled code on disk. It is disposable: anything wrong with an entry or the folder only means compiling again."""

import contextlib
import functools
import hashlib
import logging
import os
import re
import stat
import tempfile
from pathlib import Path

import platformdirs

from treadle import config

_logger = logging.getLogger("treadle")
_ENTRY_NAME = re.compile(r"[0-9a-f]{40}\.[\w.]+")
_CHECKSUM_BYTES = 32
_TRIMS = 32  # while the limit's worth of code is written
_TRIMMED_SHARE = 0.75  # of the limit


def cache_folder() -> Path:
    """It begins with `~` if the user has no home folder, as in a container that is run under an arbitrary ID."""
    if chosen := config.kernel_cache_dir or os.environ.get("TREADLE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    try:
        return platformdirs.user_cache_path("treadle")
    except RuntimeError:
        return Path("~/.cache/treadle")


def key_of(*parts: str) -> str:
    """A name for the code that these parts, and this version of the compiler, lead to."""
    return hashlib.sha256("\0".join([_compiler_digest(), *parts]).encode(errors="backslashreplace")).hexdigest()[:40]


@functools.cache
def _compiler_digest() -> str:
    """Keys hold the final IR, so only the code that reads that IR matters."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for path in sorted(path for folder in ("ir", "passes", "backends") for path in (package / folder).glob("*.py*")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def why_refused(folder: Path) -> str | None:
    """Why a cache folder is not used: it cannot be made, or another user could have put code in it."""
    if str(folder).startswith("~"):
        return "cannot be used, because that home folder is unknown; set TREADLE_CACHE_DIR"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, ValueError) as error:
        return f"cannot be used: {error}"
    if hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)):
        return "is not used, because other users can write to it"
    return None


def _trusted_folder() -> Path | None:
    if not config.cache_kernels:
        return None
    if refusal := why_refused(folder := cache_folder()):
        _warn_once(f"the kernel cache {folder} {refusal}")
        return None
    return folder


@functools.cache
def _warn_once(message: str) -> None:
    _logger.warning(message)


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    if not (folder := _trusted_folder()):
        return None
    try:
        entry = (folder / f"{key}.code").read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(folder / f"{key}.code")
    code = entry[_CHECKSUM_BYTES:]
    return code if entry[:_CHECKSUM_BYTES] == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    if not (folder := _trusted_folder()):
        return
    partial = None
    try:
        descriptor, partial = tempfile.mkstemp(prefix=f"{key}.", dir=folder)
        with open(descriptor, "wb") as file:
            file.write(_checksum(key, code) + code)
        os.replace(partial, folder / f"{key}.code")
    except OSError as error:
        _warn_once(f"the kernel cache {folder} cannot be written: {error.strerror}")
        if partial:
            with contextlib.suppress(OSError):
                os.unlink(partial)
    # Listing a large folder takes longer than compiling. A key is as good as a dice roll, and needs no shared counter.
    if int(key, 16) / 16 ** len(key) * config.kernel_cache_bytes <= _TRIMS * len(code):
        _trim(folder, _TRIMMED_SHARE * config.kernel_cache_bytes)


def _trim(folder: Path, size: float) -> None:
    """Also removes, in their turn, the partial entries of processes that were killed."""
    entries = []
    with contextlib.suppress(OSError):
        for path in _entries(folder):
            with contextlib.suppress(OSError):  # Another process may be trimming too.
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
    for _, own, path in sorted(entries, reverse=True):
        size -= own
        if size < 0:
            with contextlib.suppress(OSError):
                path.unlink()


def _entries(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _ENTRY_NAME.fullmatch(path.name)] if folder.is_dir() else []


def clear_kernel_cache() -> None:
    """Delete the compiled kernels on disk. Other files in the folder, and kernels that are loaded, stay."""
    for path in _entries(cache_folder()):
        path.unlink(missing_ok=True)
