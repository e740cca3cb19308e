"""Layers of Transformers that list the keys of each query."""

import copy
import functools
import math
import types
from typing import Any

from .._core.tensors import Tensor
from .._functions.sparse import sparse_attention

# Attention can do about this many rows of queries in the time that it takes to read a key.
_ROWS_FOR_A_READ = 150


def is_short(indices: Tensor, q: Tensor, k: Tensor, mask: Any) -> bool:
    """Whether reading each query's own keys is faster than reading all keys under a mask."""
    if mask is not None and (hasattr(mask, "band") or mask.shape[1] not in (1, k.shape[1])):
        return False
    reads = q.shape[2] * indices.shape[-1] * _ROWS_FOR_A_READ
    rows = q.shape[2] * q.shape[1] // k.shape[1]
    is_shared = indices.ndim == 3 or indices.shape[1] in (1, k.shape[1])
    return bool(is_shared and reads < max(rows, _ROWS_FOR_A_READ) * k.shape[2])


def attend_to_lists(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, indices: Tensor, options: dict[str, Any]
) -> Tensor:
    """As under a mask, a key counts once, and a query without keys gets the mean of all values."""
    import torch

    lists = (indices[:, None] if indices.ndim == 3 else indices).sort().values
    lists = lists.where(lists.diff(prepend=lists[..., :1] - 1) > 0, -1)
    bias = None
    if mask is not None:
        places = lists.clamp(0, k.shape[2] - 1).long()
        bias = torch.take_along_dim(mask, places, 3)
        if not bias.is_floating_point():
            bias = torch.where(bias.bool(), 0.0, -math.inf)
        lists = lists.where(bias > torch.finfo(bias.dtype).min, -1)
    is_fixed = "deterministic" in options
    o, lse = sparse_attention(
        q, k, v, lists, bias=bias, scale=options["scale"], return_lse=True, deterministic=is_fixed
    )
    mean = v.mean(2).repeat_interleave(q.shape[1] // v.shape[1], 1).to(o.dtype)[:, :, None]
    return o.where(lse[..., None] != -math.inf, mean)


def hide_unlisted(indices: Tensor, keys: int, heads: int, options: dict[str, Any]) -> None:
    """Each query sees only the keys that it lists. An index that names no key lists nothing."""
    import torch

    from .transformers_mask import warn_of_dense

    listed = indices.new_zeros(*indices.shape[:-1], keys + 1).bool()
    listed = listed.scatter(-1, indices.where((indices >= 0) & (indices < keys), keys).long(), True)
    mask = (listed[:, None] if listed.ndim == 3 else listed)[..., :keys]
    if mask.shape[1] not in (1, heads):
        mask = mask.repeat_interleave(heads // mask.shape[1], 1)
    if "bias" in options:
        # As in eager, a padded row that is left with no key gets the mean of all values.
        options["bias"] = options["bias"].where(mask, torch.finfo(options["bias"].dtype).min)
        return
    warn_of_dense(mask)
    options["mask"] = mask & options["mask"] if "mask" in options else mask


def _list_keys(indexer: Any, name: str, *inputs: Any, **named: Any) -> Any:
    """An indexer gives blocks to a kernel, though they hold padding. It gives keys to sdpa."""
    forward = type(indexer).forward
    if indexer.config._attn_implementation != name:
        return forward(indexer, *inputs, **named)
    twin = copy.copy(indexer)
    twin.config = types.SimpleNamespace(_attn_implementation="sdpa")
    return forward(twin, *inputs, **named)[1], None


def lists_keys(layer: Any) -> bool:
    """Whether the layer's `block_indices` are of single keys."""
    forward = getattr(getattr(layer, "indexer", None), "forward", None)
    return getattr(forward, "func", None) is _list_keys


def adopt_indexers(model: Any, name: str) -> None:
    for layer in model.modules():
        if hasattr(indexer := getattr(layer, "indexer", None), "topk_blocks"):
            assert indexer is not None
            indexer.forward = functools.partial(_list_keys, indexer, name)
