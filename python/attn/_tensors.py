"""What a launch needs from PyTorch's tensors and NumPy's arrays."""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ._native import MAX_RANK, Error

Tensor = Any
ALIGNMENT = 16
FRAMEWORK_NAMES = {
    "bool": "bool",
    "i32": "int32",
    "i64": "int64",
    "u32": "uint32",
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
}
_OWN_NAMES = {theirs: ours for ours, theirs in FRAMEWORK_NAMES.items()}


def type_name(dtype: object) -> str | None:
    """The language's name for a PyTorch or NumPy type."""
    return _OWN_NAMES.get(getattr(dtype, "__name__", str(dtype)).removeprefix("torch."))


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__")


def adopt(value: Any) -> Any:
    """Views another framework's array as a tensor or a NumPy array, through DLPack."""
    if not is_array(value) or is_torch(value) or type(value).__module__ == "numpy":
        return value
    is_on_host = value.__dlpack_device__()[0] == 1
    return importlib.import_module("numpy" if is_on_host else "torch").from_dlpack(value)


def address(tensor: Tensor) -> int:
    return int(tensor.data_ptr() if is_torch(tensor) else tensor.ctypes.data)


def start_alike(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are views of the same rows. A traced tensor has no address to tell by."""
    if not (is_torch(first) and is_torch(second)) or sys.modules["torch"].compiler.is_compiling():
        return False
    return bool(first.data_ptr() == second.data_ptr() and first.stride() == second.stride())


class Layout:
    """All about a tensor but its address."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        dtype = type_name(tensor.dtype)
        if dtype is None:
            raise Error(f"'{name}' holds {tensor.dtype}; a kernel takes {', '.join(_OWN_NAMES)}")
        if not 1 <= tensor.ndim <= MAX_RANK:
            raise Error(f"'{name}' has {tensor.ndim} axes; pass a scalar as a Python number")
        self.dtype = dtype
        self.shape: tuple[int, ...] = tuple(tensor.shape)
        self.itemsize: int = tensor.itemsize
        self.device = str(tensor.device) if is_torch(tensor) else "cpu"
        if self.device != "cpu" and not self.device.startswith("cuda"):
            raise Error(f"'{name}' is on {self.device}; a kernel runs on CUDA or on the CPU")
        self.byte_strides: tuple[int, ...] = (
            tuple(stride * self.itemsize for stride in tensor.stride())
            if is_torch(tensor)
            else tensor.strides
        )
        self.strides = tuple(stride // self.itemsize for stride in self.byte_strides)
        self.misalignment = address(tensor) % ALIGNMENT

    def is_usable(self, by_tma: bool) -> bool:
        unit = ALIGNMENT if by_tma else self.itemsize
        *outer, (width, step) = zip(self.shape, self.byte_strides, strict=True)
        return 0 in self.shape or (
            self.misalignment % unit == 0
            and (width == 1 or step == self.itemsize)
            and all(size == 1 or (stride >= 0 and stride % unit == 0) for size, stride in outer)
        )


def allocator(
    like: Tensor, dtype: str, shape: Sequence[int], strides: Sequence[int]
) -> Callable[[], Tensor]:
    """Makes new tensors of `like`'s kind and device. Only their rows may be padded."""
    if is_torch(like):
        torch = sys.modules["torch"]
        element = getattr(torch, FRAMEWORK_NAMES[dtype])
        return functools.partial(
            torch.empty_strided, shape, strides, dtype=element, device=like.device
        )
    numpy = sys.modules["numpy"]
    padded = (*shape[:-1], strides[-2] if len(shape) > 1 else shape[-1])
    return lambda: numpy.empty(padded, FRAMEWORK_NAMES[dtype])[..., : shape[-1]]


def padded_strides(shape: Sequence[int], unit: int) -> list[int]:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, (strides[0] * max(size, 1) + unit - 1) // unit * unit)
    return strides


def aligned_copy(name: str, tensor: Tensor) -> Tensor:
    """A copy that TMA can read. Axes that are only broadcast stay so."""
    layout = Layout(name, tensor)
    distinct = tensor[tuple(slice(1 if stride == 0 else None) for stride in layout.strides[:-1])]
    strides = padded_strides(distinct.shape, ALIGNMENT // layout.itemsize)
    copy = allocator(tensor, layout.dtype, distinct.shape, strides)()
    copy[...] = distinct
    return (
        copy.expand(layout.shape)
        if is_torch(copy)
        else sys.modules["numpy"].broadcast_to(copy, layout.shape)
    )
