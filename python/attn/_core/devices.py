"""Where a kernel runs: how far it is compiled for that, and how it is started."""

import ctypes
import sys
import weakref
from collections.abc import Callable
from typing import Protocol

from . import native
from .binary import Binary
from .errors import warn
from .native import Stage

# Runs a launch again on packed addresses.
Prepared = Callable[[bytes], None]


class Device(Protocol):
    stage: Stage
    # A GPU's kind, such as sm_86.
    target: str

    def run(self, binary: Binary, packed: bytes, count: int) -> None: ...

    def prepare(self, binary: Binary, packed: bytes, count: int) -> Prepared | None: ...


class Interpreter:
    stage = Stage.DESCRIPTION
    target = ""

    def run(self, binary: Binary, packed: bytes, count: int) -> None:
        # It writes to the caller's tensors, so it is never left behind.
        interpret = native.library().attnInterpret
        said = native.call_long(interpret, binary.handle, packed, count, patience=None)
        sys.stdout.write(said.get("printed", b"").decode(errors="replace"))
        for line in said.get("warnings", b"").decode(errors="replace").splitlines():
            warn(line)

    def prepare(self, binary: Binary, packed: bytes, count: int) -> None:
        return None


class Gpu:
    stage = Stage.CUBIN

    def __init__(self, get_stream: Callable[[], int], target: str) -> None:
        self._get_stream, self.target = get_stream, target
        self._launch = native.library().attn_kernel_launch

    def run(self, binary: Binary, packed: bytes, count: int) -> None:
        if self._launch(binary.handle, packed, count, self._get_stream()):
            native.check(1)

    def prepare(self, binary: Binary, packed: bytes, count: int) -> Prepared:
        library, launch, get_stream = native.library(), ctypes.c_void_p(), self._get_stream
        native.check(
            library.attn_launch_prepare(binary.handle, packed, count, ctypes.byref(launch))
        )
        start = library.attn_launch_run

        def run(addresses: bytes) -> None:
            if start(launch, addresses, get_stream()):
                native.check(1)

        weakref.finalize(run, library.attn_launch_free, launch)
        return run
