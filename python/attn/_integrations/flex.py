"""PyTorch's FlexAttention, by way of a kernel that is written for its two functions."""

from collections.abc import Callable, Mapping
from typing import Any

from .._core.errors import Error
from .._core.kernel import Kernel
from .._core.tensors import Tensor, get_framework
from .._functions.checks import FLOATS, check_flag, check_real, check_tensor, describe
from . import require

Modifier = Callable[..., Any] | None
# PyTorch's other options are in capitals.
_LAUNCH_OPTIONS = ("num_", "kpack", "matrix_instr_nonkdim", "waves_per_eu")


def _check_functions(score_mod: Modifier, block_mask: Any, mask_mod: Modifier) -> Modifier:
    """Gives the mask function that applies."""
    for name, function in (("score_mod", score_mod), ("mask_mod", mask_mod)):
        if function is not None and not callable(function):
            raise Error(f"'{name}' must be a function, not {describe(function)}")
    if block_mask is None:
        return mask_mod
    if not hasattr(block_mask, "kv_indices"):
        raise Error(f"'block_mask' must be a BlockMask, not {describe(block_mask)}; see mask_mod=")
    if mask_mod is not None:
        raise Error("give 'block_mask' or 'mask_mod', but not both")
    mask_mod = block_mask.mask_mod
    if mask_mod is None or getattr(mask_mod, "__name__", "") == "_sliced_mask_mod_error":
        raise Error("'block_mask' has no mask_mod; after slicing one, set that anew")
    return mask_mod


def _check_options(options: Any) -> None:
    """They tune PyTorch's kernels or make promises to them, so none changes a result."""
    if not isinstance(options, Mapping):
        raise Error(f"'kernel_options' must be a dict, not {describe(options)}")
    for name in options:
        plain = str(name).removeprefix("fwd_").removeprefix("bwd_")
        if not plain.isupper() and not plain.startswith(_LAUNCH_OPTIONS):
            raise Error(f"'kernel_options' holds {name!r}, which is no option of PyTorch's")


def flex_kernel(
    score_mod: Modifier = None, block_mask: Any = None, *, mask_mod: Modifier = None
) -> tuple[Kernel, dict[str, Tensor]]:
    """The kernel that `flex_attention` runs, and the tensors that its functions capture.

    Print or edit its `source`. `kernel(q, k, v, **captured)` gives the output and log-sum-exp.
    """
    require("torch")
    from . import flex_blocks, flex_source

    mask_mod, blocks = _check_functions(score_mod, block_mask, mask_mod), None
    if block_mask is not None:
        table = flex_blocks.build_table(block_mask)
        blocks = flex_source.find_blocks(table, block_mask.BLOCK_SIZE, None, None)
    written = flex_source.find_kernel(score_mod, mask_mod, blocks, False, None, True)
    return written.kernel, flex_source.name_inputs(written, None)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Modifier = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: Any = None,
    mask_mod: Modifier = None,
) -> Any:
    """PyTorch's function of this name. `mask_mod` does what a `block_mask` made from it would."""
    import torch
    from torch.nn.attention.flex_attention import AuxOutput, AuxRequest

    from . import flex_blocks, flex_compiled, flex_source

    given = {"query": query, "key": key, "value": value}
    operands = [check_tensor(name, tensor, 4, FLOATS) for name, tensor in given.items()]
    q, k, v = get_framework("query", operands[0]).autocast(*operands)
    if not check_flag("enable_gqa", enable_gqa) and q.shape[1] != k.shape[1]:
        raise Error(f"'query' has {q.shape[1]} heads and 'key' {k.shape[1]}; pass enable_gqa=True")
    mask_mod = _check_functions(score_mod, block_mask, mask_mod)
    scale = None if scale is None else check_real("scale", scale)
    return_lse = check_flag("return_lse", return_lse)
    if kernel_options is not None:
        _check_options(kernel_options)
    if return_aux is not None and not isinstance(return_aux, AuxRequest):
        raise Error(f"'return_aux' must be an AuxRequest, not {describe(return_aux)}")
    if return_aux is not None and return_lse:
        raise Error("give 'return_lse' or 'return_aux', but not both")
    table = sizes = None
    if block_mask is not None:
        flex_blocks.check_block_mask(block_mask, q, k)
        table, sizes = flex_blocks.build_table(block_mask), block_mask.BLOCK_SIZE
    if k.shape[0] != q.shape[0] and k.shape[0] == v.shape[0] == 1:
        k, v = [x.expand(q.shape[0], -1, -1, -1) for x in (k, v)]

    has_peak = return_aux is not None and bool(return_aux.max_scores)
    attend = flex_compiled.attend if torch.compiler.is_dynamo_compiling() else flex_source.attend
    o, lse, *peak = attend(q, k, v, scale, table, sizes, has_peak, score_mod, mask_mod)
    if return_aux is None:
        return (o, lse) if return_lse else o
    # As in PyTorch, the largest scores have no gradient.
    return o, AuxOutput(lse if return_aux.lse else None, peak[0].detach() if has_peak else None)
