"""attn as an attention implementation of Hugging Face Transformers."""

from typing import Any

from ._functions import scaled_dot_product_attention
from ._native import Error
from ._tensors import Tensor


def _forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    for name in ("softcap", "s_aux", "position_bias", "head_mask"):
        if extras.get(name) is not None:
            raise Error(
                f"this model passes '{name}', which attn_implementation='attn' does not apply"
            )
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # A mask holds the causal part already, and a lone query sees its whole cache.
    is_causal = bool(is_causal) and attention_mask is None and query.shape[2] > 1
    mask = None if attention_mask is None else attention_mask[..., : key.shape[2]]
    output = scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal, scaling, enable_gqa=True
    )
    return output.transpose(1, 2).contiguous(), None


def register_transformers() -> None:
    """Makes `attn_implementation="attn"` available to Transformers' models."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register("attn", _forward)
    AttentionMaskInterface.register("attn", sdpa_mask)
