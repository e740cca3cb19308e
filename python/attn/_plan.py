"""A call, worked out once for each layout of arguments so that repeating it is cheap."""

import ctypes
import numbers
import struct
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import _native, _tensors
from ._native import Binary, Error
from ._tensors import Layout, Tensor

# The tests set this to run tensors in host memory on the emulator, not the interpreter.
emulator_seed: int | None = None


def _box(name: str, value: object) -> tuple[str, Any]:
    if isinstance(value, numbers.Integral) or type(value).__name__ in ("bool", "bool_"):
        return "i64", _box_integer
    if isinstance(value, numbers.Real):
        return "f32", ctypes.c_float
    raise Error(f"'{name}' must be a tensor or a number, not {type(value).__name__}")


def _box_integer(value: int) -> ctypes.c_int64:
    boxed = ctypes.c_int64(int(value))
    if boxed.value != value:
        raise Error(f"the argument {value} does not fit 64 bits")
    return boxed


class Plan:
    def __init__(self, binary: Binary, arguments: Mapping[str, Any]) -> None:
        self._binary = binary
        self._arguments = list(arguments)
        # For each argument: a copy to make first, and a box for a scalar's value.
        self._steps: list[tuple[bool, Any]] = []
        self.derives_shapes = any(
            "value" in size and not size["name"].startswith("workspace ")
            for size in binary.description["sizes"]
        )
        packed: list[bytes] = []
        boxes = []
        first: tuple[str, Tensor, str] | None = None
        for name, value in arguments.items():
            label = binary.address_of_name(name)
            if not _tensors.is_array(value):
                dtype, box = _box(name, value)
                boxes.append(box(value))
                self._steps.append((False, box))
                packed.append(
                    _native.pack_argument(label, dtype, ctypes.addressof(boxes[-1]), (), ())
                )
                continue
            layout = Layout(name, value)
            first = first or (name, value, layout.device)
            if layout.device != first[2]:
                raise Error(f"'{name}' is on {layout.device}, but '{first[0]}' is on {first[2]}")
            # An output is never copied, so the runtime says what is wrong with it.
            must_copy = name not in binary.outputs and not layout.is_usable(
                name in binary.copied_by_tma
            )
            if must_copy:
                layout = Layout(name, _tensors.aligned_copy(name, value))
            self._steps.append((must_copy, None))
            packed.append(
                _native.pack_argument(label, layout.dtype, 0, layout.shape, layout.strides)
            )
        if first is None:
            raise Error("pass at least one tensor, which says where to run")

        self._allocators: list[Callable[[], Tensor]] = []
        self._results: list[int] = []
        given = list(packed)
        for name in binary.outputs:
            if name != _native.WORKSPACE:
                self._results.append(
                    self._arguments.index(name) if name in arguments else len(packed)
                )
            if name not in arguments:
                shape, strides = binary.describe_output(name, given)
                dtype = binary.arguments[name]["type"]
                self._allocators.append(_tensors.allocator(first[1], dtype, shape, strides))
                packed.append(
                    _native.pack_argument(binary.address_of_name(name), dtype, 0, shape, strides)
                )

        # Only the addresses change from call to call.
        before, after = _native.DATA_OFFSET, _native.DATA_OFFSET + 8
        self._pack = struct.Struct(f"{before}sP{_native.ARGUMENT.size - after}s" * len(packed)).pack
        self._fields: list[object] = [
            part for each in packed for part in (each[:before], 0, each[after:])
        ]
        self._address: Callable[[Tensor], int] = _tensors.address
        self._run = self._run_on_host
        if first[2] != "cpu":
            torch = sys.modules["torch"]
            self._address = torch.Tensor.data_ptr
            self._device = first[1].device.index
            self._get_stream = torch._C._cuda_getCurrentRawStream
            self._launch = _native.library().attn_kernel_launch
            self._run = self._run_on_gpu

    def _run_on_gpu(self, packed: bytes, count: int) -> None:
        if self._launch(self._binary.handle, packed, count, self._get_stream(self._device)):
            _native.check(1)

    def _run_on_host(self, packed: bytes, count: int) -> None:
        library, binary = _native.library(), self._binary
        if emulator_seed is not None:
            _native.check(
                library.attnEmulateKernel(
                    binary.handle, packed, count, binary.llvm_ir, emulator_seed
                )
            )
            return
        said = _native.collect(library.attnInterpret, binary.handle, packed, count)
        sys.stdout.write(said.get("printed", b"").decode(errors="replace"))
        for line in said.get("warnings", b"").decode(errors="replace").splitlines():
            warnings.warn(line, stacklevel=4)

    def __call__(self, values: Sequence[Any]) -> list[Tensor]:
        # `held` keeps copies and boxes alive until the launch.
        held = list(values)
        addresses = []
        for i, (must_copy, box) in enumerate(self._steps):
            if box:
                held[i] = box(held[i])
                addresses.append(ctypes.addressof(held[i]))
                continue
            if must_copy:
                held[i] = _tensors.aligned_copy(self._arguments[i], held[i])
            addresses.append(self._address(held[i]))
        for allocate in self._allocators:
            held.append(allocate())
            addresses.append(self._address(held[-1]))
        fields = self._fields.copy()
        fields[1::3] = addresses
        self._run(self._pack(*fields), len(addresses))
        return [held[i] for i in self._results]


def pack_shapes(binary: Binary, arguments: Mapping[str, Any]) -> tuple[list[bytes], list[object]]:
    """Arguments with no data, for asking about outputs, and the boxes of their scalars."""
    packed, boxes = [], []
    for name, value in arguments.items():
        shape = [int(size) for size in getattr(value, "shape", ())]
        dtype, box = (binary.arguments[name]["type"], None) if shape else _box(name, value)
        boxes.append(box(value) if box else ctypes.c_int64())
        data = ctypes.addressof(boxes[-1])
        packed.append(
            _native.pack_argument(
                binary.address_of_name(name), dtype, data, shape, [1] * len(shape)
            )
        )
    return packed, list(boxes)
