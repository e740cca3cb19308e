"""Keeps apart the documents that are packed into one row of a Transformers batch."""

import threading
import weakref
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary
from transformers.masking_utils import is_tracing

from .._core.errors import Error

# For each (batch, query): the first key that it may see, and the one after the last.
Spans = tuple[torch.Tensor, torch.Tensor]
# The argument that numbers the documents which were found in `position_ids`.
FOUND = "attn_documents"
_OFFSETS = "'cu_seq_lens_q' and 'cu_seq_lens_k'"
# Finding spans waits for the GPU, so the layers of a model share them.
_found = WeakIdKeyDictionary()


class _Awaited(threading.local):
    # The id of the innermost running model that was given packed documents.
    model: int | None = None
    is_applied = False


awaited = _Awaited()


def build_inside(spans: Spans, keys: int) -> torch.Tensor:
    columns = torch.arange(keys, device=spans[0].device)
    return ((columns >= spans[0][..., None]) & (columns < spans[1][..., None]))[:, None]


def _require(condition: torch.Tensor, message: str) -> None:
    if is_tracing(condition):
        torch._assert_async(condition, message)
    elif not condition:
        raise Error(message)


def _open_numbers(numbers: torch.Tensor, batch: int, past: Any) -> Spans:
    """Each run of one number is a document. The first has `past` keys in the cache too."""
    ids = torch.nn.functional.pad((numbers.diff(dim=1) != 0).cumsum(1), (1, 0))
    ids = ids.expand(batch, -1).contiguous()
    first, stop = torch.searchsorted(ids, ids), torch.searchsorted(ids, ids, right=True)
    return ((first + past) * (ids > 0)).int(), (stop + past).int()


def _open_offsets(
    who: str, offsets: Any, batch: int, queries: int, keys: Any, is_placed: bool
) -> Spans:
    """Offsets count through all rows, as FlashAttention's do."""
    of_q, of_k = offsets
    rows = torch.arange(batch, device=of_q.device)[:, None]
    tokens = rows * queries + torch.arange(queries, device=of_q.device)
    ids = torch.searchsorted(of_q, tokens, right=True).clamp(1, of_q.shape[0] - 1)
    first, stop = of_k[ids - 1] - rows * keys, of_k[ids] - rows * keys
    end = of_q[ids] - rows * queries
    facts = [
        (of_q[0] == 0) & (of_q[-1] == batch * queries) & (end <= queries),
        (of_k[0] == 0) & (of_k[-1] == batch * keys) & (first >= 0) & (stop <= keys),
        (of_q.diff() >= 0) & (of_k.diff() >= 0),
    ]
    if is_placed:
        # The mask has one diagonal, so each document must end on it.
        facts.append(stop - end == keys - queries)
    _require(
        torch.stack([fact.all() for fact in facts]).all(),
        f"{who} needs {_OFFSETS} to rise from 0 to its number of queries and of keys, and no "
        "document to cross into another row. Under a causal mask or a window, only the first may "
        "have more keys than queries",
    )
    return first.int(), stop.int()


def _find(who: str, marks: list[Any], q: torch.Tensor, keys: Any, is_placed: bool) -> Spans:
    """`marks` has a number for each query, or the offsets of queries and of keys."""
    batch, queries = q.shape[0], q.shape[-2]
    keys = keys[:, None] if torch.is_tensor(keys) else keys
    if len(marks) == 1:
        return _open_numbers(marks[0].to(q.device), batch, keys - queries)
    offsets = [x.to(q.device, torch.long).contiguous() for x in marks]
    return _open_offsets(who, offsets, batch, queries, keys, is_placed)


def _find_once(who: str, marks: list[Any], mask: Any, q: Any, keys: Any, is_placed: bool) -> Spans:
    if is_tracing(q):
        return _find(who, marks, q, keys, is_placed)
    # Such a tensor does not tell when it changes. A mask of ours lasts for one pass, though.
    is_mute = any(x.is_inference() for x in marks)
    if is_mute and not hasattr(mask, "band"):
        return _find(who, marks, q, keys, is_placed)
    objects = [x for x in (*marks, mask, keys) if torch.is_tensor(x)]
    facts = [q.shape, q.device, torch.is_tensor(keys) or keys, is_placed, len(objects)]
    facts += [torch.is_inference_mode_enabled(), is_mute or [x._version for x in marks]]
    spans: Spans
    for seen, references, spans in (earlier := _found.get(marks[0], [])):
        if seen == facts and all(ref() is x for ref, x in zip(references, objects, strict=True)):
            return spans
    spans = _find(who, marks, q, keys, is_placed)
    # Layers of two kinds may take turns.
    _found[marks[0]] = [(facts, [weakref.ref(x) for x in objects], spans), *earlier[:1]]
    return spans


def _check_offsets(who: str, of_q: Any, of_k: Any) -> list[torch.Tensor]:
    offsets = [of_q, of_q if of_k is None else of_k]
    for x in offsets:
        if not torch.is_tensor(x) or x.ndim != 1 or x.is_floating_point() or x.shape[0] < 2:
            raise Error(f"{who} needs {_OFFSETS} to be tensors of two integers or more")
    if offsets[0].shape != offsets[1].shape:
        raise Error(f"{who} needs {_OFFSETS} to count the same documents")
    return offsets


def _choose_marks(who: str, extras: dict[str, Any], q: Any, is_own: bool) -> list[torch.Tensor]:
    """The most explicit marks of documents. With `is_own`, the queries are among the keys."""
    of_q, of_k = extras.get("cu_seq_lens_q"), extras.get("cu_seq_lens_k")
    if of_q is not None or of_k is not None:
        return _check_offsets(who, of_q, of_k)
    is_explicit = extras.get("seq_idx") is not None
    numbers, batch, queries = extras["seq_idx" if is_explicit else FOUND], q.shape[0], q.shape[-2]
    is_matrix = torch.is_tensor(numbers) and numbers.ndim == 2
    if is_own and is_matrix and numbers.shape[1] == queries and numbers.shape[0] in (1, batch):
        return [numbers]
    if is_explicit:
        raise Error(f"{who} needs 'seq_idx' to number {[batch, queries]} queries that are keys too")
    # These are the positions of other tokens, as of the text beside an image.
    return []


def _check_choice(who: str, inside: torch.Tensor, options: dict[str, Any]) -> None:
    """Keys of other documents must not have taken the places of a query's own."""
    chosen = ~inside & options["mask"] if "mask" in options else ~inside
    if "bias" in options:
        chosen = chosen & (options["bias"] > torch.finfo(options["bias"].dtype).min)
    _require(
        ~chosen.any(),
        f"{who} selects keys across packed documents; give each document a row",
    )


def separate(
    module: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    mask: Any,
    extras: dict[str, Any],
    indices: torch.Tensor | None,
    takes_spans: bool,
    options: dict[str, Any],
) -> None:
    """Narrows `options`, which stand for `mask`, to each query's own document."""
    who, width = f"{type(module).__name__} with attn_implementation='attn'", k.shape[-2]
    is_opaque = mask is not None and not hasattr(mask, "band")
    is_placed = is_opaque or options["causal"] or "window" in options or "diagonal" in options
    marks = _choose_marks(who, extras, q, is_placed or q.shape[-2] == width)
    if not marks:
        return
    if not torch.compiler.is_compiling():
        awaited.is_applied = True
    if len(marks) == 1 and is_opaque and q.shape[-2] != width:
        _require(
            (marks[0] == marks[0][:, :1]).all(),
            f"{who} has more keys than queries under a dense mask, so it cannot tell which belong "
            "to a packed document; give each document a row",
        )
        return
    # A static cache is longer than what it holds. Every row of it holds as many keys.
    keys = q.shape[-2] if "diagonal" in options else options.get("lengths", width)
    spans = _find_once(who, marks, mask, q, keys, is_placed)
    if indices is not None and indices.shape[-1] < width:
        _check_choice(who, build_inside(spans, width), options)
    if not takes_spans:
        inside = build_inside(spans, width)
        options["mask"] = inside & options["mask"] if "mask" in options else inside
        return
    first, stop = spans
    options["first_keys"] = (
        first.maximum(options["first_keys"]) if "first_keys" in options else first
    )
    if not options["causal"]:
        options["stop_keys"] = (
            stop.minimum(options["stop_keys"]) if "stop_keys" in options else stop
        )
