"""The keys that score highest."""

from .._core.errors import Error
from .._core.tensors import Tensor, get_framework
from . import shipped
from .checks import FLOATS, check_flag, check_integer, check_tensor

# Beyond these and half the count, more room for candidates saves little time.
_SPARE_PLACES = 256
# The kernel counts in f32.
_MOST_KEYS = 1 << 23


def top_keys(
    q: Tensor, k: Tensor, count: int, *, weights: Tensor | None = None, causal: bool = False
) -> Tensor:
    """For each query and key head, the `count` keys of the highest scores, in rising order.

    A score is the sum of `q @ k.T` over the heads that share the key head. With `weights`, of the
    shape (batch, heads, queries), it is the sum of `weights * relu(q @ k.T)`. Of equal scores the
    first are taken. The result is (batch, key heads, queries, count) in int32, padded with -1.
    """
    q, k = [check_tensor(name, x, 4, FLOATS) for name, x in (("q", q), ("k", k))]
    framework = get_framework("q", q)
    (batch, heads, queries, _), groups = q.shape, k.shape[1]
    if groups == 0 or heads % groups:
        raise Error("query heads must be a multiple of key heads")
    if q.shape[3] == 0:
        raise Error("'q' needs at least one channel")
    if (count := check_integer("count", count, 0)) > _MOST_KEYS:
        raise Error(f"'count' must be at most {_MOST_KEYS}")
    arguments = dict(zip("qk", framework.autocast(q, k), strict=True))
    if weights is not None:
        arguments["weights"] = weights = check_tensor("weights", weights, 3, FLOATS)
        if weights.shape != q.shape[:3]:
            raise Error(
                f"'weights' has the shape {list(weights.shape)}, but must have {list(q.shape[:3])}"
            )
    arguments = {name: getattr(x, "detach", x.view)() for name, x in arguments.items()}
    library, room = framework.module, count + count // 2 + _SPARE_PLACES
    outputs = {
        name: library.empty((batch, groups, queries, size), dtype=dtype, device=q.device)
        for name, size, dtype in (
            ("indices", count, library.int32),
            ("scores", room, library.float32),
            ("keys", room, library.int32),
        )
    }
    settings = {"CAUSAL": check_flag("causal", causal)}
    shipped.run(shipped.TOP, arguments | outputs, settings, {}, (*outputs,))
    return outputs["indices"]
