"""Attention to listed keys."""

from typing import Any

from .._core.errors import Error
from .._core.gradient import DETERMINISTIC
from .._core.shortcut import with_shortcut
from .._core.tensors import Tensor, get_framework
from . import shipped
from .checks import FLOATS, check_flag, check_integer, check_real, check_tensor


@with_shortcut()
def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | int,
    indices: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
) -> Any:
    """`attention`, in which each query sees only the keys that `indices` lists for it.

    `indices` is (batch, queries, count), or (batch, key heads, queries, count). One that names no
    key, such as -1, is padding. For a latent cache, `v` may be the number of leading channels of
    `k` that are the values, so that each row is read once. `bias` has the shape of `indices`, and
    is added to the scores.
    """
    q, k = [check_tensor(name, x, 4, FLOATS) for name, x in (("q", q), ("k", k))]
    framework = get_framework("q", q)
    q, k = framework.autocast(q, k)
    (batch, heads, queries, width), groups = q.shape, k.shape[1]
    if groups == 0 or heads % groups:
        raise Error("query heads must be a multiple of key heads")
    indices = check_tensor("indices", indices, None, ("i32", "i64"))
    lists = indices[:, None] if indices.ndim == 3 else indices
    if lists.ndim != 4 or (*lists.shape[:3],) not in (
        (batch, 1, queries),
        (batch, groups, queries),
    ):
        raise Error(
            f"'indices' has the shape {list(indices.shape)}, but must have "
            f"[{batch}, {queries}, count] or [{batch}, {groups}, {queries}, count]"
        )
    arguments = {
        "q": q.reshape(batch, groups, heads // groups, queries, width),
        "k": k,
        "indices": framework.module.broadcast_to(lists, (batch, groups, *lists.shape[2:])),
    }
    if bias is not None:
        if (bias := check_tensor("bias", bias, None, FLOATS)).shape != indices.shape:
            raise Error(f"'bias' has the shape {list(bias.shape)}, not {list(indices.shape)}")
        shape = arguments["indices"].shape
        arguments["bias"] = framework.module.broadcast_to(bias.reshape(lists.shape), shape)
    settings: dict[str, object] = {}
    if isinstance(v, int):
        if check_integer("v", v, 1) > width:
            raise Error(f"'v' asks for {v} channels, but 'k' has {width}")
        settings["E"] = v
    else:
        (arguments["v"],) = framework.autocast(check_tensor("v", v, 4, FLOATS))
    if scale is not None:
        arguments["scale"] = check_real("scale", scale)
    if check_flag("deterministic", deterministic):
        settings[DETERMINISTIC] = True
    o, lse = shipped.run(shipped.SPARSE, arguments, settings, {})
    o = o.reshape(batch, heads, queries, o.shape[-1])
    return (o, lse.reshape(batch, heads, queries)) if check_flag("return_lse", return_lse) else o
