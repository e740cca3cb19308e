"""Which calls PyTorch must see."""

import torch
from torch.autograd import forward_ad

from . import torch_operator

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
are_transforms_active = torch._C._are_functorch_transforms_active


def is_watched() -> bool:
    """Whether a tracer or a mode expects to see every operator."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch_operator.is_tracing()
        or (
            torch._C._is_torch_function_mode_enabled()
            and torch._ops._len_torch_dispatch_stack_pre_dispatch()
        )
    )


def is_transformed() -> bool:
    return bool(are_transforms_active() or forward_ad._current_level >= 0)


def is_special(tensor: torch.Tensor) -> bool:
    """Whether the tensor is more, or less, than the numbers in its memory."""
    return type(tensor) not in _PLAIN_TYPES or tensor.is_neg() or tensor.is_meta
