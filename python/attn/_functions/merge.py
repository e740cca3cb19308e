"""Combining partial results."""

import math
from collections.abc import Sequence

from .._core.errors import Error
from .._core.tensors import Tensor, get_framework
from . import shipped
from .checks import FLOATS, FLOATS_8, check_flag, check_tensor, copy_into, describe


def _stack(name: str, group: Sequence[Tensor], types: Sequence[str]) -> Tensor:
    if isinstance(group, str) or not hasattr(group, "__len__") or len(group) == 0:
        raise Error(f"'{name}' must be a list of one tensor or more, not {describe(group)}")
    tensors = [check_tensor(name, each, None, types) for each in group]
    framework = get_framework(name, tensors[0])
    for each in tensors:
        if (
            get_framework(name, each) is not framework
            or each.shape != tensors[0].shape
            or getattr(each, "device", None) != getattr(tensors[0], "device", None)
        ):
            raise Error(f"all of '{name}' must have one shape, and lie on one device")
    return framework.module.stack(tensors)


def _is_transposed(parts: Tensor, sums: Tensor, transposed: bool | None) -> bool:
    if transposed is not None:
        return check_flag("transposed", transposed) and sums.ndim > 2
    if parts.ndim < 4 or sums.ndim < 3:
        return False
    if parts.shape[:-1] != sums.shape:
        return bool(parts.shape[:-1] == sums.swapaxes(-1, -2).shape)
    if sums.shape[-1] == sums.shape[-2] > 1:
        raise Error(
            "with as many tokens as heads, the shapes do not say how 'lses' lie; pass "
            "transposed=True for those of attention_varlen and attn.flash, or else False"
        )
    return False


def merge(
    outputs: Sequence[Tensor],
    lses: Sequence[Tensor],
    *,
    transposed: bool | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Combines results over disjoint keys into the output and log-sum-exp over all of them.

    Each log-sum-exp has its output's shape without the last axis, or, if `transposed`, has heads
    before tokens where its output has them after. By default the shapes say which, if they can.
    """
    parts, sums = _stack("outputs", outputs, FLOATS + FLOATS_8), _stack("lses", lses, ("f32",))
    if parts.shape[0] != sums.shape[0]:
        raise Error(
            f"merge needs one log-sum-exp for each output, and got {len(lses)} for {len(outputs)}"
        )
    if parts.ndim < 2 or parts.shape[-1] == 0:
        raise Error("'outputs' must have a last axis of 1 channel or more")
    is_transposed = _is_transposed(parts, sums, transposed)
    sums = sums.swapaxes(-1, -2) if is_transposed else sums
    if parts.shape[:-1] != sums.shape:
        raise Error(
            f"'lses' have the shape {tuple(sums.shape[1:])} but must be {tuple(parts.shape[1:-1])}"
        )
    flat = (parts.shape[0], math.prod(sums.shape[1:]))
    arguments = {"parts": parts.reshape(*flat, parts.shape[-1]), "lses": sums.reshape(flat)}
    o, lse = shipped.run(shipped.MERGE, arguments, {}, {"parts": "outputs"})
    o, lse = o.reshape(parts.shape[1:]), lse.reshape(sums.shape[1:])
    if out is not None:
        o = copy_into(check_tensor("out", out, None, FLOATS + FLOATS_8), o)
    return o, lse.swapaxes(-1, -2) if is_transposed else lse
