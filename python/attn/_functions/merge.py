"""Combining partial results."""

import math
from collections.abc import Sequence

from .._core.errors import Error
from .._core.tensors import Tensor, get_framework
from . import shipped
from .checks import FLOATS, FLOATS_8, check_tensor, describe
from .options import WIDEST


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


def merge(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Combines results over disjoint keys into the output and log-sum-exp over all of them.

    Each log-sum-exp has its output's shape without the last axis.
    """
    parts, sums = _stack("outputs", outputs, FLOATS + FLOATS_8), _stack("lses", lses, ("f32",))
    if parts.shape[0] != sums.shape[0]:
        raise Error(
            f"merge needs one log-sum-exp for each output, and got {len(lses)} for {len(outputs)}"
        )
    if parts.ndim < 2 or not 0 < parts.shape[-1] <= WIDEST:
        raise Error(f"'outputs' must have a last axis of 1 to {WIDEST} channels")
    if parts.shape[:-1] != sums.shape:
        raise Error(
            f"'lses' have the shape {tuple(sums.shape[1:])} but must be {tuple(parts.shape[1:-1])}"
        )
    flat = (parts.shape[0], math.prod(sums.shape[1:]))
    arguments = {"parts": parts.reshape(*flat, parts.shape[-1]), "lses": sums.reshape(flat)}
    o, lse = shipped.run(shipped.MERGE, arguments, {}, {"parts": "outputs"})
    return o.reshape(parts.shape[1:]), lse.reshape(sums.shape[1:])
