"""PyTorch's scaled_dot_product_attention, with what that accepts and what it refuses."""

import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._core.errors import Error, warn
from .._core.program import LIKE
from .._core.shortcut import with_shortcut
from .._core.tensors import Tensor, get_framework
from .._functions import shipped
from .._functions.checks import LARGEST_F32, check_flag, check_real, describe, read_number
from .._functions.options import Options
from . import make_failure, require

if TYPE_CHECKING:
    from .torch_dispatch import Registration

_ALIASES = {"q": "query", "k": "key", "v": "value", "mask": "attn_mask", "bias": "attn_mask"}
# The widest heads whose tiles fit an SM, in bytes.
WIDEST_ROW = 1024


@with_shortcut()
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    deterministic: bool = False,
) -> Tensor:
    """PyTorch's function of this name. Dropout draws its seed from PyTorch's generator."""
    import torch

    for name, flag in (("is_causal", is_causal), ("enable_gqa", enable_gqa)):
        if not isinstance(flag, bool):
            raise Error(f"'{name}' must be True or False, not {describe(flag)}")
    if is_causal and attn_mask is not None:
        raise Error("give 'attn_mask' or 'is_causal', but not both")
    dropout_p = _check_number("dropout_p", dropout_p)
    scale = None if scale is None else _check_number("scale", scale)
    if not 0 <= dropout_p <= 1:
        raise Error(f"'dropout_p' must lie from 0 to 1, not {dropout_p}")
    given = {"query": query, "key": key, "value": value}
    for name, tensor in (given if attn_mask is None else {**given, "attn_mask": attn_mask}).items():
        if not isinstance(tensor, torch.Tensor):
            raise Error(f"'{name}' must be a PyTorch tensor, not {describe(tensor)}")
    if query.is_nested or key.is_nested or value.is_nested:
        return _attend_nested(
            given, attn_mask, deterministic, dropout_p, is_causal, scale, enable_gqa
        )

    autocast = get_framework("query", query).autocast
    query, key, value = autocast(query, key, value)
    _check_operands(query, key, value)
    mask, diagonal = _open_mask(attn_mask, query, key)
    if mask is not None:
        (mask,) = autocast(mask)
        if mask.dtype not in (torch.bool, torch.float32, query.dtype):
            raise Error(f"'attn_mask' must hold bool, float32 or {query.dtype}, not {mask.dtype}")
    diagonal = 0 if is_causal else diagonal
    return attend(query, key, value, mask, diagonal, dropout_p, scale, enable_gqa, deterministic)


def register_torch(*, cpu: bool = False) -> "Registration":
    """Makes PyTorch's own scaled_dot_product_attention run on attn, for CUDA tensors.

    The result counts the calls, and its `remove()` switches back, as does the end of a `with`.
    With `cpu`, CPU tensors run on the interpreter, which is slow and only for trying things out.
    """
    torch = require("torch")
    try:
        from .torch_dispatch import register

        return register(check_flag("cpu", cpu))
    except ImportError as error:
        raise make_failure("torch", torch, error) from error


def _check_number(name: str, value: Any) -> float:
    return check_real(name, read_number(name, value) if getattr(value, "ndim", 1) == 0 else value)


def _check_operands(query: Tensor, key: Tensor, value: Tensor) -> None:
    if not query.is_floating_point() or query.itemsize == 1:
        raise Error(f"'query' must hold floats of 16 bits or more, not {query.dtype}")
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.dtype != query.dtype:
            raise Error(f"'{name}' holds {tensor.dtype}, but 'query' holds {query.dtype}")
        if tensor.ndim < 2:
            raise Error(f"'{name}' needs two axes or more")
        if tensor.layout != sys.modules["torch"].strided:
            raise Error(f"'{name}' must not be sparse")
    if key.shape[-1] != query.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise Error(
            f"'key' has the shape {list(key.shape)}, but needs the channels of 'query', "
            f"{list(query.shape)}, and the length of 'value', {list(value.shape)}"
        )


def _open_mask(mask: Tensor | None, query: Tensor, key: Tensor) -> tuple[Tensor | None, int | None]:
    """The mask as numbers, or as the diagonal up to which queries see."""
    bias = sys.modules.get("torch.nn.attention.bias")
    # A CausalBias is a tensor only in name: its memory means nothing.
    if bias is None or not isinstance(mask, bias.CausalBias):
        return mask, None
    if mask.variant == bias.CausalVariant.UPPER_LEFT or mask.seq_len_q == mask.seq_len_kv:
        return None, 0
    if (mask.seq_len_q, mask.seq_len_kv) == (query.shape[-2], key.shape[-2]):
        return None, key.shape[-2] - query.shape[-2]
    ones = query.new_ones(mask.seq_len_q, mask.seq_len_kv, dtype=sys.modules["torch"].bool)
    return ones.tril(mask.seq_len_kv - mask.seq_len_q), None


def _broadcast(what: str, first: Sequence[int], second: Sequence[int]) -> list[int]:
    longer, shorter = (first, second) if len(first) >= len(second) else (second, first)
    shape = list(longer)
    for axis in range(-len(shorter), 0):
        if shape[axis] == 1:
            shape[axis] = shorter[axis]
        elif shorter[axis] != 1 and shorter[axis] != shape[axis]:
            raise Error(f"{what} do not broadcast: {list(first)} and {list(second)}")
    return shape


def _find_outer_shape(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, grouped: bool) -> list[int]:
    """The result's shape without its last two axes."""
    outer_k, outer_v = list(k.shape[:-2]), list(v.shape[:-2])
    if grouped:
        if min(q.ndim, k.ndim, v.ndim) < 3:
            raise Error("with 'enable_gqa', 'query', 'key' and 'value' need an axis of heads")
        for name, outer in (("key", outer_k), ("value", outer_v)):
            if outer[-1] != q.shape[-3] and (outer[-1] == 0 or q.shape[-3] % outer[-1]):
                raise Error(f"the heads of '{name}' must divide those of 'query'")
            outer[-1] = q.shape[-3]
    outer = _broadcast("the batch and heads of 'query' and 'key'", q.shape[:-2], outer_k)
    if mask is not None:
        scores = [*outer, q.shape[-2], k.shape[-2]]
        if _broadcast("'attn_mask' and the scores", mask.shape, scores) != scores:
            raise Error(f"'attn_mask' is {list(mask.shape)}, larger than the scores, {scores}")
    return _broadcast("the batch and heads of the scores and 'value'", outer, outer_v)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    diagonal: int | None,
    p: float,
    scale: float | None,
    grouped: bool,
    deterministic: bool = False,
) -> Tensor:
    """Brings operands of one type, and of any rank, to four axes and back."""
    import torch

    if q.dtype == torch.float64:
        if not torch.compiler.is_compiling():
            warn("attn computes float64 attention in float32")
        if mask is not None and mask.dtype == torch.float64:
            mask = torch.where(mask.isinf(), mask, mask.clamp(-LARGEST_F32, LARGEST_F32)).float()
        q, k, v = q.float(), k.float(), v.float()
        return attend(q, k, v, mask, diagonal, p, scale, grouped, deterministic).double()
    outer = _find_outer_shape(q, k, v, mask, grouped)
    shape = (*outer, q.shape[-2], v.shape[-1])
    if any(size == 0 for size in shape):
        # Empty, but still a function of the inputs.
        return (q.sum() + k.sum() + v.sum()).expand(shape).contiguous()
    if q.shape[-1] == 0:
        q, k = [torch.nn.functional.pad(each, (0, 1)) for each in (q, k)]
    *batch, heads = [1] * (2 - len(outer)) + outer

    def flatten(tensor: Tensor, count: int, sides: Sequence[int]) -> Tensor:
        if tensor.ndim == 4 and tensor.shape == (*batch, count, *sides):
            return tensor
        return tensor.expand(*batch, count, *sides).flatten(0, -4)

    k, v = [each if each.ndim > 2 else each[None] for each in (k, v)]
    groups = k.shape[-3]
    if groups != v.shape[-3]:
        groups = math.lcm(int(groups), int(v.shape[-3]))
        k, v = [
            x if x.shape[-3] in (1, groups) else x.repeat_interleave(groups // x.shape[-3], -3)
            for x in (k, v)
        ]
    q = flatten(q, heads, q.shape[-2:])
    k, v = flatten(k, groups, k.shape[-2:]), flatten(v, groups, v.shape[-2:])
    if mask is not None and len(batch) > 1:
        mask = flatten(mask, heads, (q.shape[2], k.shape[2]))
    o = _launch(q, k, v, mask, diagonal, p, scale, deterministic)
    # The kernel may have padded its rows, and PyTorch's results are dense.
    o = o.clone() if o.shape[-1] * o.itemsize % 16 else o
    return o if len(shape) == 4 else o.reshape(shape)


def _launch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    diagonal: int | None,
    p: float,
    scale: float | None,
    deterministic: bool,
) -> Tensor:
    import torch

    options = Options(q, k, v, (4, 4), _ALIASES, deterministic)
    options.settings[f"o{LIKE}"] = "q"
    is_wide = max(q.shape[3], v.shape[3]) * q.itemsize > WIDEST_ROW
    options.set_scores(False, 1 / math.sqrt(q.shape[3]) if is_wide and scale is None else scale)
    options.set_diagonal(diagonal)
    options.set_dropout(p)
    if mask is not None and mask.ndim > 1 and mask.stride(-2) == 0 and not mask.requires_grad:
        # As a vector, a mask skips blocks.
        mask = mask[..., :1, :]
    is_added = mask is not None and mask.dtype != torch.bool
    options.set_matrices(None if is_added else mask, mask if is_added else None)
    if not is_wide:
        # A matrix that all heads share, and that does not learn, is likely to be a mask.
        if mask is not None and is_added and not mask.requires_grad:
            options.settings["BIAS_MASKS"] = options.settings["BIAS_SHARED"] in (2, 3)
        return options.run(shipped.ATTENTION)[0]
    if not torch.compiler.is_compiling():
        warn(f"heads of more than {WIDEST_ROW} bytes run in pieces, which is slow")
    return shipped.run(shipped.WIDE, options.arguments, options.settings, _ALIASES)[0]


def _attend_nested(
    given: dict[str, Tensor], mask: Tensor | None, deterministic: bool, *options: Any
) -> Tensor:
    import torch

    query = given["query"]
    if mask is not None:
        raise Error("nested tensors take no 'attn_mask'")
    for name, tensor in given.items():
        if not tensor.is_nested or tensor.layout != query.layout or tensor.size(0) != query.size(0):
            raise Error(f"'{name}' must be nested as the others are, with as many sequences")
    warn("nested tensors run one sequence at a time; attn.attention_varlen is faster")
    sequences = zip(*[tensor.unbind() for tensor in given.values()], strict=True)
    outputs = [
        scaled_dot_product_attention(q, k, v, None, *options, deterministic=deterministic)
        for q, k, v in sequences
    ]
    if query.layout != torch.jagged:
        return torch.nested.as_nested_tensor(outputs)
    # With the query's own offsets, the result can be combined with it.
    values = torch.cat([each.transpose(0, -2) for each in outputs])
    offsets = query.offsets()
    if query.lengths() is not None:
        offsets = torch.nn.functional.pad(query.lengths().cumsum(0), (1, 0))
    return torch.nested.nested_tensor_from_jagged(values, offsets).transpose(1, -2)
