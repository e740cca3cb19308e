"""Making FP8 tensors in PyTorch."""

from typing import Any

from .._core.errors import Error
from .._core.tensors import Tensor, type_name
from .._functions.checks import FLOATS_8, check_flag, describe


def quantize(tensor: Tensor, dtype: Any = None, *, per_head: bool = False) -> tuple[Tensor, Tensor]:
    """A PyTorch tensor in FP8 (e4m3 by default), and the f32 scale that restores it.

    Heads are the second axis. The largest finite size becomes the type's largest.
    """
    import torch

    dtype = torch.float8_e4m3fn if dtype is None else dtype
    if not isinstance(tensor, torch.Tensor) or tensor.is_complex() or tensor.dtype == torch.bool:
        found = tensor.dtype if isinstance(tensor, torch.Tensor) else describe(tensor)
        raise Error(f"'tensor' must be a PyTorch tensor of real numbers, not {found}")
    if not isinstance(dtype, torch.dtype) or type_name(dtype) not in FLOATS_8:
        raise Error(f"'dtype' must be torch.float8_e4m3fn or torch.float8_e5m2, not {dtype!r}")
    if check_flag("per_head", per_head) and tensor.ndim < 2:
        raise Error("'per_head' needs two axes or more")
    rows = tensor.transpose(0, 1).flatten(1) if per_head else tensor.reshape(1, tensor.numel())
    # The zero gives an empty row a maximum.
    peak = torch.nn.functional.pad(rows.abs().nan_to_num(0, 0), (0, 1)).amax(1).float()
    largest = torch.finfo(dtype).max
    scale = torch.where(peak > 0, peak / largest, 1).clamp_min(torch.finfo(torch.float32).tiny)
    divisor = scale.view(-1, *[1] * (tensor.ndim - 2))
    return (tensor.float() / divisor).clamp(-largest, largest).to(dtype), scale
