"""attn as an attention implementation of Hugging Face Transformers.

Models treat a name that they do not know as they treat "eager". So they get eager's masks, and
their attention call computes eager's function.
"""

import functools
import sys
from typing import Any

from .._core.errors import Error, warn
from .._core.tensors import Tensor, get_framework
from .sdpa import attend

NAME = "attn"
# Models pass these along to attention, but the mask says all that they do, or they are not for it.
_NOT_FOR_ATTENTION = frozenset(
    [
        "cache_position",
        "cu_seq_lens_k",
        "cu_seq_lens_q",
        "deterministic",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "seq_idx",
        "shift_labels",
        "sliding_window",
        "use_cache",
    ]
)


def _forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    output_attentions: bool | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    from .transformers_mask import CausalMask, is_plainly_causal

    if attention_mask is not None and not is_plainly_causal(attention_mask, query, key):
        # A model that selects keys has put them into the mask too.
        extras.pop("indices", None)
    for name, extra in extras.items():
        if extra is not None and name not in _NOT_FOR_ATTENTION:
            raise Error(
                f"{type(module).__name__} passes '{name}', "
                f"which attn_implementation='{NAME}' does not apply"
            )
    if output_attentions:
        warn(f"attn_implementation='{NAME}' returns no weights for 'output_attentions'")
    mask, diagonal = attention_mask, None
    is_plain = is_plainly_causal(mask, query, key)
    if is_plain or mask is None:
        # A lone query sees its whole cache.
        mask, diagonal = None, 0 if (is_plain or is_causal) and query.shape[2] > 1 else None
    else:
        mask = (mask.get_numbers() if isinstance(mask, CausalMask) else mask)[..., : key.shape[2]]
        if mask.itemsize > 1 and not mask.is_floating_point():
            raise Error(f"'attention_mask' of four axes must hold floats or bool, not {mask.dtype}")
    query, key, value = get_framework("query", query).autocast(query, key, value)
    grouped = query.shape[1] > key.shape[1]
    output = attend(query, key, value, mask, diagonal, dropout, scaling, grouped)
    return output.transpose(1, 2).contiguous(), None


def _find_objection(model: type) -> str | None:
    """Why the model cannot give eager's results under another name."""
    for table in vars(sys.modules.get(model.__module__, sys)).values():
        if isinstance(table, dict) and isinstance(table.get("eager"), type) and NAME not in table:
            return "it picks its attention from a list of its own"
    return None


def _refuse_unfit_models() -> None:
    from transformers import PreTrainedModel

    choose = PreTrainedModel.get_correct_attn_implementation
    if getattr(choose, "__module__", None) == __name__:
        return

    def choose_or_refuse(model: Any, requested_attention: Any, *rest: Any, **named: Any) -> Any:
        if requested_attention == NAME and (objection := _find_objection(type(model))):
            raise Error(
                f"{type(model).__name__} cannot use attn_implementation='{NAME}': {objection}"
            )
        return choose(model, requested_attention, *rest, **named)

    functools.update_wrapper(choose_or_refuse, choose, assigned=("__name__", "__doc__"))
    PreTrainedModel.get_correct_attn_implementation = choose_or_refuse


def register_transformers() -> None:
    """Makes `attn_implementation="attn"` available to Transformers' models."""
    from transformers import AttentionInterface, AttentionMaskInterface

    from .transformers_mask import make_mask

    AttentionInterface.register(NAME, _forward)
    AttentionMaskInterface.register(NAME, make_mask)
    _refuse_unfit_models()
