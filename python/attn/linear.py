"""Linear attention, with the names, arguments and layouts of flash-linear-attention.

q and k are (batch, tokens, key heads, D), and v is (batch, tokens, heads, E). Each function gives
the output, which is laid out as v, and the final states in f32 or None. States are (sequences,
heads, D, E), or with `state_v_first` (sequences, heads, E, D). With `cu_seqlens`, the batch has one
entry, which holds all sequences.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from ._core.errors import Error
from ._core.shortcut import with_shortcut
from ._core.tensors import Tensor
from ._functions.checks import check_flag
from ._functions.recurrence import Recurrence

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_kda",
    "chunk_simple_gla",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "fused_recurrent_simple_gla",
]

Arguments = ParamSpec("Arguments")
Outputs = tuple[Tensor, ...]


def _with_states(
    function: Callable[Arguments, Outputs],
) -> Callable[Arguments, tuple[Tensor, Tensor | None]]:
    """A shortcut repeats only tensors, so the None for no final states comes after it."""
    repeated = with_shortcut()(function)

    @functools.wraps(function)
    def call(*inputs: Arguments.args, **named: Arguments.kwargs) -> tuple[Tensor, Tensor | None]:
        outputs = repeated(*inputs, **named)
        return outputs[0], outputs[1] if len(outputs) > 1 else None

    return call


@_with_states
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **others: Any,
) -> Outputs:
    """Gated DeltaNet. `g`, the logarithm of the decay, and `beta` are (batch, tokens, heads).

    With `use_gate_in_kernel`, that logarithm is `-exp(A_log) * softplus(g + dt_bias)`.
    """
    call = Recurrence(q, k, v, others)
    call.set_decay("g", g, by_channel=False)
    if check_flag("use_gate_in_kernel", use_gate_in_kernel):
        call.set_activation(A_log, dt_bias, None)
    call.set_delta(beta, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return call.run(scale, initial_state, output_final_state, state_v_first, cu_seqlens)


@_with_states
def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **others: Any,
) -> Outputs:
    """The same for a few tokens. `gk` is a decay for each channel, in place of `g`."""
    call = Recurrence(q, k, v, {"gv": gv, **others})
    if g is not None and gk is not None:
        raise Error("attn.linear takes 'g' or 'gk', and not both")
    if g is not None:
        call.set_decay("g", g, by_channel=False)
    if check_flag("use_gate_in_kernel", use_gate_in_kernel):
        call.set_activation(A_log, dt_bias, None)
    if gk is not None:
        call.set_decay("gk", gk, by_channel=True)
    if beta is None:
        beta = call.framework.module.ones_like(call.arguments["v"][..., 0])
    call.set_delta(beta, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return call.run(scale, initial_state, output_final_state, state_v_first, cu_seqlens, True)


@_with_states
def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    *,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **others: Any,
) -> Outputs:
    """Kimi Delta Attention, whose `g` is (batch, tokens, heads, D). It takes any decay.

    With `use_gate_in_kernel` and a `lower_bound`, the logarithm of the decay is
    `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))`.
    """
    call = Recurrence(q, k, v, others)
    call.set_decay("g", g, by_channel=True)
    if check_flag("use_gate_in_kernel", use_gate_in_kernel):
        call.set_activation(A_log, dt_bias, lower_bound)
    call.set_delta(beta, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return call.run(scale, initial_state, output_final_state, state_v_first, cu_seqlens)


@_with_states
def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **others: Any,
) -> Outputs:
    """The same for a few tokens."""
    call = Recurrence(q, k, v, others)
    call.set_decay("g", g, by_channel=True)
    if check_flag("use_gate_in_kernel", use_gate_in_kernel):
        call.set_activation(A_log, dt_bias, lower_bound)
    call.set_delta(beta, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    return call.run(scale, initial_state, output_final_state, state_v_first, cu_seqlens, True)


def _open_simple_gla(call: Recurrence, g: Tensor | None, g_gamma: Tensor | None) -> Recurrence:
    if g is not None and g_gamma is not None:
        raise Error("attn.linear takes 'g' or 'g_gamma', and not both")
    if g is not None:
        call.set_decay("g", g, by_channel=False)
    if g_gamma is not None:
        call.set_parameter("g_gamma", g_gamma)
    return call


@_with_states
def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **others: Any,
) -> Outputs:
    """Mamba-2 and RetNet. The logarithm of the decay is `g`, or `g_gamma` for all of a head."""
    call = _open_simple_gla(Recurrence(q, k, v, others), g, g_gamma)
    return call.run(scale, initial_state, output_final_state, state_v_first, cu_seqlens)


@_with_states
def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **others: Any,
) -> Outputs:
    """The same for a few tokens."""
    call = _open_simple_gla(Recurrence(q, k, v, {"reverse": reverse, **others}), g, g_gamma)
    return call.run(scale, initial_state, output_final_state, state_v_first, cu_seqlens, True)
