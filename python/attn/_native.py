"""The shared library, through ctypes, which ties the package to no Python or PyTorch build."""

import ctypes
import enum
import functools
import json
import os
import struct
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).resolve().parent
IS_INSTALLED = (PACKAGE / "lib").is_dir()
NATIVE = (
    PACKAGE if IS_INSTALLED else Path(os.environ.get("ATTN_BUILD", PACKAGE.parents[1] / "build"))
)
KERNELS = PACKAGE / "kernels" if IS_INSTALLED else PACKAGE.parents[1] / "examples"
LIBRARY = NATIVE / "lib" / "libattn.so"

TYPES = ("bool", "i32", "i64", "u32", "f16", "bf16", "f32", "e4m3", "e5m2")
WORKSPACE = "attn_workspace"
MAX_RANK = 8
# An attn_argument of attn.h: name, type, rank, data, shape, strides.
ARGUMENT = struct.Struct(f"Pii P {MAX_RANK}q {MAX_RANK}q")
DATA_OFFSET = 16

Receiver = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t)


class Error(RuntimeError):
    """A kernel could not be loaded or called. The message names the cause."""


class CompileError(Error):
    """A kernel's source is wrong. The message shows the line."""


class CompileWarning(UserWarning):
    """A kernel compiled, but part of it is slow. The message shows the line."""


class Stage(enum.IntEnum):
    SIGNATURE = 0
    DESCRIPTION = 1
    LLVM = 4
    CUBIN = 6


def use_packaged_ptxas() -> None:
    """Prefers the ptxas of NVIDIA's wheel, whose version the package pins."""
    for folder in sys.path:
        ptxas = Path(folder, "nvidia", "cu13", "bin", "ptxas")
        if ptxas.is_file():
            os.environ.setdefault("ATTN_PTXAS", str(ptxas))


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(str(LIBRARY))
    except OSError as error:
        raise Error(f"cannot load the compiler ({error}); install the wheel, or run make") from None
    use_packaged_ptxas()
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    loaded.attn_last_error.restype = ctypes.c_char_p
    loaded.attn_kernel_description.restype = ctypes.c_char_p
    loaded.attn_kernel_load.argtypes = [pointer, size, pointer]
    loaded.attn_kernel_describe_output.argtypes = [pointer, pointer, size, pointer]
    loaded.attn_kernel_launch.argtypes = [pointer, pointer, size, pointer]
    loaded.attnInterpret.argtypes = [pointer, pointer, size, Receiver]
    loaded.attnEmulateKernel.argtypes = [pointer, pointer, size, pointer, ctypes.c_uint64]
    return loaded


def check(status: int) -> None:
    if status:
        raise Error(library().attn_last_error().decode(errors="replace"))


def collect(function: Any, *arguments: object) -> dict[str, bytes]:
    """Calls a function that hands back named byte strings."""
    parts: dict[str, bytes] = {}

    def receive(key: bytes, data: int, size: int) -> None:
        parts[key.decode()] = ctypes.string_at(data, size)

    check(function(*arguments, Receiver(receive)))
    return parts


def run_compiler(request: Mapping[str, object], stage: Stage) -> dict[str, bytes]:
    result = collect(library().attnCompile, json.dumps({**request, "stage": stage}).encode())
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


class Binary:
    """A kernel with all its parameters set: a cubin, or just a program to interpret."""

    def __init__(self, *, cubin: bytes | None = None, description: bytes = b"") -> None:
        self._free = library().attn_kernel_free
        self.handle = ctypes.c_void_p()
        if cubin is None:
            check(library().attnLoadDescription(description, ctypes.byref(self.handle)))
        else:
            check(library().attn_kernel_load(cubin, len(cubin), ctypes.byref(self.handle)))
        self.description: dict[str, Any] = json.loads(
            library().attn_kernel_description(self.handle)
        )
        arguments = self.description["arguments"]
        self.arguments: dict[str, dict[str, Any]] = {each["name"]: each for each in arguments}
        self.outputs: list[str] = [each["name"] for each in arguments if each["output"]]
        maps = self.description.get("launch", {}).get("tensor_maps", [])
        self.copied_by_tma: set[str] = {arguments[each["argument"]]["name"] for each in maps}
        self._names = {name: ctypes.create_string_buffer(name.encode()) for name in self.arguments}
        self.llvm_ir = b""

    def address_of_name(self, name: str) -> int:
        if name not in self._names:
            raise Error(f"'{self.description['name']}' has no argument '{name}'")
        return ctypes.addressof(self._names[name])

    def describe_output(
        self, name: str, inputs: Sequence[bytes]
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape and strides that an output takes with these packed inputs."""
        output = ctypes.create_string_buffer(
            pack_argument(self.address_of_name(name), "bool", 0, (), ())
        )
        check(
            library().attn_kernel_describe_output(
                self.handle, b"".join(inputs), len(inputs), output
            )
        )
        _, _, rank, _, *numbers = ARGUMENT.unpack_from(output)
        return tuple(numbers[:rank]), tuple(numbers[MAX_RANK : MAX_RANK + rank])

    def __del__(self) -> None:
        if hasattr(self, "handle"):
            self._free(self.handle)
