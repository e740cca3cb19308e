"""A call, worked out once for each layout of arguments so that repeating it is cheap."""

import ctypes
import math
import numbers
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import native
from .binary import WORKSPACE, Binary
from .devices import Device
from .errors import Error
from .shortcut import Launched, witness
from .tensors import ALIGNMENT, Tensor, aligned_copy, find_framework, get_framework, padded_strides

Box = Callable[[str, Any], Any]
_call = getattr(operator, "call", lambda function, value: function(value))


def _box_integer(name: str, value: int) -> ctypes.c_int64:
    boxed = ctypes.c_int64(int(value))
    if boxed.value != value:
        raise Error(f"'{name}' is {value}, which does not fit 64 bits")
    return boxed


def _box_real(name: str, value: float) -> ctypes.c_float:
    boxed = ctypes.c_float(value)
    if math.isinf(boxed.value) and boxed.value != value:
        raise Error(f"'{name}' is {value}, which does not fit f32")
    return boxed


def choose_box(name: str, value: object) -> tuple[str, Box]:
    """The type in which a scalar is passed, and what puts it in memory."""
    if isinstance(value, numbers.Integral) or type(value).__name__ in ("bool", "bool_"):
        return "i64", _box_integer
    if isinstance(value, numbers.Real):
        return "f32", _box_real
    raise Error(f"'{name}' must be a tensor or a number, not {type(value).__name__}")


def _fill(allocate: Callable[[], Tensor], value: float) -> Callable[[], Tensor]:
    def allocate_filled() -> Tensor:
        tensor = allocate()
        tensor[...] = value
        return tensor

    return allocate_filled


class Plan:
    """`arguments` must hold a tensor.

    New outputs take the stride order of `orders`' inputs, and start with the values in `fills`.
    """

    def __init__(
        self,
        binary: Binary,
        device: Device,
        arguments: Mapping[str, Any],
        orders: Mapping[str, str],
        fills: Mapping[str, float],
    ) -> None:
        self.binary, self.device = binary, device
        # A shortcut repeats only the launch, not the filling before it.
        self._is_repeatable = not fills
        # Scalars to box and tensors to copy, by position.
        self._preparations: list[tuple[int, str, Box]] = []
        self._addressers: list[Callable[[Any], int]] = []
        self._allocators: list[Callable[[], Tensor]] = []
        self._written: list[tuple[int, Callable[[Tensor], None]]] = []
        self._results: list[int] = []
        boxes: list[object] = []
        packed = [self._add_argument(name, value, boxes) for name, value in arguments.items()]
        packed += self._add_outputs(arguments, packed, orders, fills)

        # Only the addresses change from call to call.
        before, after = native.DATA_OFFSET, native.DATA_OFFSET + 8
        self._pack = struct.Struct(f"{before}sP{native.ARGUMENT.size - after}s" * len(packed)).pack
        self._fields: list[object] = [
            part for each in packed for part in (each[:before], 0, each[after:])
        ]

    def _add_argument(self, name: str, value: Any, boxes: list[object]) -> bytes:
        label, framework = self.binary.address_of_name(name), find_framework(value)
        position = len(self._addressers)
        if framework is None:
            dtype, box = choose_box(name, value)
            boxes.append(boxed := box(name, value))
            self._preparations.append((position, name, box))
            self._addressers.append(ctypes.addressof)
            return native.pack_argument(label, dtype, ctypes.addressof(boxed), (), ())
        layout = framework.get_layout(name, value)
        if name in self.binary.outputs:
            # An output is never copied, so the runtime says what else is wrong with it.
            if not layout.is_writable:
                raise Error(f"the output '{name}' is read-only")
            if any(stride % layout.itemsize for stride in layout.byte_strides):
                raise Error(f"the output '{name}' has strides that are not whole elements")
            self._written.append((position, framework.mark_written))
        elif not layout.is_usable(name in self.binary.aligned):
            layout = framework.get_layout(name, aligned_copy(name, value))
            self._preparations.append((position, name, aligned_copy))
        self._addressers.append(framework.get_address)
        return native.pack_argument(label, layout.dtype, 0, layout.shape, layout.strides)

    def _add_outputs(
        self,
        arguments: Mapping[str, Any],
        given: list[bytes],
        orders: Mapping[str, str],
        fills: Mapping[str, float],
    ) -> list[bytes]:
        binary, packed = self.binary, list[bytes]()
        like = next(value for value in arguments.values() if find_framework(value))
        framework = get_framework("", like)
        for name in binary.outputs:
            if name != WORKSPACE:
                is_given = name in arguments
                self._results.append([*arguments].index(name) if is_given else len(given + packed))
            if name in arguments:
                continue
            binary.check_new(name)
            dtype = binary.arguments[name]["type"]
            strides: Sequence[int]
            shape, strides = binary.describe_output(name, given)
            if name == WORKSPACE and not shape[0] and binary.can_forgo_workspace:
                continue
            if name in orders:
                model = framework.get_layout(orders[name], arguments[orders[name]])
                unit = ALIGNMENT // native.BYTES[dtype] if name in binary.aligned else 1
                strides = padded_strides(shape, unit, model.strides)
            self._addressers.append(framework.get_address)
            allocate = framework.make_allocator(like, dtype, shape, strides)
            self._allocators.append(_fill(allocate, fills[name]) if name in fills else allocate)
            packed.append(
                native.pack_argument(binary.address_of_name(name), dtype, 0, shape, strides)
            )
        return packed

    def __call__(self, values: Sequence[Any]) -> list[Tensor]:
        # `held` keeps copies and boxes alive until the launch.
        held = [*values, *[allocate() for allocate in self._allocators]]
        for i, name, prepare in self._preparations:
            held[i] = prepare(name, held[i])
        for i, mark_written in self._written:
            mark_written(held[i])
        fields = self._fields.copy()
        fields[1::3] = map(_call, self._addressers, held)
        self.device.run(self.binary, packed := self._pack(*fields), len(held))
        if witness.launches is not None:
            launched = Launched(self.binary, self.device, packed, held, len(values))
            witness.launches.append(launched if self._is_repeatable else None)
        return [held[i] for i in self._results]


def derive_shape(binary: Binary, output: str, arguments: Mapping[str, Any]) -> tuple[int, ...]:
    """Asks the runtime for an output's shape. The tensors need no data."""
    packed, boxes = [], []
    for name, value in arguments.items():
        shape = [int(size) for size in getattr(value, "shape", ())]
        dtype, box = (binary.arguments[name]["type"], None) if shape else choose_box(name, value)
        boxes.append(box(name, value) if box else ctypes.c_int64())
        label, data = binary.address_of_name(name), ctypes.addressof(boxes[-1])
        packed.append(native.pack_argument(label, dtype, data, shape, [1] * len(shape)))
    return binary.describe_output(output, packed)[0]
