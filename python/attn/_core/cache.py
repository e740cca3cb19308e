"""Keeps cubins on disk. An entry that cannot be read or written is just a miss."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from . import native

FORMAT = b"attn cache 1\n"


def _folder() -> Path:
    if chosen := os.environ.get("ATTN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "attn")


@functools.cache
def _digest(path: Path | str, *version: int) -> str:
    """The file is read again only for another version."""
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def _identify_tools() -> list[str]:
    """By their contents, so that a cache can move to another machine or into an image."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin", "ptxas")
    places = [os.environ.get("ATTN_PTXAS"), shutil.which("ptxas"), toolkit]
    found = [(path, os.stat(path)) for path in places if path and os.path.isfile(path)]
    # A process keeps the compiler that it has loaded, but starts ptxas anew each time.
    ptxas = [_digest(path, status.st_size, status.st_ctime_ns) for path, status in found[:1]]
    return [_digest(native.LIBRARY), *ptxas]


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
