"""Finds documents that only `position_ids` mark, and sees to it that any marks reach attention.

Transformers' masks look at positions only if there is no cache, and by default a model makes one.
Many models also keep the positions to themselves. Only a model's own arguments tell whether the
caller has given a mask, and then positions mark nothing.
"""

import functools
import inspect
import re
from typing import Any, NoReturn

import torch
from transformers import masking_utils

from .._core.errors import Error
from .transformers_documents import FOUND, awaited


def _number_documents(positions: Any) -> torch.Tensor | None:
    """A document starts where positions fall, or stay at their lowest. A gap starts none."""
    if not torch.is_tensor(positions) or positions.ndim != 2 or positions.shape[1] < 2:
        return None
    later = positions[:, 1:]
    is_new = (later < positions[:, :-1]) | (later == positions.amin(1, keepdim=True))
    if not masking_utils.is_tracing(is_new) and not is_new.any():
        return None
    return torch.nn.functional.pad(is_new.cumsum(1), (1, 0))


def _refuse(name: str, model: Any, reason: str) -> NoReturn:
    raise Error(
        f"{type(model).__name__} with attn_implementation='{name}' would let packed documents "
        f"see each other: {reason}"
    )


def has_recurrent_layers(config: Any) -> bool:
    kinds = getattr(config.get_text_config(decoder=True), "layer_types", None) or ()
    return any(re.search("linear|conv|mamba|hybrid|recurrent", kind) for kind in kinds)


def _before(name: str, names: list[str], is_open: bool, model: Any, inputs: Any, named: Any) -> Any:
    """`names` are the model's parameters. With `is_open`, it takes any other too."""
    if model.config._attn_implementation != name or "write_index" in named:
        return None
    given = dict(zip(names, inputs, strict=False)) | named
    offsets, documents = given.get("cu_seq_lens_q"), None
    is_marked = any(given.get(each) is not None for each in ("cu_seq_lens_q", "seq_idx", FOUND))
    if not is_marked and given.get("attention_mask") is None:
        documents = _number_documents(given.get("position_ids"))
    if not torch.compiler.is_compiling():
        is_single = isinstance(offsets, torch.Tensor) and offsets.numel() == 2
        is_packed = (is_marked and not is_single) or documents is not None
        if is_packed and not masking_utils.is_tracing(documents):
            if documents is not None and has_recurrent_layers(model.config):
                _refuse(name, model, "its recurrent layers need 'seq_idx' and 'cu_seq_lens_q'")
            awaited.model, awaited.is_applied = id(model), False
        elif awaited.model == id(model):
            awaited.model = None
    return (inputs, named | {FOUND: documents}) if is_open and documents is not None else None


def _is_compiled(module: Any) -> bool:
    return bool(module._compiled_call_impl) or hasattr(module.forward, "_torchdynamo_orig_callable")


def _after(name: str, model: Any, inputs: Any, output: Any) -> None:
    if torch.compiler.is_compiling() or awaited.model != id(model):
        return
    awaited.model = None
    # A compiled layer gives no sign of what it has read.
    if not awaited.is_applied and not any(map(_is_compiled, model.modules())):
        _refuse(name, model, "it does not tell attention where they lie; give each a row")


def watch(model: Any, name: str) -> None:
    parameters = inspect.signature(model.forward).parameters
    is_watched = any(getattr(x, "func", None) is _before for x in model._forward_pre_hooks.values())
    if is_watched or "input_ids" not in parameters:
        return
    is_open = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    before = functools.partial(_before, name, list(parameters), is_open)
    model.register_forward_pre_hook(before, with_kwargs=True)
    model.register_forward_hook(functools.partial(_after, name))


def pack_masks(name: str) -> None:
    """An empty cache gets the masks of no cache, since some models select keys by them."""
    prepare = masking_utils._preprocess_mask_arguments
    if prepare.__module__ == __name__:
        return
    names = list(inspect.signature(prepare).parameters)

    def prepare_and_pack(*inputs: Any, **named: Any) -> Any:
        result = prepare(*inputs, **named)
        if torch.compiler.is_compiling() or awaited.model is None:
            return result
        given = dict(zip(names, inputs, strict=False)) | named
        is_done, mask, documents, queries, keys, *offsets = result
        if is_done or mask is not None or given["config"]._attn_implementation != name:
            return result
        if documents is None and queries == keys and given.get("encoder_hidden_states") is None:
            documents = _number_documents(given["position_ids"])
        if documents is None:
            return result
        awaited.is_applied = True
        documents = documents.expand(given["inputs_embeds"].shape[0], -1)
        return is_done, mask, documents, queries, keys, *offsets

    masking_utils._preprocess_mask_arguments = prepare_and_pack
