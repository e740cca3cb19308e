"""PyTorch's FlexAttention, by way of a kernel that is written for its two functions."""

import functools
from collections.abc import Callable
from typing import Any

from .._core.errors import Error
from .._core.kernel import Kernel, compile
from .._core.program import LIKE
from .._core.tensors import Tensor, get_framework
from .._functions import shipped
from .._functions.checks import FLOATS, check_flag, check_real, check_tensor, describe

Modifier = Callable[..., Any] | None
_ALIASES = {"q": "query", "k": "key", "v": "value"}


@functools.cache
def _compile(text: str) -> Kernel:
    return compile(text)


def _get_kernel(text: str) -> Kernel:
    return _compile(text)


# This makes torch.compile call it, and not trace it, without PyTorch being imported here.
_get_kernel._dynamo_marked_constant = True  # type: ignore[attr-defined]


def flex_kernel(
    score_mod: Modifier = None, block_mask: Any = None, *, mask_mod: Modifier = None
) -> tuple[Kernel, dict[str, Tensor]]:
    """The kernel that `flex_attention` runs, and the tensors that its functions capture.

    Print or edit its `source`. `kernel(q, k, v, **captured)` gives the output and log-sum-exp.
    """
    from .flex_source import write_kernel

    for name, function in (("score_mod", score_mod), ("mask_mod", mask_mod)):
        if function is not None and not callable(function):
            raise Error(f"'{name}' must be a function, not {describe(function)}")
    if block_mask is not None and not hasattr(block_mask, "kv_indices"):
        raise Error(f"'block_mask' must be a BlockMask, not {describe(block_mask)}; see mask_mod=")
    if block_mask is not None and mask_mod is not None:
        raise Error("give 'block_mask' or 'mask_mod', but not both")
    text, captured = write_kernel(score_mod, block_mask, mask_mod)
    return _get_kernel(text), captured


def _check_block_mask(block_mask: Any, query: Tensor, key: Tensor) -> None:
    *outer, m, n = block_mask.shape
    if (m, n) != (query.shape[2], key.shape[2]) or any(
        size != 1 and size != query.shape[axis] for axis, size in enumerate(outer)
    ):
        raise Error(
            f"'block_mask' was made for {[*outer, m, n]}, "
            f"but the scores are {[*query.shape[:3], key.shape[2]]}"
        )


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Modifier = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    *,
    mask_mod: Modifier = None,
) -> Any:
    """PyTorch's function of this name. `mask_mod` does what a `block_mask` made from it would."""
    given = {"query": query, "key": key, "value": value}
    operands = [check_tensor(name, tensor, 4, FLOATS) for name, tensor in given.items()]
    q, k, v = get_framework("query", operands[0]).autocast(*operands)
    if not check_flag("enable_gqa", enable_gqa) and q.shape[1] != k.shape[1]:
        raise Error(f"'query' has {q.shape[1]} heads and 'key' {k.shape[1]}; pass enable_gqa=True")
    kernel, captured = flex_kernel(score_mod, block_mask, mask_mod=mask_mod)
    if block_mask is not None:
        _check_block_mask(block_mask, q, k)
    if k.shape[0] != q.shape[0] and k.shape[0] == v.shape[0] == 1:
        k, v = [x.expand(q.shape[0], -1, -1, -1) for x in (k, v)]
    arguments = {"q": q, "k": k, "v": v}
    if scale is not None:
        arguments["scale"] = check_real("scale", scale)
    for name, tensor in captured.items():
        # As in PyTorch, a lone number may lie on the CPU.
        arguments[name] = tensor.to(q.device) if tensor.numel() == 1 else tensor
    o, lse = shipped.run(kernel._program, arguments, {f"o{LIKE}": "q"}, _ALIASES)
    return (o, lse) if check_flag("return_lse", return_lse) else o
