"""Recurrences that the compiler takes apart, against their formulas and against themselves whole."""

import itertools
import re

import attn
import pytest
import torch
from support import EXAMPLES, ROOT, assert_close, differentiate, normal, tool
from torch.nn.functional import logsigmoid, softplus

PROGRAMS = ROOT / "bench/programs"


def check(kernel, formula, tensors, steps=2):
    weights, wide = [], [x.double() for x in tensors]
    assert_close([kernel(*tensors)], [formula(*wide)], steps)
    actual = differentiate(kernel, tensors, weights)
    assert_close(actual, differentiate(formula, wide, weights), 2 * steps)


def list_kernels(*arguments):
    return re.findall(r"^kernel (\w+)$", tool("translate", *arguments, "--explain"), re.MULTILINE)


def test_a_running_maximum_as_the_stabiliser(device):
    def formula(q, k, v, f, i):
        since = f.cumsum(-1)
        scores = (q @ k.mT * (since[..., None] + (i - since)[..., None, :]).exp()).tril()
        return scores @ v / scores.sum(-1, keepdim=True).abs().clamp_min(1)

    q, k, v = (normal(1, 2, 150, 64, device=device) for _ in range(3))
    f, i = torch.randn(2, 1, 2, 150, device=device)
    i[..., 70] = 100
    tensors = [q.abs() / 8, k.abs() / 8, v, logsigmoid(f + 2), i]
    check(attn.load(PROGRAMS / "mlstm_chunked.attn"), formula, tensors, steps=1)


def test_packed_sequences_with_learned_rates(device):
    offsets = [0, 130, 131, 131, 200]

    def formula(x, b, c, dt, dt_bias, a_log, skip):
        step, parts = softplus(dt + dt_bias), []
        for ends in itertools.pairwise(offsets):
            t = slice(*ends)
            since = (-a_log.exp() * step[t]).cumsum(0).T
            decay = (since[..., None] - since[:, None]).tril().exp().tril()
            scores = (c[t, 0] @ b[t, 0].T) * decay * step[t].T[:, None]
            parts.append(torch.einsum("hij,jhp->ihp", scores, x[t]))
        return torch.cat(parts) + skip[:, None] * x

    x, b, c = (normal(200, *shape, device=device) for shape in ((2, 64), (1, 128), (1, 128)))
    dt, heads = torch.randn(200, 2, device=device), torch.randn(3, 2, device=device) - 1
    kernel, bounds = attn.load(PROGRAMS / "mamba2_packed.attn"), torch.tensor(offsets).int()
    check(lambda *all: kernel(*all, bounds.to(device)), formula, [x, b / 4, c / 4, dt, *heads], 1)


@pytest.mark.parametrize(
    ("name", "copy"), [("delta_rule", "carry_wide"), ("scalar_decay", "whole")]
)
def test_many_heads_take_a_copy_with_the_same_results(device, name, copy):
    kernel, heads = attn.load(EXAMPLES / f"{name}.attn"), 52
    assert f"{name}_{copy}" in list_kernels(EXAMPLES / f"{name}.attn")
    q, k, v = (normal(1, 1, 100, 128, dtype=torch.bfloat16, device=device) for _ in range(3))
    a, beta = torch.rand(2, 1, 1, 100, device=device)
    tensors = [q, k / 11, v, -a / 8, beta][: 5 if name == "delta_rule" else 4]

    def run(count):
        inputs = [x.repeat_interleave(count, 1).requires_grad_() for x in tensors]
        o = kernel(*inputs)[0]
        return [x[:, -1:] for x in (o, *torch.autograd.grad(o, inputs, v.expand_as(o)))]

    assert_close(run(heads), run(1), 1)


def test_a_packed_tape_is_linear():
    said = tool(
        "translate", PROGRAMS / "mamba2_packed.attn", "--grad", "--explain", with_messages=True
    )
    assert "quadratic" not in said
    assert re.search(r"'state' in H \* \(.*N // 64.* \+ .*Q - 1.*\) \* 16384 bytes", said)


SOURCE = """
kernel f[D = 64, E = 96](q: f16[B, N, D], k: f16[B, N, D], v: f16[B, N, E], w: f32[E], lengths: i32[B]) -> (
    o: f16[B, N, E], y: f32[B, N] = None, z: f32[B, E] = None, last: f32[B, D, E] = None,
):
    for b in parallel(B):
        state, seen = zeros(D, E), zeros(1, E)
        for c in {chunks}:
            query, key, value = q[b, c, :], k[b, c, :], v[b, c, :]
            read = dot(query, f16(state))
            o[b, c, :] = f16({o})
            {more}
            state = {state}
        {after}
"""
PLAIN = {
    "chunks": "tiles(N, size=64)",
    "o": "read + dot(f16(where(c.T <= c, dot(query, key.T), 0)), value)",
    "more": "pass",
    "state": "state * 0.9 + dot(key.T, value)",
    "after": "pass",
}
# What differs from PLAIN, and the parts of the forward pass.
KINDS = {
    "plain": ({}, "ahead carry"),
    "backwards": ({"chunks": "reversed(tiles(3, N, size=32))"}, "ahead carry"),
    "loaded lengths": (
        {"chunks": "tiles(lengths[b], size=64)", "after": "last[b, :, :] = state"},
        "ahead carry",
    ),
    "a decay for each value": (
        {"state": "state * sigmoid(w[:]).T + dot(key.T, value)"},
        "ahead carry",
    ),
    "an output that mixes the strips": (
        {"o": "read * rsqrt(sum(read * read, axis=1) + 1)"},
        "carry behind",
    ),
    "a vector for each token": ({"more": "y[b, c] = sum(read * value, axis=1)"}, "carry behind"),
    "a store in a branch": (
        {"more": "if lengths[b] > 100:\n                y[b, c] = sum(read, axis=1)"},
        "carry behind",
    ),
    "a sum of what was read": (
        {"more": "seen += sum(read, axis=0)", "after": "z[b, :] = seen"},
        "carry ahead carry2",
    ),
    "a result that mixes the strips": (
        {"after": "z[b, :] = sum(state * sum(state, axis=1), axis=0)"},
        "ahead carry rest",
    ),
    "a state that is read twice": (
        {"state": "state - 0.1 * dot(key.T, f16(tanh(dot(key, f16(state))) - value))"},
        "ahead carry",
    ),
    "a state whose columns mix": (
        {
            "state": "state * rsqrt(sum(state * state, axis=1) + 1) * rsqrt(sum(state * state, axis=0) + 1) + dot(key.T, value)"
        },
        "",
    ),
    "a state that loses": ({"state": "state - dot(key.T, f16(0.1 * read - value))"}, "ahead carry"),
    "chunks of any size": ({"chunks": "tiles(N)"}, ""),
}


@pytest.mark.emulator
@pytest.mark.parametrize("name", KINDS)
def test_the_parts_compute_what_the_whole_does(tmp_path, name):
    changes, parts = KINDS[name]
    (path := tmp_path / "f.attn").write_text(SOURCE.format(**PLAIN | changes))
    small = [name for name in list_kernels(path) if name != "f_whole"]
    assert small == ([f"f_{part}" for part in parts.split()] or ["f"])
    flags = ["--device=emulator", "--check", "--shape=B=2,N=150", "--arg=lengths=uniform(70,300)"]
    flags += [f"--arg={x}=uniform(-0.3,0.3)" for x in "qk"]
    assert "check passed" in tool("run", path, *flags)
    assert "finite differences" in tool("run", path, *flags, "--grad")


LEVELS = """scores = zeros(c, c)
            for i in range(3):
                decay = exp(dot(f16(c.T + i < c), key) * 0.1 * {rate})
                scores += where((c - c.T) % 3 == i, dot(f16(query * decay), f16({other}).T), 0)
            """
SOLVE = "value = f16(solve_unit_lower(f16(0.1 * dot(key, {}.T)), value))"
# What a chunk does with `value` before it writes it.
CHAINS = {
    "a solve": SOLVE.format("key"),
    "a solve that needs the state": SOLVE.format("f16(read[:, :D])"),
    "an inner loop": LEVELS.format(rate=1, other="key * decay")
    + "value = f16(dot(f16(scores), value))",
    "a learned rate in it": LEVELS.format(rate="w[0]", other="key")
    + "value = f16(solve_unit_lower(f16(0.1 * scores), value))",
    "one that needs the state": LEVELS.format(rate=1, other="read[:, :D]")
    + "value = f16(0.1 * dot(f16(scores), value))",
}


@pytest.mark.emulator
@pytest.mark.parametrize("chunks", ["tiles(N, size=64)", "tiles(lengths[b], size=32)"])
@pytest.mark.parametrize("name", CHAINS)
def test_the_forward_pass_saves_long_chains(tmp_path, name, chunks):
    changes = {"more": CHAINS[name], "chunks": chunks}
    (path := tmp_path / "f.attn").write_text(SOURCE.format(**PLAIN | changes))
    record = tool("translate", path, "--grad").split("@f_record(")[1].split("attn.kernel")[0]
    assert record.count("attn.for ") == 1 and not re.search("attn.(invert|solve)", record)
    flags = ["--device=emulator", "--check", "--shape=B=2,N=150", "--arg=lengths=uniform(70,300)"]
    flags += [f"--arg={x}=uniform(-0.3,0.3)" for x in "qk"]
    assert "finite differences" in tool("run", path, *flags, "--grad")


def test_an_option_for_the_recurrence_keeps_it_whole():
    path = EXAMPLES / "delta_rule.attn"
    assert list_kernels(path, "--schedule=stages=2") == ["delta_rule"]
    assert "runs whole" in tool("translate", path, "--schedule=stages=2", with_messages=True)
    said = tool("translate", path, "--schedule=carry.stages=1", "--explain")
    assert re.search(r"kernel delta_rule_carry\n.*,stages=1,", said)


def test_its_ir_is_still_one_kernel_with_a_gradient(tmp_path):
    (path := tmp_path / "f.mlir").write_text(tool("translate", EXAMPLES / "scalar_decay.attn"))
    assert list_kernels(path) == [f"scalar_decay_{x}" for x in ("ahead", "carry", "whole")]
    assert "scalar_decay_backward_behind" in list_kernels(path, "--grad")


def test_a_state_as_large_as_shared_memory_allows(tmp_path):
    changes = {"state": "state * sigmoid(w[:]).T - dot(key.T, f16(read - value))"}
    (path := tmp_path / "f.attn").write_text(SOURCE.format(**PLAIN | changes))
    assert "backward_behind" in tool(
        "translate", path, "-DD=256", "-DE=256", "--grad=q,k,v", "--emit=nvvm"
    )
