"""Attention's backward pass from a given output and log-sum-exp, as a ring of ranks needs it."""

from .._core.gradient import DETERMINISTIC, VARIANT, Gradient, Part, get_workspace_bytes
from .._core.program import LIKE
from .._core.shortcut import with_shortcut
from .._core.tensors import Tensor
from . import shipped
from .checks import FLOATS, check_flag, check_real, check_tensor
from .options import Options, Window

ALIASES = {"whole": "o"}


def run_backward(options: Options, d_o: Tensor, o: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
    check_tensor("q", options.q, 4, FLOATS)
    options.arguments["whole"] = check_tensor("o", o, 4, FLOATS)
    options.arguments["lse"] = check_tensor("lse", lse, 3, ("f32",))
    options.arguments["d_o"] = check_tensor("d_o", d_o, 4, FLOATS)
    is_fixed = DETERMINISTIC in options.settings
    gradient = Gradient(Part.WHOLE, ("q", "k", "v"), ("o",), is_fixed, get_workspace_bytes())
    options.settings[VARIANT] = gradient.spell()
    options.settings.update({f"d_{name}{LIKE}": name for name in "qkv"})
    return tuple(shipped.run(shipped.SHARE, options.arguments, options.settings, ALIASES))


@with_shortcut()
def attention_backward(
    d_o: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    lse: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    deterministic: bool = False,
) -> tuple[Tensor, ...]:
    """The gradients of q, k and v, from that of `o`. The options are those of `attention`.

    `o` and `lse` may be those over more keys than these, as `merge` gives them. The gradient of q
    is then these keys' share of it.
    """
    options = Options(q, k, v, (4, 4), {}, deterministic)
    scale = None if scale is None else check_real("scale", scale)
    options.set_scores(check_flag("causal", causal), scale, window, softcap)
    options.set_heads(alibi, None)
    options.set_matrices(mask, bias)
    return run_backward(options, d_o, o, lse)
