"""attn.linear, against the recurrence token by token."""

import itertools
import math
import re
import warnings
from pathlib import Path

import attn
import numpy
import pytest
import torch
from attn import linear
from support import assert_close, differentiate, tool
from torch.nn.functional import logsigmoid, normalize, softplus

RULES = ["gated_delta_rule", "kda", "simple_gla"]


def recur(q, k, v, g=None, beta=None, initial_state=None, cu_seqlens=None, **options):
    if options.get("use_qk_l2norm_in_kernel"):
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    g = v.new_zeros(v.shape[:3]) + options.get("g_gamma", 0) if g is None else g
    g = g[..., None] if g.ndim == 3 else g
    if options.get("use_gate_in_kernel"):
        g, rate = g + options["dt_bias"].view(v.shape[2], -1), options["A_log"].exp()[:, None]
        bound = options.get("lower_bound")
        g = bound * (rate * g).sigmoid() if bound else -rate * softplus(g)
    if options.get("use_beta_sigmoid_in_kernel"):
        beta = beta.sigmoid() * (2 if options.get("allow_neg_eigval") else 1)
    turn = (lambda x: x.mT) if options.get("state_v_first") else (lambda x: x)
    spans = [(b, 0, q.shape[1]) for b in range(q.shape[0])]
    if cu_seqlens is not None:
        spans = [(0, *ends) for ends in itertools.pairwise(cu_seqlens.tolist())]
    o, finals = torch.zeros_like(v), []
    for s, (b, start, stop) in enumerate(spans):
        state = v.new_zeros(v.shape[2], q.shape[3], v.shape[3])
        state = state if initial_state is None else turn(initial_state[s])
        for t in range(start, stop):
            state, key, written = (
                state * g[b, t, ..., None].exp(),
                k[b, t, :, None],
                v[b, t, :, None],
            )
            if beta is not None:
                written = beta[b, t, :, None, None] * (written - key @ state)
            state = state + key.mT @ written
            o[b, t] = (q[b, t, :, None] @ state)[:, 0] * options.get("scale", q.shape[3] ** -0.5)
        finals.append(turn(state))
    return o, torch.stack(finals)


def make(rule, device, batch, n, heads=(2, 2), d=64, e=64, states=0, dtype=torch.bfloat16):
    def real(*shape):
        return torch.randn(batch, n, *shape, device=device)

    tensors = {
        "q": real(heads[0], d).to(dtype),
        "k": normalize(real(heads[0], d), dim=-1).to(dtype),
        "v": real(heads[1], e).to(dtype),
        "g": logsigmoid((real(heads[1], d) if rule == "kda" else real(heads[1])) + 3),
    }
    if rule != "simple_gla":
        tensors["beta"] = real(heads[1]).sigmoid().to(dtype)
    if states:
        tensors["initial_state"] = torch.randn(states, heads[1], d, e, device=device)
    return tensors


def check(name, tensors, learns=True, steps=2, **options):
    def bind(function):
        return lambda *values: function(**dict(zip(tensors, values, strict=True)), **options)

    options["output_final_state"] = True
    ours, wide = bind(getattr(linear, name)), [x.double() for x in tensors.values()]
    assert_close(ours(*tensors.values()), bind(recur)(*wide), steps)
    if learns:
        weights = []
        actual = differentiate(ours, tensors.values(), weights)
        assert_close(actual, differentiate(bind(recur), wide, weights), 2 * steps)


@pytest.mark.parametrize("rule", RULES)
def test_a_batch(device, rule):
    check(f"chunk_{rule}", make(rule, device, 2, 70, (1, 1), 128, 128))


@pytest.mark.parametrize("d", [128, 256])
def test_a_wide_state(device, d):
    check("chunk_gated_delta_rule", make("gated_delta_rule", device, 1, 70, (1, 1), d, 256))


def test_packed_sequences_with_wide_states(device):
    tensors = make("gated_delta_rule", device, 1, 110, (1, 2), 128, 256, states=4)
    offsets = torch.tensor([3, 70, 70, 71, 105], device=device)
    check("chunk_gated_delta_rule", tensors, cu_seqlens=offsets, use_qk_l2norm_in_kernel=True)


def test_a_narrow_head_in_f32(device):
    tensors = make("kda", device, 1, 40, (1, 1), 16, 16, dtype=torch.float)
    check("chunk_kda", tensors, steps=2**-8)


@pytest.mark.parametrize("rule", RULES)
def test_packed_sequences_with_states_and_grouped_heads(device, rule):
    offsets = torch.tensor([3, 70, 70, 71, 199, 210], device=device)
    offsets = offsets.int() if rule == "kda" else offsets
    tensors = make(rule, device, 1, 215, (1, 2), states=5)
    options = {} if rule == "simple_gla" else {"use_qk_l2norm_in_kernel": True}
    check(f"chunk_{rule}", tensors, cu_seqlens=offsets, scale=0.3, **options)


@pytest.mark.parametrize(("rule", "bound"), [("gated_delta_rule", None), ("kda", -5.0)])
def test_gates_in_the_kernel(device, rule, bound):
    tensors = make(rule, device, 2, 70, e=32, dtype=torch.half)
    tensors["g"], tensors["A_log"] = tensors["g"].half(), -torch.rand(2, device=device)
    tensors["dt_bias"] = torch.randn(128 if rule == "kda" else 2, device=device) - 3
    tensors["initial_state"] = torch.randn(2, 2, 32, 64, device=device)
    flags = ["use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "allow_neg_eigval"]
    options = dict.fromkeys([*flags, "state_v_first"], True)
    check(f"chunk_{rule}", tensors, steps=0.5, lower_bound=bound, **options)


@pytest.mark.parametrize("rule", RULES)
def test_any_decay(device, rule):
    tensors = make(rule, device, 1, 150, (1, 1), 128, 128)
    g = tensors["g"]
    g[:, 20:100] = -(10 ** (5 * torch.rand_like(g[:, 20:100]) - 2))
    g[:, 120] = -math.inf
    check(f"chunk_{rule}", tensors)


def test_a_decay_for_each_head_or_none(place):
    tensors = make("simple_gla", place, 1, 100)
    del tensors["g"]
    check("chunk_simple_gla", tensors)
    check("chunk_simple_gla", tensors | {"g_gamma": -torch.rand(2, device=place) / 8})


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("is_turned", [False, True])
def test_steps(device, rule, is_turned):
    options = {"state_v_first": is_turned}
    tensors = make(rule, device, 1 if is_turned else 3, 5 if is_turned else 1, (1, 2), 128, 96, 3)
    if is_turned:
        tensors["initial_state"] = tensors["initial_state"].mT.contiguous()
        options["cu_seqlens"] = torch.tensor([0, 1, 1, 4], device=device)
    if rule != "simple_gla":
        options["use_qk_l2norm_in_kernel"] = True
    check(f"fused_recurrent_{rule}", tensors, learns=False, steps=1, **options)


def test_steps_take_long_sequences_and_gradients_too(place):
    for n in (1, 70):
        check("fused_recurrent_gated_delta_rule", make("gated_delta_rule", place, 1, n, states=1))


def test_a_sequence_does_not_depend_on_its_neighbours(device):
    tensors = make("gated_delta_rule", device, 1, 170)
    alone, _ = linear.chunk_gated_delta_rule(
        **{name: x[:, 30:130] for name, x in tensors.items()},
        cu_seqlens=torch.tensor([0, 100], device=device),
    )
    for x in tensors.values():
        x[:, :30] = x[:, 130:] = math.nan
    # These are not sorted, and lie partly outside.
    offsets = torch.tensor([130, 900, -5, 30, 130], device=device)
    o, final = linear.chunk_gated_delta_rule(**tensors, cu_seqlens=offsets)
    assert final is None and torch.equal(o[:, 30:130], alone)


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_nothing(place, shape):
    tensors = make("gated_delta_rule", place, *shape)
    state = torch.randn(shape[0], 2, 64, 64, device=place, requires_grad=True)
    o, final = linear.chunk_gated_delta_rule(
        **tensors, initial_state=state, output_final_state=True
    )
    assert o.shape == tensors["v"].shape and torch.equal(final, state)
    assert torch.equal(*torch.autograd.grad(final, state, final), final)


def test_numpy_and_compile():
    tensors = make("gated_delta_rule", "cpu", 1, 70, dtype=torch.half)
    o, _ = linear.chunk_gated_delta_rule(**tensors)
    arrays = {name: x.numpy() for name, x in tensors.items()}
    assert numpy.array_equal(linear.chunk_gated_delta_rule(**arrays)[0], o.numpy())
    compiled = torch.compile(linear.chunk_gated_delta_rule, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(**tensors)[0], o)
    k = tensors["k"].requires_grad_()
    results = [run(**tensors)[0] for run in (compiled, linear.chunk_gated_delta_rule)]
    assert all(torch.equal(result, o) for result in results)
    assert torch.equal(*[torch.autograd.grad(result, k, o)[0] for result in results])


@pytest.mark.emulator
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half])
def test_the_usual_call_prints_nothing(device, dtype):
    tensors = make("gated_delta_rule", device, 1, 64, (1, 1), 128, 128, dtype=dtype)
    with warnings.catch_warnings():
        warnings.simplefilter("error", attn.CompileWarning)
        o, _ = linear.chunk_gated_delta_rule(
            **{name: x.requires_grad_() for name, x in tensors.items()},
            use_qk_l2norm_in_kernel=True,
        )
        o.sum().backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cp_context": object()}, "does not apply 'cp_context'"),
        ({"head_first": True}, "does not apply 'head_first'"),
        ({"use_gate_in_kernel": True}, "needs 'A_log'"),
        ({"use_gate_in_kernel": True, "A_log": torch.ones(3)}, "'A_log' .* needs 2 entries"),
        ({"allow_neg_eigval": True}, "needs 'use_beta_sigmoid_in_kernel'"),
        ({"cu_seqlens": torch.tensor([0, 8])}, "a batch of 1"),
        ({"initial_state": torch.zeros(1, 2, 64, 64)}, "'initial_state' has the shape"),
        ({"g": torch.zeros(2, 8, 3)}, "'g'"),
        ({"beta": None}, "'beta' must be a tensor"),
        (
            {
                "v": torch.zeros(2, 8, 3, 64).bfloat16(),
                "g": torch.zeros(2, 8, 3),
                "beta": torch.zeros(2, 8, 3),
            },
            "multiple of key heads",
        ),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(attn.Error, match=message):
        linear.chunk_gated_delta_rule(**make("gated_delta_rule", "cpu", 2, 8) | change)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("options", [[], ["--grad"], ["--kernel=stepwise"]])
def test_no_large_tensor_is_zeroed_first(packed, options):
    path = Path(attn.__file__).parent / "kernels/linear.attn"
    options = options if "--kernel=stepwise" in options else ["--kernel=chunked", *options]
    code = tool("translate", path, "--emit=nvvm", "-Dg=True", f"-Dcu_seqlens={packed}", *options)
    arguments = re.findall(r'"name":"(\w+)","output":true([^}]*)', code.replace("\\22", '"'))
    large = [rest for name, rest in arguments if name in ("o", "d_q", "d_k", "d_v")]
    assert large
    assert not any("zeroed" in rest for rest in large)
