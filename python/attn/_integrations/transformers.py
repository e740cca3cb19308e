"""attn as an attention implementation of Hugging Face Transformers.

Models treat a name that they do not know as they treat "eager". So they get what stands for
eager's masks, and their attention call computes eager's function.
"""

import functools
import math
import sys
from typing import Any, NoReturn

from .._core.errors import Error, warn
from .._core.program import LIKE
from .._core.shortcut import with_shortcut
from .._core.tensors import Tensor, get_framework
from .._functions import shipped
from .._functions.attention import decode
from .._functions.options import Options
from .._functions.splitting import MOST_DECODE_QUERIES
from . import make_failure, require
from .sdpa import WIDEST_ROW, attend
from .transformers_batching import FOR_BATCHING, SURVEY, admit, attend_batch
from .transformers_sparse import (
    adopt_indexers,
    attend_to_lists,
    hide_unlisted,
    is_short,
    lists_keys,
)

NAME = "attn"
# These say where packed documents lie. The last is what we have read from `position_ids`.
_FOR_DOCUMENTS = frozenset(["cu_seq_lens_k", "cu_seq_lens_q", "seq_idx", "attn_documents"])
# Eager takes its window and its positions from the mask, and our kernels need no bound on
# lengths. The others are meant for the loss, the head or the cache.
_WITHOUT_EFFECT = frozenset(
    [
        "cache_position",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "shift_labels",
        "sliding_window",
        "use_cache",
    ]
)
_KNOWN = _FOR_DOCUMENTS | _WITHOUT_EFFECT


@with_shortcut()
def _prefill(q: Tensor, k: Tensor, v: Tensor, dropout: float, **given: Any) -> Any:
    options = Options(q, k, v, (4, 4), {}, given.get("deterministic", False))
    options.settings[f"o{LIKE}"] = "q"
    options.set_scores(given["causal"], given["scale"], given.get("window"), given.get("softcap"))
    options.set_diagonal(given.get("diagonal"))
    options.set_heads(None, given.get("sinks"))
    options.set_cache(given.get("lengths"), None)
    options.set_matrices(given.get("mask"), given.get("bias"))
    options.set_dropout(dropout)
    for name in ("first_keys", "stop_keys"):
        if name in given:
            options.set_integers(name, given[name], 2)
    o, lse = options.run(shipped.ATTENTION)
    return (o, lse) if given.get("return_lse") else o


def _fill_empty_rows(o: Tensor, lse: Tensor, v: Tensor, mask: Any) -> Tensor:
    """As in eager, they get the mean of all values. Some models go on to read their padding."""
    import torch

    mean = v.mean(2).repeat_interleave(o.shape[1] // v.shape[1], 1).to(o.dtype)[:, :, None]
    if o.requires_grad or torch.compiler.is_compiling():
        return o.where(lse[..., None] != -math.inf, mean)
    rows = mask.padded_rows
    o[:, :, rows] = o[:, :, rows].where(lse[:, :, rows, None] != -math.inf, mean)
    return o


def _is_usual(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether the kernels take these as they are."""
    qs, ks, vs = q.shape, k.shape, v.shape
    return bool(
        len(qs) == len(ks) == len(vs) == 4
        and qs[0] == ks[0] == vs[0]
        and qs[1] >= ks[1] == vs[1]
        and q.itemsize <= 4
        and 0 < max(qs[3], vs[3]) * q.itemsize <= WIDEST_ROW
    )


def _open_mask(mask: Any, query: Tensor, key: Tensor, is_usual: bool, options: Any) -> None:
    from .transformers_mask import LazyMask, build_numbers, warn_of_dense

    is_lazy = isinstance(mask, LazyMask)
    scores = query.shape[0], 1, query.shape[-2], key.shape[-2]
    if is_lazy and is_usual and mask.numbers.ndim == 0 and mask.shape == scores:
        options["causal"], left, right = mask.band
        if left is not None:
            options["window"] = left, right
        parts = mask.mask, mask.lengths, mask.first_keys, mask.stop_keys
        for name, part in zip(("mask", "lengths", "first_keys", "stop_keys"), parts, strict=True):
            if part.ndim:
                options[name] = part
        return
    warn_of_dense(mask)
    mask = (build_numbers(mask) if is_lazy else mask)[..., : key.shape[-2]]
    if mask.is_floating_point():
        options["bias"] = mask + options["bias"] if "bias" in options else mask
    elif mask.itemsize == 1:
        options["mask"] = mask.bool()
    else:
        raise Error(f"'attention_mask' of four axes must hold floats or bool, not {mask.dtype}")


def _refuse(module: Any, name: str) -> NoReturn:
    raise Error(
        f"{type(module).__name__} passes '{name}', "
        f"which attn_implementation='{NAME}' does not apply"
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
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    deterministic: bool | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    is_batching = "write_index" in extras or SURVEY in extras
    for name, extra in extras.items():
        if extra is not None and name not in _KNOWN and not (is_batching and name in FOR_BATCHING):
            _refuse(module, name)
    if block_indices is not None:
        if not lists_keys(module):
            _refuse(module, "block_indices")
        indices = block_indices
    if output_attentions:
        warn(f"attn_implementation='{NAME}' returns no weights for 'output_attentions'")
    options: dict[str, Any] = {"causal": False, "scale": scaling}
    if softcap:
        options["softcap"] = softcap
    if s_aux is not None:
        options["sinks"] = s_aux.float().reshape(-1)
    if position_bias is not None:
        options["bias"] = position_bias
    if deterministic:
        options["deterministic"] = True
    if is_batching:
        if position_bias is not None or indices is not None:
            _refuse(module, "indices" if position_bias is None else "position_bias")
        if SURVEY in extras:
            survey = extras[SURVEY]
            return survey.attend(module, query, key, value, attention_mask, is_causal, extras), None
        return attend_batch(module, query, key, value, extras, **options), None

    is_usual, queries = _is_usual(query, key, value), query.shape[-2]
    is_packed = any(name in _FOR_DOCUMENTS and x is not None for name, x in extras.items())
    changes_scores = dropout or any(name in options for name in ("bias", "sinks", "softcap"))
    is_plain = is_usual and not (is_packed or is_causal or changes_scores)
    if indices is not None and is_plain and is_short(indices, query, key, attention_mask):
        output = attend_to_lists(query, key, value, attention_mask, indices, options)
        return output.transpose(1, 2).contiguous(), None
    if attention_mask is not None:
        _open_mask(attention_mask, query, key, is_usual, options)
    elif is_causal and queries > 1:
        options["diagonal"] = 0
    is_step = queries <= MOST_DECODE_QUERIES and queries < key.shape[-2]
    is_padded = "mask" in options and hasattr(attention_mask, "band")
    if indices is not None:
        hide_unlisted(indices, key.shape[-2], query.shape[1], options)
    if is_packed:
        from .transformers_documents import separate

        takes_spans = is_usual and not is_step
        separate(module, query, key, attention_mask, extras, indices, takes_spans, options)
    if has_empty_rows := is_padded and queries > 1 and s_aux is None:
        options["return_lse"] = True
    if not is_usual:
        output = _attend_anyhow(module, query, key, value, dropout, options)
    elif is_step and not dropout and "diagonal" not in options:
        output = decode(query, key, value, **options)
    else:
        output = _prefill(query, key, value, dropout, **options)
    if has_empty_rows:
        output = _fill_empty_rows(output[0], output[1], value, attention_mask)
    return output.transpose(1, 2).contiguous(), None


def _attend_anyhow(
    module: Any, q: Tensor, k: Tensor, v: Tensor, dropout: float, options: dict[str, Any]
) -> Tensor:
    for name, theirs in (("softcap", "softcap"), ("sinks", "s_aux")):
        if name in options:
            _refuse(module, theirs)
    mask, bias = options.get("mask"), options.get("bias")
    if bias is not None:
        mask = bias if mask is None else bias.where(mask, -math.inf)
    q, k, v = get_framework("query", q).autocast(q, k, v)
    grouped = q.shape[1] > k.shape[1]
    diagonal, is_fixed = options.get("diagonal"), "deterministic" in options
    return attend(q, k, v, mask, diagonal, dropout, options["scale"], grouped, is_fixed)


def _find_objection(model: type) -> str | None:
    """Why the model cannot give eager's results under another name."""
    for table in vars(sys.modules.get(model.__module__, sys)).values():
        if isinstance(table, dict) and isinstance(table.get("eager"), type) and NAME not in table:
            return "it picks its attention from a list of its own"
    return None


def _meet_models(base: Any) -> None:
    """Sees each model that asks for our name: it is refused, or watched for packed documents."""
    from .transformers_linear import adopt_layers
    from .transformers_packing import watch

    choose, finish = base.get_correct_attn_implementation, base.post_init
    if getattr(choose, "__module__", None) == __name__:
        return

    def choose_or_refuse(model: Any, requested_attention: Any, *rest: Any, **named: Any) -> Any:
        if requested_attention == NAME and (objection := _find_objection(type(model))):
            raise Error(
                f"{type(model).__name__} cannot use attn_implementation='{NAME}': {objection}"
            )
        if requested_attention == NAME:
            for part in model.modules():
                if isinstance(part, base):
                    watch(part, NAME)
                    adopt_layers(part, NAME)
                    adopt_indexers(part, NAME)
        return choose(model, requested_attention, *rest, **named)

    # A new model asks before it has layers.
    def finish_and_adopt(model: Any, *rest: Any, **named: Any) -> None:
        finish(model, *rest, **named)
        if model.config._attn_implementation == NAME:
            adopt_layers(model, NAME)
            adopt_indexers(model, NAME)

    for ours, theirs in ((choose_or_refuse, choose), (finish_and_adopt, finish)):
        functools.update_wrapper(ours, theirs, assigned=("__name__", "__doc__"))
    base.get_correct_attn_implementation, base.post_init = choose_or_refuse, finish_and_adopt


def register_transformers() -> None:
    """Makes `attn_implementation="attn"` available to Transformers' models."""
    require("torch")
    transformers = require("transformers")
    try:
        from .transformers_mask import make_mask
        from .transformers_packing import pack_masks

        # These affect only our name, which comes last: a failure leaves it unknown.
        _meet_models(transformers.PreTrainedModel)
        pack_masks(NAME)
        admit(NAME)
        transformers.AttentionMaskInterface.register(NAME, make_mask)
        transformers.AttentionInterface.register(NAME, _forward)
    except (AttributeError, ImportError) as error:
        raise make_failure("transformers", transformers, error) from error
