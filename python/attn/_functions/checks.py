"""Checks of the functions' arguments, under the caller's names."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

from .._core.errors import Error
from .._core.shortcut import forbid_shortcut
from .._core.tensors import FRAMEWORK_NAMES, Tensor, adopt, find_framework, get_framework, type_name

FLOATS = ("f16", "bf16", "f32")
FLOATS_8 = ("e4m3", "e5m2")
LARGEST_F32 = 3.4028234663852886e38


def describe(value: object) -> str:
    return repr(value) if isinstance(value, str | int | float | None) else type(value).__name__


def check_tensor(name: str, value: Any, rank: int | None, types: Sequence[str]) -> Tensor:
    tensor = value if find_framework(value) else adopt(name, value)
    if tensor is value and not find_framework(tensor):
        raise Error(f"'{name}' must be a tensor, not {describe(value)}")
    if (type_name(tensor.dtype) or "") not in types:
        wanted = " or ".join([FRAMEWORK_NAMES[each] for each in types])
        raise Error(f"'{name}' holds {tensor.dtype}, but must hold {wanted}")
    if rank is not None and tensor.ndim != rank:
        raise Error(f"'{name}' has the shape {list(tensor.shape)}, but must have {rank} axes")
    return tensor


def check_indices(name: str, value: Any, rank: int) -> Tensor:
    """Offsets, lengths or a table, as the kernels read them."""
    tensor = check_tensor(name, value, rank, ("i32", "i64"))
    return tensor if tensor.itemsize == 4 else get_framework(name, tensor).convert(tensor, "i32")


def _is_symbolic(value: object) -> bool:
    """Whether a tracer's stand-in for a number."""
    return type(value).__name__ in ("SymInt", "SymFloat")


def read_number(name: str, value: Any) -> Any:
    """The number in a tensor of one element. Anything else is left for the next check."""
    if not hasattr(value, "item") or math.prod(getattr(value, "shape", (0,))) != 1:
        return value
    if getattr(value, "requires_grad", False):
        raise Error(f"'{name}' is a number, so it cannot have a gradient")
    forbid_shortcut()
    return value.item()


def check_real(name: str, value: Any) -> float:
    if type(value) is not float:
        if _is_symbolic(value):
            return value  # type: ignore[no-any-return]
        if not isinstance(value, numbers.Real):
            raise Error(f"'{name}' must be a number, not {describe(value)}")
        value = value if isinstance(value, int) else float(value)
    if not -LARGEST_F32 <= value <= LARGEST_F32:
        raise Error(f"'{name}' must be finite in f32, not {value}")
    return float(value)


def check_integer(name: str, value: Any, least: int) -> int:
    if type(value) is not int and not _is_symbolic(value):
        if not isinstance(value, numbers.Integral) or isinstance(value, bool):
            raise Error(f"'{name}' takes whole numbers, not {describe(value)}")
        value = int(value)
    if value < least:
        raise Error(f"'{name}' takes whole numbers of {least} or more, not {value}")
    return value  # type: ignore[no-any-return]


def check_flag(name: str, value: Any) -> bool:
    """Takes what has a plain truth value. The text "False" has none."""
    if type(value) is bool:
        return value
    if isinstance(value, str | list | tuple | dict) or any(
        size != 1 for size in getattr(value, "shape", ())
    ):
        raise Error(f"'{name}' must be True or False, not {describe(value)}")
    if find_framework(value):
        forbid_shortcut()
    return bool(value)


def copy_into(out: Tensor, result: Tensor) -> Tensor:
    """For an `out` that a kernel cannot write as it lies."""
    if (out.shape, out.dtype, getattr(out, "device", 0)) != (
        result.shape,
        result.dtype,
        getattr(result, "device", 0),
    ):
        raise Error(
            f"'out' must have the shape {list(result.shape)}, hold {result.dtype}, "
            "and lie on the inputs' device"
        )
    out[...] = result
    return out
