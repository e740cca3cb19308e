"""FlashAttention's way of spelling options, which both of its versions share."""

from typing import Any

from .._core.errors import Error
from .._core.tensors import Tensor, type_name
from .checks import FLOATS, FLOATS_8, check_integer, check_real, check_tensor, describe, read_number
from .options import FARTHEST, Scale, Window

CACHE_ALIASES = {
    "lengths": "cache_seqlens",
    "starts": "cache_leftpad",
    "batch_indices": "cache_batch_idx",
    "rotary": "rotary_cos",
    "cos": "rotary_cos",
    "sin": "rotary_sin",
}


def heads_first(name: str, tensor: Tensor) -> Tensor:
    return check_tensor(name, tensor, 4, FLOATS + FLOATS_8).swapaxes(1, 2)


def get_window(size: Any) -> Window | None:
    is_sequence = isinstance(size, tuple | list) or getattr(size, "ndim", 0) == 1
    if not is_sequence or len(size) != 2:
        raise Error(f"'window_size' takes a pair (left, right), not {describe(size)}")
    left, right = size[0], size[1]
    if type(left) is not int or type(right) is not int:
        bounds = [read_number("window_size", bound) for bound in (left, right)]
        left, right = [check_integer("window_size", bound, -FARTHEST) for bound in bounds]
    if left < 0 and right < 0:
        return None
    return None if left < 0 else left, None if right < 0 else right


def get_cap(softcap: float | None) -> float | None:
    cap = 0 if softcap is None else check_real("softcap", read_number("softcap", softcap))
    return cap if cap > 0 else None


def get_scale(scale: Any, q: Tensor) -> Scale:
    """A tensor that the kernel can read stays one, so that it can be learned."""
    if hasattr(scale, "__dlpack__"):
        is_near = getattr(scale, "device", None) == getattr(q, "device", None)
        if not is_near or type_name(scale.dtype) != "f32":
            scale = read_number("softmax_scale", scale)
    is_number = scale is not None and not hasattr(scale, "__dlpack__")
    return check_real("softmax_scale", scale) if is_number else scale
