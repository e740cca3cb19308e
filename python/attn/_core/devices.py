"""Where a kernel runs: how far it is compiled for that, and how it is started."""

import sys
from collections.abc import Callable
from typing import Protocol

from . import native
from .binary import Binary
from .errors import warn
from .native import Stage


class Device(Protocol):
    stage: Stage

    def run(self, binary: Binary, packed: bytes, count: int) -> None: ...


class Interpreter:
    stage = Stage.DESCRIPTION

    def run(self, binary: Binary, packed: bytes, count: int) -> None:
        # It writes to the caller's tensors, so it is never left behind.
        interpret = native.library().attnInterpret
        said = native.call_long(interpret, binary.handle, packed, count, patience=None)
        sys.stdout.write(said.get("printed", b"").decode(errors="replace"))
        for line in said.get("warnings", b"").decode(errors="replace").splitlines():
            warn(line)


class Gpu:
    stage = Stage.CUBIN

    def __init__(self, get_stream: Callable[[], int]) -> None:
        self._get_stream = get_stream
        self._launch = native.library().attn_kernel_launch

    def run(self, binary: Binary, packed: bytes, count: int) -> None:
        if self._launch(binary.handle, packed, count, self._get_stream()):
            native.check(1)
