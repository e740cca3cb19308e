"""Learns from two small passes what a model needs of continuous batching, or why it cannot have it.

Batching makes no masks, packs all requests into one row and keeps only keys and values. It also
runs on a thread of its own, from which no error reaches the caller.
"""

from typing import Any, NamedTuple

import torch

from .._core.errors import Error, warn
from .._functions.options import Window
from .transformers_batching import STORED, SURVEY, WINDOW
from .transformers_mask import LazyMask

_FULL, _SLIDING = "full_attention", "sliding_attention"
# Two requests that end alike. Without attention, nothing may tell their last tokens apart.
_TOKENS, _POSITIONS, _TWINS = [3, 4, 7, 5, 6, 7], [0, 1, 2, 0, 1, 2], (2, 5)


def list_layer_types(config: Any) -> list[str]:
    """As the paged cache sees them."""
    if getattr(config, "layer_types", None) is not None:
        return list(config.layer_types)
    kind = _FULL if getattr(config, "sliding_window", None) is None else _SLIDING
    count: int = config.num_hidden_layers
    return [kind] * count


def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    """By more than rounding."""
    allowed = torch.finfo(first.dtype).eps ** 0.5 * first.float().norm()
    return bool((first.float() - second.float()).norm() > allowed)


def _check_twins(tensor: torch.Tensor) -> None:
    if _differ(*[tensor[..., token, :] for token in _TWINS]):
        raise Error(
            "outside attention, a token's state depends on its neighbours or on its place in "
            "the row, so requests would affect each other"
        )


def _find_window(mask: Any, is_causal: bool | None) -> Window | None:
    if mask is None and is_causal:
        return None
    if mask is not None and (not isinstance(mask, LazyMask) or mask.numbers.ndim or mask.mask.ndim):
        raise Error("its mask is more than a causal one with a window")
    if mask is None or not mask.band[0]:
        raise Error("its attention is not causal")
    return None if mask.band[1] is None else (mask.band[1], 0)


class _Stored(NamedTuple):
    layer: int
    tensors: tuple[torch.Tensor, torch.Tensor]
    versions: tuple[int, int]


class _Bypass:
    """Stands in for attention: each token gets its own value, and no kernel runs."""

    def attend(self, module: Any, q: Any, k: Any, v: Any, *_: Any) -> torch.Tensor:
        own: torch.Tensor = v.repeat_interleave(q.shape[1] // v.shape[1], 1)
        return own.transpose(1, 2).contiguous()


class _Survey:
    """Stands in for the paged cache too, and notes what each layer does with the two."""

    def __init__(self, config: Any, shards: int) -> None:
        self._config, self._shards, self.kinds = config, shards, list_layer_types(config)
        self.windows: dict[Any, Window | None] = {}
        self.updated: set[int] = set()
        self.attended: set[int] = set()
        self.edits = False

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0

    def update(self, k: torch.Tensor, v: torch.Tensor, layer_idx: int, kwargs: Any = None) -> Any:
        if layer_idx in self.updated:
            raise Error(f"layer {layer_idx} has several sets of keys and values, for one cache")
        if layer_idx is None or not 0 <= layer_idx < len(self.kinds):
            raise Error(f"its configuration gives the cache no layer {layer_idx}")
        self.updated.add(layer_idx)
        if kwargs is not None:
            kwargs[STORED] = _Stored(layer_idx, (k, v), (k._version, v._version))
        return k, v

    def attend(
        self, module: Any, q: Any, k: Any, v: Any, mask: Any, is_causal: Any, extras: dict[str, Any]
    ) -> torch.Tensor:
        if any(x.ndim != 4 or x.shape[::2] != (1, len(_TOKENS)) for x in (q, k, v)):
            raise Error("its attention does not have one query and one key for each token")
        if extras.get("cache") is self:
            self.update(k, v, getattr(module, "layer_idx", -1), extras)
            self._check_stated_shape(k, v)
        if STORED not in extras:
            raise Error("a layer attends to keys and values that it has not put into the cache")
        layer, (stored_k, stored_v), versions = extras[STORED]
        self.edits |= k is not stored_k or v is not stored_v or (k._version, v._version) != versions
        window = _find_window(mask, is_causal)
        if self.windows.setdefault(module, window) != window:
            raise Error("one module attends with several windows")
        self._check_reach(layer, window)
        self.attended.add(layer)
        for tensor in (q, k, v):
            _check_twins(tensor)
        return _Bypass().attend(module, q, k, v)

    def _check_stated_shape(self, k: torch.Tensor, v: torch.Tensor) -> None:
        """Where attention updates the cache, that takes its shape from the configuration."""
        config = self._config
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        width = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        if (
            k.shape != v.shape
            or k.shape[3] != width
            or heads not in (k.shape[1], k.shape[1] * self._shards)
        ):
            raise Error(f"its keys or values do not fit a cache of {heads} heads of {width}")

    def _check_reach(self, layer: int, window: Window | None) -> None:
        if self.kinds[layer] != _SLIDING:
            return
        kept, reach = (
            self._config.sliding_window,
            getattr(self._config, "max_position_embeddings", None),
        )
        if window is not None and window[0] is not None:
            reach = window[0] + 1
        if not kept or reach is None or reach > kept:
            raise Error(f"the cache keeps {kept} keys for layer {layer}, whose mask shows more")

    def check_layers(self) -> None:
        if missing := sorted({*range(len(self.kinds))} - self.attended):
            raise Error(f"layer {missing[0]} does not pass the batch's arguments to attention")


def _run(model: Any) -> _Survey:
    config = model.config.get_text_config()
    found = _Survey(config, getattr(model, "tp_size", None) or 1)
    if others := sorted({*found.kinds} - {_FULL, _SLIDING}):
        raise Error(f"the paged cache cannot hold its layers of type '{others[0]}'")
    # Only outside inference mode do tensors tell of edits in place.
    with torch.inference_mode(False), torch.no_grad():
        tokens, positions = torch.tensor([[_TOKENS], [_POSITIONS]], device=model.device)
        tokens = tokens % getattr(config, "vocab_size", max(_TOKENS) + 1)
        # With a mask, the positions mark no documents.
        inputs = {
            "input_ids": tokens,
            "attention_mask": torch.ones_like(tokens),
            "use_cache": False,
        }
        packed = model(**inputs, position_ids=positions, cache=found, **{SURVEY: found}).logits
        found.check_layers()
        _check_twins(packed)
        plain = model(**inputs, **{SURVEY: _Bypass()}).logits
    if _differ(plain[:, _TWINS[0]], packed[:, _TWINS[0]]):
        raise Error("it does not count positions from 0, as batching does")
    return found


def survey(model: Any, name: str) -> bool:
    """Tells each layer its window. True if steps can append to the pages and read them in place."""
    refusal = f"{type(model).__name__} cannot batch continuously with attn_implementation='{name}'"
    modes = {module: module.training for module in model.modules()}
    try:
        found = _run(model.eval())
    except Error as error:
        raise Error(f"{refusal}: {error}") from None
    except (MemoryError, OSError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if isinstance(error, AttributeError) and isinstance(error.obj, _Survey):
            cause = f"it asks its cache for '{error.name}', which the paged cache lacks"
            raise Error(f"{refusal}: {cause}") from None
        cause = f"{type(error).__name__}: {error}"
        raise Error(
            f"{refusal}: it fails on packed requests and a paged cache ({cause})"
        ) from error
    finally:
        for module, mode in modes.items():
            module.training = mode
    for module, window in found.windows.items():
        setattr(module, WINDOW, window)
    if found.edits:
        warn(
            f"{type(model).__name__} changes keys or values after it caches them, so each step of "
            "continuous batching copies them out of their pages, which is slow"
        )
    return not found.edits and _SLIDING not in found.kinds
