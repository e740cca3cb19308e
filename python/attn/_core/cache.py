"""Keeps cubins on disk. An entry that cannot be read or written is just a miss."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from . import native

FORMAT = b"attn cache 1\n"


def _folder() -> Path:
    if chosen := os.environ.get("ATTN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "attn")


def identify(files: Iterable[Path | str | None]) -> list[object]:
    """Changes whenever one of the files is replaced."""
    found = [(str(file), os.stat(file)) for file in files if file and os.path.exists(file)]
    return [(path, status.st_size, status.st_mtime_ns) for path, status in found]


def _identify_tools() -> list[object]:
    """The compiler, and any ptxas that it might find."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin", "ptxas")
    return identify([native.LIBRARY, os.environ.get("ATTN_PTXAS"), shutil.which("ptxas"), toolkit])


def get(key: object, build: Callable[[], tuple[bytes, bytes]]) -> tuple[bytes, bytes]:
    """The cubin and the diagnostics for `key`, built if they are not stored."""
    name = hashlib.sha256(json.dumps([key, _identify_tools()], sort_keys=True).encode()).hexdigest()
    path = _folder() / name

    def seal(payload: bytes) -> bytes:
        return FORMAT + hashlib.sha256(name.encode() + payload).digest()

    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        payload = entry[len(seal(b"")) :]
        if entry.startswith(seal(payload)):
            end = 8 + int.from_bytes(payload[:8], "little")
            return payload[8:end], payload[end:]

    cubin, diagnostics = build()
    payload = len(cubin).to_bytes(8, "little") + cubin + diagnostics
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(scratch, name).write_bytes(seal(payload) + payload)
            os.replace(Path(scratch, name), path)
    return cubin, diagnostics
