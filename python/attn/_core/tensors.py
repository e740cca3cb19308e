"""What a launch needs from a framework's tensors."""

import abc
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .devices import Device, Interpreter
from .errors import Error
from .native import MAX_RANK

if TYPE_CHECKING:
    from .program import Call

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
    "i8": "int8",
    "u8": "uint8",
}
_OWN_NAMES = {theirs: ours for ours, theirs in FRAMEWORK_NAMES.items()}


def type_name(dtype: object) -> str | None:
    """The language's name for a framework's type."""
    return _OWN_NAMES.get(getattr(dtype, "__name__", str(dtype)).rpartition(".")[2])


class Layout(NamedTuple):
    """All about a tensor but its address."""

    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    misalignment: int
    device: str
    is_writable: bool = True

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(stride // self.itemsize for stride in self.byte_strides)

    def is_usable(self, is_aligned: bool) -> bool:
        unit = ALIGNMENT if is_aligned else self.itemsize
        *outer, (width, step) = zip(self.shape, self.byte_strides, strict=True)
        return 0 in self.shape or (
            self.misalignment % unit == 0
            and (width == 1 or step == self.itemsize)
            and all(size == 1 or (stride >= 0 and stride % unit == 0) for size, stride in outer)
        )


class Framework(abc.ABC):
    """A library of tensors. Its integration adds one of these to `frameworks`."""

    tensor_type: type
    # Functions that every framework spells alike, such as stack and broadcast_to.
    module: Any

    @abc.abstractmethod
    def get_address(self, tensor: Tensor) -> int: ...

    @abc.abstractmethod
    def get_layout(self, name: str, tensor: Tensor) -> Layout: ...

    @abc.abstractmethod
    def make_allocator(
        self, like: Tensor, dtype: str, shape: Sequence[int], strides: Sequence[int]
    ) -> Callable[[], Tensor]:
        """Makes new tensors on `like`'s device."""

    @abc.abstractmethod
    def convert(self, tensor: Tensor, dtype: str) -> Tensor: ...

    @abc.abstractmethod
    def to_host(self, tensor: Tensor) -> Tensor:
        """A copy in host memory, which needs no gradient."""

    def name_device(self, tensor: Tensor) -> str:
        """The model of the GPU that it lies on."""
        return ""

    def expose_device(self, tensor: Tensor) -> dict[str, str]:
        """The environment in which the tensor's GPU is a process's first."""
        return {}

    def get_key(self, values: Sequence[Any]) -> list[object] | None:
        """A quicker way to what is equal only for equal layouts, if there is one."""
        return None

    def open_device(self, tensor: Tensor) -> Device:
        return Interpreter()

    def call(self, call: "Call") -> list[Tensor] | None:
        """Makes the call in the framework's own way, if the framework must see it."""
        return None

    def repeat(
        self, function: Callable[..., Any], grows: bool, inputs: Any, named: dict[str, Any]
    ) -> Any:
        """Calls a function that has a shortcut, and takes that if it can."""
        return function(*inputs, **named)

    def get_target(self, tensor: Tensor) -> str:
        """The kind of the GPU that it lies on, such as sm_86, or else nothing."""
        return ""

    def get_default_target(self) -> str:
        """The same for its first GPU."""
        return ""

    def is_compiling(self) -> bool:
        return False

    def can_write(self, values: Sequence[Any]) -> bool:
        """Whether a kernel that reads these may be given its outputs."""
        return True

    def mark_written(self, tensor: Tensor) -> None:
        return None

    def autocast(self, *tensors: Tensor) -> Sequence[Tensor]:
        """The tensors in the type in which the caller wants matrix products done."""
        return tensors

    def is_surely(self, condition: Any) -> bool:
        """Whether a condition on sizes holds, for every call that a traced graph may get."""
        return bool(condition)

    def start_alike(self, first: Tensor, second: Tensor) -> bool:
        """Whether two tensors are known to be views of the same rows."""
        return False


frameworks: list[Framework] = []
# Why a library that has been imported is not among them, by the name of its package.
failures: dict[str, Error] = {}


def check_library(library: str) -> None:
    if failure := failures.get(library):
        raise Error(str(failure)) from failure.__cause__


def find_framework(value: object) -> Framework | None:
    for framework in frameworks:
        if isinstance(value, framework.tensor_type):
            return framework
    if failures and hasattr(value, "__dlpack__"):
        for kind in type(value).__mro__:
            check_library(kind.__module__.partition(".")[0])
    return None


def get_framework(name: str, value: object) -> Framework:
    framework = find_framework(value)
    if framework is None:
        raise Error(f"'{name}' must be a tensor, not {type(value).__name__}")
    return framework


def get_type(name: str, tensor: Tensor) -> str:
    """Checks what all frameworks' layouts have in common."""
    dtype = type_name(tensor.dtype)
    if dtype is None:
        raise Error(f"'{name}' holds {tensor.dtype}; a kernel takes {', '.join(_OWN_NAMES)}")
    if not 1 <= tensor.ndim <= MAX_RANK:
        raise Error(
            f"'{name}' has {tensor.ndim} axes; a tensor has 1 to {MAX_RANK}, "
            "and a scalar is a Python number"
        )
    return dtype


def _import(library: str) -> Any:
    module = importlib.import_module(library)
    check_library(library)
    return module


def adopt(name: str, value: Any) -> Any:
    """Views an array of a framework that has no integration, through DLPack."""
    if find_framework(value) or isinstance(value, int | float):
        return value
    if type(value).__name__.endswith("Tracer"):
        raise Error(f"'{name}' is being traced by JAX; call attn outside jit, grad and vmap")
    if not hasattr(value, "__dlpack__"):
        return value
    try:
        if value.__dlpack_device__()[0] != 1:
            return _import("torch").from_dlpack(value)
        numpy = _import("numpy")
        # NumPy takes no bf16 or FP8 through DLPack, but JAX gives them as types of its own.
        is_own_type = isinstance(getattr(value, "dtype", None), numpy.dtype)
        return numpy.asarray(value) if is_own_type else numpy.from_dlpack(value)
    except (AttributeError, BufferError, ImportError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"'{name}' cannot be read through DLPack: {error}") from None


def padded_strides(shape: Sequence[int], unit: int, like: Sequence[int] = ()) -> list[int]:
    """Strides with rows at multiples of `unit`. The outer axes lie in the order of `like`'s."""
    axes = list(range(len(shape) - 1))
    if like and all(stride != 0 for stride in like[:-1]):
        axes.sort(key=lambda axis: -like[axis])
    strides, inner = [1] * len(shape), len(shape) - 1
    for axis in reversed(axes):
        strides[axis] = (strides[inner] * max(shape[inner], 1) + unit - 1) // unit * unit
        inner = axis
    return strides


def aligned_copy(name: str, tensor: Tensor) -> Tensor:
    """A copy that TMA can read. Axes that are only broadcast stay so."""
    framework = get_framework(name, tensor)
    layout = framework.get_layout(name, tensor)
    distinct = tensor[tuple(slice(None if step else 1) for step in layout.byte_strides[:-1])]
    shape, unit = distinct.shape, ALIGNMENT // layout.itemsize
    # The last row is padded too, since compute-sanitizer takes a clipped cp.async for a whole one.
    whole = [*shape[:-1], *[width + -width % unit for width in shape[-1:]]]
    copy = framework.make_allocator(tensor, layout.dtype, whole, padded_strides(shape, unit))()
    copy = copy[(..., *map(slice, shape))]
    copy[...] = distinct
    return framework.module.broadcast_to(copy, layout.shape)


def _copy_to_host(tensor: Tensor) -> Tensor:
    """Axes that are only broadcast stay so."""
    framework = find_framework(tensor)
    if framework is None:
        return tensor
    if getattr(tensor, "is_meta", False):
        raise Error("a meta tensor holds no values")
    steps = framework.get_layout("a tensor", tensor).byte_strides
    copy = framework.to_host(tensor[tuple(slice(None if step else 1) for step in steps)])
    return copy if all(steps) else framework.module.broadcast_to(copy, tensor.shape)


def copy_to_host(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _copy_to_host(value) for name, value in arguments.items()}
