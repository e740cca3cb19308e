"""The shared library, through ctypes, which ties the package to no Python or PyTorch build."""

import ctypes
import enum
import functools
import itertools
import json
import os
import struct
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .errors import CompileError, Error

PACKAGE = Path(__file__).resolve().parents[1]
IS_INSTALLED = (PACKAGE / "lib").is_dir()
NATIVE = (
    PACKAGE if IS_INSTALLED else Path(os.environ.get("ATTN_BUILD", PACKAGE.parents[1] / "build"))
)
GALLERY = PACKAGE / "gallery" if IS_INSTALLED else PACKAGE.parents[1] / "examples"
LIBRARY = NATIVE / "lib" / "libattn.so"

TYPES = ("bool", "i32", "i64", "u32", "f16", "bf16", "f32", "e4m3", "e5m2", "i8", "u8")
BYTES = dict(zip(TYPES, (1, 4, 8, 4, 2, 2, 4, 1, 1, 1, 1), strict=True))
MAX_RANK = 8
# An attn_argument of attn.h: name, type, rank, data, shape, strides.
ARGUMENT = struct.Struct(f"Pii P {MAX_RANK}q {MAX_RANK}q")
DATA_OFFSET = 16

Receiver = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t)


class Stage(enum.IntEnum):
    SIGNATURE = 0
    DESCRIPTION = 1
    LLVM = 4
    CUBIN = 6
    EXPLANATION = 8


def use_packaged_tools() -> None:
    """Prefers the programs in NVIDIA's wheels, whose versions the package pins."""
    for folder, name in itertools.product(sys.path, ("ptxas", "nvdisasm")):
        if (tool := Path(folder, "nvidia", "cu13", "bin", name)).is_file():
            os.environ.setdefault(f"ATTN_{name.upper()}", str(tool))


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(str(LIBRARY))
    except OSError as error:
        raise Error(f"cannot load the compiler ({error}); install the wheel, or run make") from None
    use_packaged_tools()
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    loaded.attn_last_error.restype = ctypes.c_char_p
    loaded.attn_kernel_description.restype = ctypes.c_char_p
    loaded.attnListTileHeights.argtypes = [pointer, Receiver, pointer]
    loaded.attn_kernel_load.argtypes = [pointer, size, pointer]
    loaded.attn_kernel_describe_output.argtypes = [pointer, pointer, size, pointer]
    loaded.attn_kernel_launch.argtypes = [pointer, pointer, size, pointer]
    loaded.attn_launch_prepare.argtypes = [pointer, pointer, size, pointer]
    loaded.attn_launch_run.argtypes = [pointer, pointer, pointer]
    loaded.attnCompile.argtypes = [pointer, Receiver, pointer]
    loaded.attnInterpret.argtypes = [pointer, pointer, size, Receiver, pointer]
    loaded.attnMapBlocks.argtypes = [pointer, pointer, size, Receiver, pointer]
    loaded.attnFindNan.argtypes = [pointer, pointer, size, ctypes.c_double, Receiver, pointer]
    loaded.attnEmulateKernel.argtypes = [pointer, pointer, size, pointer, ctypes.c_uint64]
    return loaded


def get_default_arch() -> str:
    return check_arch(os.environ.get("ATTN_ARCH", ""), "ATTN_ARCH")


def check_arch(arch: str, origin: str) -> str:
    try:
        if arch:
            _read_tile_heights(arch)
    except Error as error:
        raise Error(f"{origin}: {error}") from None
    return arch


@functools.cache
def _read_tile_heights(arch: str) -> tuple[tuple[int, ...], ...]:
    text = call_long(library().attnListTileHeights, os.fsencode(arch), patience=None)["heights"]
    return tuple(map(tuple, json.loads(text)))


def list_tile_heights(target: str) -> tuple[tuple[int, ...], ...]:
    """Each height of a tile of queries, with its most columns of queries and sums, and itemsize."""
    return _read_tile_heights(get_default_arch() or target or "sm_90a")


# torch.compile must call this, and not trace it.
vars(list_tile_heights)["_dynamo_marked_constant"] = True


def check(status: int) -> None:
    if status:
        raise Error(library().attn_last_error().decode(errors="replace"))


def call_long(function: Any, *arguments: object, patience: float | None) -> dict[str, bytes]:
    """Calls a function that hands back named byte strings, and that Ctrl-C may cancel.

    Once cancelled, the function has `patience` seconds to return before it is left behind.
    """
    parts: dict[str, bytes] = {}
    failures: list[BaseException] = []
    is_cancelled, is_done = ctypes.c_bool(), threading.Event()

    def receive(key: bytes, data: int, size: int) -> None:
        parts[os.fsdecode(key)] = ctypes.string_at(data, size)

    def work() -> None:
        try:
            check(function(*arguments, Receiver(receive), ctypes.byref(is_cancelled)))
        except BaseException as failure:
            failures.append(failure)
        is_done.set()

    # Python handles signals only in the main thread, and only while that runs Python.
    main = threading.main_thread()
    if threading.current_thread() is not main or not main.is_alive():
        work()
    else:
        threading.Thread(target=work, name="attn").start()
    try:
        while not is_done.wait(0.05):
            pass
    except BaseException:
        is_cancelled.value = True
        is_done.wait(patience)
        raise
    if failures:
        raise failures.pop()
    return parts


def run_compiler(request: Mapping[str, object], stage: Stage) -> dict[str, bytes]:
    text = json.dumps({**request, "stage": stage}).encode()
    result = call_long(library().attnCompile, text, patience=0.3)
    if "output" not in result:
        raise CompileError(result["diagnostics"].decode(errors="replace").rstrip())
    return result


def pack_argument(
    name: int, dtype: str, data: int, shape: Sequence[int], strides: Sequence[int]
) -> bytes:
    padding = (0,) * (MAX_RANK - len(shape))
    return ARGUMENT.pack(
        name, TYPES.index(dtype), len(shape), data, *shape, *padding, *strides, *padding
    )
