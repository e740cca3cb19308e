"""The masks that Transformers get: eager's, but a causal one is not built until it is read."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import eager_mask, sdpa_mask

from .._core.errors import warn


def _make_additive(visible: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    zero = torch.zeros((), dtype=dtype, device=visible.device)
    return torch.where(visible, zero, torch.finfo(dtype).min)


class CausalMask(torch.Tensor):
    """Query i sees the keys up to i, and a lone query sees them all."""

    # Empty until something reads the mask. Whatever reads it may also change it.
    numbers: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, shape: Any, numbers: torch.Tensor) -> Any:
        mask = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=numbers.dtype, device=numbers.device
        )
        mask.numbers = numbers
        return mask

    def get_numbers(self) -> torch.Tensor:
        if self.numbers.ndim == 1:
            visible = self.numbers.new_ones(self.shape, dtype=torch.bool)
            self.numbers = _make_additive(
                visible.tril() if self.shape[2] > 1 else visible, self.dtype
            )
        return self.numbers

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, inputs: Any = (), named: Any = None) -> Any:
        warn("this model computes with its causal mask, so attn cannot skip what that hides")
        inputs, named = tree_map_only(cls, cls.get_numbers, (inputs, named or {}))
        return op(*inputs, **named)

    # These two let the mask into a layer that torch.compile has compiled.
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["numbers"], None

    @staticmethod
    def __tensor_unflatten__(inner: Any, extra: None, shape: Any, strides: Any) -> Any:
        return CausalMask(shape, inner["numbers"])

    def __repr__(self) -> str:
        return f"CausalMask({list(self.shape)})"


def is_plainly_causal(mask: Any, query: torch.Tensor, key: torch.Tensor) -> bool:
    if not isinstance(mask, CausalMask) or mask.numbers.ndim > 1:
        return False
    return bool(mask.shape[2] == query.shape[2] and mask.shape[3] == key.shape[2])


def make_mask(*, dtype: torch.dtype = torch.float32, **options: Any) -> torch.Tensor | None:
    if not options.get("allow_is_causal_skip", True) or torch.compiler.is_compiling():
        return eager_mask(dtype=dtype, **options)
    # This is None only where it would say no more than PyTorch's is_causal.
    visible = sdpa_mask(**{**options, "allow_is_bidirectional_skip": False})
    if visible is not None:
        return _make_additive(visible, dtype)
    shape = (options["batch_size"], 1, options["q_length"], options["kv_length"])
    return CausalMask(shape, torch.empty(0, dtype=dtype, device=options.get("device", "cpu")))
