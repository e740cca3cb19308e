"""The masks that Transformers get. They stand for eager's, but hold only what that is made from."""

import weakref
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from .._core.errors import warn
from .._functions.splitting import MOST_DECODE_QUERIES
from .transformers_documents import Spans, build_inside

# Causal, and how far to the left and right a query sees.
Band = tuple[bool, int | None, int | None]
_PARTS = ("mask", "lengths", "first_keys", "stop_keys", "numbers")
_VIEWS = (torch.ops.aten.alias.default, torch.ops.aten.detach.default)
_warned: "weakref.WeakValueDictionary[int, torch.Tensor]" = weakref.WeakValueDictionary()


def warn_of_dense(mask: torch.Tensor) -> None:
    """Once for each mask, however many layers read it."""
    if torch.compiler.is_compiling() or mask.ndim < 2 or mask.shape[-2] <= MOST_DECODE_QUERIES:
        return
    whole = mask if mask._base is None else mask._base
    if id(mask) not in _warned and id(whole) not in _warned:
        _warned[id(whole)] = whole
        warn("attn cannot see through this model's mask, so it reads all of it, which is slow")


class LazyMask(torch.Tensor):
    """Its parts are arguments of the attention kernel, and those that are absent have no axes.

    `numbers` is filled when something reads the mask, since that may also change it.
    """

    band: Band
    # Any other query sees some key.
    padded_rows = slice(None)
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, shape: Any, band: Band, *parts: torch.Tensor) -> Any:
        like = parts[-1]
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)

    def __init__(self, shape: Any, band: Band, *parts: torch.Tensor) -> None:
        self.band = band
        self.mask, self.lengths, self.first_keys, self.stop_keys, self.numbers = parts

    def get_numbers(self) -> torch.Tensor:
        if self.numbers.ndim == 0:
            self.numbers = build_numbers(self)
        return self.numbers

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, inputs: Any = (), named: Any = None) -> Any:
        if op in _VIEWS and (mask := inputs[0]).numbers.ndim == 0:
            return cls(mask.shape, mask.band, *[getattr(mask, part) for part in _PARTS])
        # A traced mask must stay as it came.
        is_traced = torch._guards.detect_fake_mode() is not None
        read = build_numbers if is_traced else cls.get_numbers
        tree_map_only(cls, warn_of_dense, inputs)
        inputs, named = tree_map_only(cls, read, (inputs, named or {}))
        result = op(*inputs, **named)
        if isinstance(result, torch.Tensor):
            _warned[id(result)] = result
        return result

    # These two let the mask into a graph of torch.compile.
    def __tensor_flatten__(self) -> tuple[list[str], Band]:
        return list(_PARTS), self.band

    @staticmethod
    def __tensor_unflatten__(inner: Any, band: Band, shape: Any, strides: Any) -> Any:
        return LazyMask(shape, band, *[inner[part] for part in _PARTS])

    def _stable_hash_for_caching(self) -> str:
        parts = [getattr(self, part) for part in _PARTS]
        return repr((self.shape, self.band, [(x.shape, x.stride(), x.dtype) for x in parts]))

    def __repr__(self) -> str:
        return f"LazyMask({list(self.shape)})"


def build_numbers(mask: LazyMask) -> torch.Tensor:
    if mask.numbers.ndim:
        return mask.numbers
    (causal, left, right), (_, _, m, n) = mask.band, mask.shape
    keys = torch.arange(n, device=mask.device)
    length = mask.lengths[:, None, None, None] if mask.lengths.ndim else n
    distance = torch.arange(m, device=mask.device)[:, None] + (length - m) - keys
    terms = [
        distance >= 0 if causal else None,
        None if left is None else distance <= left,
        None if right is None else distance >= -right,
        mask.mask if mask.mask.ndim else None,
        keys >= mask.first_keys[:, None, :, None] if mask.first_keys.ndim else None,
        keys < mask.stop_keys[:, None, :, None] if mask.stop_keys.ndim else None,
    ]
    numbers = mask.numbers.new_zeros(mask.shape)
    for visible in terms:
        if visible is not None:
            numbers = numbers.where(visible, torch.finfo(mask.dtype).min)
    return numbers


def _get_code(factory: str, *arguments: Any) -> Any:
    """What tells the functions that one of Transformers' factories makes."""
    make = getattr(masking_utils, factory, None)
    return make(*arguments).__code__ if make else None


_ALL_OF = _get_code("and_masks")
_WINDOW = _get_code("sliding_window_overlay", 0)
_TWO_SIDED_WINDOW = _get_code("sliding_window_bidirectional_overlay", 0)
_CHUNKS = _get_code("chunked_overlay", 0, None)
_PACKED = _get_code("packed_sequence_mask_function", None)
_REMAPPED = _get_code("remap_positions_for_packed_sequence", None, None)


class _Reader:
    """Takes apart the function that says which keys a query sees."""

    def __init__(self, queries: int, q_offset: Any, kv_offset: int, device: Any) -> None:
        self.causal = False
        self.lefts: list[int] = []
        self.rights: list[int] = []
        self.spans: list[Spans] = []
        self._queries, self._offsets, self._device = queries, (q_offset, kv_offset), device

    def read(self, function: Any, positions: torch.Tensor | None = None) -> bool:
        """False if some part of it is unknown."""
        if function is masking_utils.causal_mask_function:
            self.causal = True
            return True
        if function is masking_utils.bidirectional_mask_function:
            return True
        # Older versions of torch.compile cannot look into a closure.
        if not isinstance(getattr(function, "__closure__", None), tuple):
            return False
        code, cells = function.__code__, [cell.cell_contents for cell in function.__closure__]
        own = dict(zip(code.co_freevars, cells, strict=True))
        if code is _ALL_OF:
            # Chunks start anew with each packed sequence, whose term comes last.
            if cells[0] and getattr(cells[0][-1], "__code__", None) is _PACKED:
                ids = cells[0][-1].__closure__[0].cell_contents.contiguous()
                places = torch.arange(ids.shape[1], device=ids.device)
                positions = places - torch.searchsorted(ids, ids)
            return all(self.read(each, positions) for each in cells[0])
        if code is _REMAPPED:
            # Within a packed sequence, positions are as far apart as tokens.
            return self.read(own["mask_function"], own["position_ids"])
        if code is _WINDOW and cells[0] > 0:
            self.lefts.append(cells[0] - 1)
        elif code is _TWO_SIDED_WINDOW and cells[0] >= 0:
            self.lefts.append(cells[0])
            self.rights.append(cells[0])
        elif code is _CHUNKS:
            self._add_chunks(own["chunk_size"], own["left_padding"], positions)
        elif code is _PACKED and cells[0].shape[1] == self._queries:
            ids = cells[0].contiguous()
            self.spans.append(
                (torch.searchsorted(ids, ids), torch.searchsorted(ids, ids, right=True))
            )
        else:
            return False
        return True

    def _add_chunks(self, size: int, padding: torch.Tensor, positions: torch.Tensor | None) -> None:
        tokens = torch.arange(self._queries, device=self._device) + self._offsets[0]
        within = ((tokens if positions is None else positions) - padding[:, None]) % size
        first = tokens - within - self._offsets[1]
        self.spans.append((first, first + size))


def _find_padded_rows(keep: torch.Tensor, queries: int) -> slice | None:
    """Where the last queries sit on padding, or None if there is no padding at all."""
    hidden = (~keep).any(0).flatten().nonzero().cpu()
    if len(hidden) == 0:
        return None
    first, last = [int(hidden[end]) - keep.shape[3] + queries for end in (0, -1)]
    return slice(max(first, 0), max(last + 1, 0))


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    **options: Any,
) -> torch.Tensor | None:
    reader = _Reader(q_length, q_offset, kv_offset, device)
    is_known = not options.get("use_vmap") and not torch.is_tensor(kv_offset)
    is_known = is_known and not torch.compiler.is_exporting() and reader.read(mask_function)
    # The kernels put the last query at the last key that is in use.
    used, is_placed = q_offset + q_length - kv_offset, reader.causal or reader.lefts
    is_short = is_known and is_placed and (torch.is_tensor(used) or used != kv_length)
    if is_short and (not reader.causal or (not torch.is_tensor(used) and used > kv_length)):
        is_known = False
    if not is_known:
        sizes = {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length}
        options |= {"q_offset": q_offset, "kv_offset": kv_offset, "dtype": dtype, "device": device}
        return masking_utils.eager_mask(
            mask_function=mask_function, attention_mask=attention_mask, **sizes, **options
        )

    absent = torch.empty((), dtype=dtype, device=device)
    mask = lengths = first = stop = absent
    padded_rows = None
    if attention_mask is not None:
        padded = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        mask = padded[:, None, None, kv_offset : kv_offset + kv_length].bool()
        # Looking waits for the GPU, which pays for a prefill but not for a step.
        if 1 < q_length <= kv_length and not is_short and not masking_utils.is_tracing(mask):
            padded_rows = _find_padded_rows(mask, q_length)
            mask = absent if padded_rows is None else mask
    is_open = mask is absent and not is_placed and not reader.spans
    if is_open and options.get("allow_is_bidirectional_skip"):
        return None
    if is_short:
        lengths = (torch.zeros(batch_size, dtype=torch.int32, device=device) + used).int()
    if reader.spans:
        firsts, stops = [
            torch.stack([span[end].expand(batch_size, -1) for span in reader.spans])
            for end in (0, 1)
        ]
        first, stop = firsts.amax(0).int(), stops.amin(0).int()
    if reader.spans and q_length <= MOST_DECODE_QUERIES:
        inside = build_inside((first, stop), kv_length)
        mask, first, stop = inside & mask if mask.ndim else inside, absent, absent
    left, right = [min(bounds) if bounds else None for bounds in (reader.lefts, reader.rights)]
    shape, band = (batch_size, 1, q_length, kv_length), (reader.causal, left, right)
    result = LazyMask(shape, band, mask, lengths, first, absent if reader.causal else stop, absent)
    if padded_rows is not None:
        result.padded_rows = padded_rows
    return result
