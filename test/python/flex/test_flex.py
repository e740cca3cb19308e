"""attn.flex_attention against its functions applied to dense scores."""

import math
import sys
import types
from unittest import mock

import attn
import pytest
import torch
import torch.nn.functional as F
from support import assert_accurate, assert_gradients, dense, normal
from torch.nn.attention import flex_attention as flex

pytestmark = pytest.mark.filterwarnings("ignore")
B, H, N, D = 2, 2, 256, 64
SECONDS = torch.arange(N, dtype=torch.double) + 1.7e9
try:
    from bench import gym_cases

    GYM = [*gym_cases.list_masks(B, H, N, "cpu"), *gym_cases.list_scores(B, H, N, "cpu")]
except ImportError:
    GYM = []


def apply_densely(function, shape, device, *scores):
    for axis in (3, 2, 1, 0):
        axes = [0 if axis == i else None for i in range(4)]
        function = torch.vmap(function, (*[0] * len(scores), *axes))
    with torch._dynamo._trace_wrapped_higher_order_op.TransformGetItemToIndex():
        return function(*scores, *[torch.arange(size, device=device) for size in shape])


def reference(q, k, v, score_mod=None, mask_mod=None):
    shape = (*q.shape[:3], k.shape[2])

    def edit(s):
        return apply_densely(score_mod, shape, q.device, s).to(s.dtype) if score_mod else s

    visible = apply_densely(mask_mod, shape, q.device) if mask_mod else None
    return dense(q, k, v, visible=visible, edit=edit)


def check(result, q, k, v, score_mod=None, mask_mod=None):
    exact = reference(q.double(), k.double(), v.double(), score_mod, mask_mod)
    assert_accurate(result[0], exact[0], reference(q, k, v, score_mod, mask_mod)[0])
    torch.testing.assert_close(result[1].double(), exact[1], atol=4e-3, rtol=1e-5)


def inputs(device, m=N, n=N):
    return [normal(B, H, length, D, device=device) for length in (m, n, n)]


@pytest.mark.parametrize("name", GYM)
def test_the_gym(place, name):
    qkv, masks = inputs(place), gym_cases.list_masks(B, H, N, place)
    if name in masks:
        mask_mod = masks[name]()
        given = {"block_mask": flex.create_block_mask(mask_mod, B, H, N, N, place, BLOCK_SIZE=64)}
        for options in [given] + [{"mask_mod": mask_mod}] * (place == "cpu"):
            check(attn.flex_attention(*qkv, return_lse=True, **options), *qkv, None, mask_mod)
        return
    score_mod = gym_cases.list_scores(B, H, N, place)[name]()
    if name == "soft cap, approximate":
        with pytest.raises(attn.Error, match=r"softcapping.py:\d+: .* 'approx.tanh'"):
            attn.flex_attention(*qkv, score_mod)
        return
    check(attn.flex_attention(*qkv, score_mod, return_lse=True), *qkv, score_mod)


SCORES = {
    "rounding": lambda s, b, h, i, j: s + torch.round((i - j) / 32) + ((j - 9) / 7).ceil() / 9,
    "division": lambda s, b, h, i, j: s
    + torch.div(i - j, -7, rounding_mode="trunc") / 9
    + (i - j) // 11 / 9
    + torch.fmod(j - i, 5) / 3
    + (j - i) % -3,
    "powers": lambda s, b, h, i, j: s**2 / 4 + 2.0**-h - (i - j) ** 2 / 9999 + 2**b * (j % 2),
    "activations": lambda s, b, h, i, j: F.silu(s)
    + F.softplus(s, beta=2)
    + F.relu(s)
    - F.logsigmoid(s)
    - F.gelu(s, approximate="tanh")
    - F.leaky_relu(s, 0.2),
    "truth values": lambda s, b, h, i, j: (s + (i > j) * 0.5 - (j % 3 == 0).float()).masked_fill(
        torch.logical_and(j > 9, ~(j % 7 != h)), -math.inf
    ),
    "clamps": lambda s, b, h, i, j: torch.clamp(s, -1, 1.5)
    + torch.min(i, j) / 99
    - torch.log1p(abs(i - j))
    + (1 - s).clamp(min=0) * torch.sign(j - 20),
    "no score": lambda s, b, h, i, j: torch.where(j <= i, torch.zeros_like(s), -3.0 + j / 99),
    "a constant": lambda s, b, h, i, j: s.new_full((), 2.0),
}


@pytest.mark.parametrize("name", SCORES)
def test_a_score_function(device, name):
    """On a GPU, PyTorch divides by multiplying, which would move what is rounded here."""
    qkv = inputs("cpu", 70, 150)
    result = attn.flex_attention(*[x.to(device) for x in qkv], SCORES[name], return_lse=True)
    check([x.cpu() for x in result], *qkv, SCORES[name])


def test_captured_tensors_learn(device):
    def make_score(table, slopes, gain, matrix):
        # A negative index counts from the end.
        return lambda s, b, h, i, j: s * gain + table[i - j] + slopes[h] * (j % 3) + matrix[b][i, j]

    def mask(b, h, i, j):
        return j <= i + 3

    def formula(q, k, v, table, slopes, gain, matrix):
        j = torch.arange(150, device=q.device)
        bias = table[j[:, None] - j] + slopes[:, None, None] * (j % 3) + matrix[:, None]
        return dense(q, k, v, j <= j[:, None] + 3, edit=lambda s: (s * gain + bias).to(s.dtype))[0]

    shapes = [(150,), (H,), (), (B, 150, 150)]
    learned = [normal(*shape, dtype=torch.float, device=device) for shape in shapes]
    assert_gradients(
        lambda q, k, v, *x: attn.flex_attention(q, k, v, make_score(*x), mask_mod=mask),
        formula,
        *inputs(device, 150, 150),
        *learned,
    )


def test_new_values_and_sizes_do_not_recompile(device):
    kernels = set()
    for n in (300, 411):
        ids, qkv = torch.randint(4, (n,), device=device).sort()[0] << 40, inputs(device, n, n)

        def same(b, h, i, j, ids=ids):
            return ids[i] == ids[j]

        check(attn.flex_attention(*qkv, mask_mod=same, return_lse=True), *qkv, None, same)
        kernels.add(kernel := attn.flex_kernel(mask_mod=same)[0])
    stages = [stage for stage, *_ in kernel._program.binaries]
    assert len(kernels) == 1 and len(stages) == len(set(stages))


@pytest.mark.parametrize("size", [128, (256, 32)])
def test_lists_of_blocks_made_by_hand_count(device, size):
    height, width = size if isinstance(size, tuple) else (size, size)
    m, n = 500, 700
    order = torch.rand(1, H, -(-m // height), -(-n // width)).argsort(-1).int().to(device)
    counts = torch.randint(1, order.shape[3], order.shape[:3]).int().to(device)
    listed = order.argsort(-1) < counts[..., None]

    def odd(b, h, i, j):
        return (i + j) % 3 != 0

    block_mask = flex.BlockMask.from_kv_blocks(
        counts, order, BLOCK_SIZE=size, mask_mod=odd, seq_lengths=(m, n)
    )
    qkv = inputs(device, m, n)
    result = attn.flex_attention(*qkv, block_mask=block_mask, return_lse=True)
    check(
        result,
        *qkv,
        None,
        lambda b, h, i, j: odd(b, h, i, j) & listed[0, h, i // height, j // width],
    )


def test_a_function_is_traced_again_only_if_what_it_reads_has_changed():
    qkv, numbers, weight = inputs("cpu", 20, 20), [1.0], torch.ones(())
    holder = types.SimpleNamespace(gain=1.0)
    functions = [
        lambda s, b, h, i, j: s * numbers[0],
        lambda s, b, h, i, j: s * weight,
        lambda s, b, h, i, j: s * weight.item(),
        lambda s, b, h, i, j: s * (weight + 0),
        lambda s, b, h, i, j: s * holder.gain,
    ]
    for gain in (1.0, 0.5, 2.0):
        numbers[0], weight, holder.gain = gain, torch.tensor(gain), gain
        for function in functions:
            check(attn.flex_attention(*qkv, function, return_lse=True), *qkv, functions[0])
    with mock.patch("attn._integrations.flex_source._trace", side_effect=AssertionError):
        for function in functions[:2]:
            attn.flex_attention(*qkv, function)


def test_an_attribute_of_a_function_or_an_import_within_it_may_change(monkeypatch):
    qkv = inputs("cpu", 20, 20)
    monkeypatch.setitem(sys.modules, "knobs", knobs := types.ModuleType("knobs"))

    def by_attribute(s, b, h, i, j):
        return s * by_attribute.gain

    def by_import(s, b, h, i, j):
        from knobs import gain

        return s * gain

    for gain in (1.0, 0.5):
        by_attribute.gain = knobs.gain = gain
        for function in (by_attribute, by_import):
            check(attn.flex_attention(*qkv, function, return_lse=True), *qkv, function)


def test_it_agrees_with_pytorchs():
    q, k, v = torch.randn(2, 4, 90, 16), torch.randn(1, 2, 130, 16), torch.randn(1, 2, 130, 32)
    block_mask = flex.create_block_mask(lambda b, h, i, j: j < i, 2, None, 90, 130, "cpu")
    arguments = q, k, v, lambda s, b, h, i, j: s * (h + 1), block_mask, 0.1, True, True
    torch.testing.assert_close(attn.flex_attention(*arguments), flex.flex_attention(*arguments))


def test_the_kernel_can_be_edited():
    qkv, slopes = inputs("cpu"), torch.rand(H)

    def alibi(s, b, h, i, j):
        return s + slopes[h] * (j - i)

    kernel, captured = attn.flex_kernel(alibi)
    edited = attn.compile(
        kernel.source.replace("softmax.normalize(acc)", "-softmax.normalize(acc)")
    )
    assert torch.equal(edited(*qkv, **captured)[0], -attn.flex_attention(*qkv, alibi))


def test_compiled(place):
    qkv, slopes = inputs(place), torch.rand(H, device=place, requires_grad=True)
    block_mask = flex.create_block_mask(lambda b, h, i, j: j <= i, None, None, N, N, place)

    def run(q, k, v):
        o = attn.flex_attention(q, k, v, lambda s, b, h, i, j: s * slopes[h], block_mask)
        return attn.flex_attention(o, k, v, lambda s, b, h, i, j: torch.tanh(s))

    torch._dynamo.reset()
    results = [f(*qkv) for f in (run, torch.compile(run, fullgraph=True, backend="aot_eager"))]
    torch.testing.assert_close(*results)
    gradients = [torch.autograd.grad(o.float().square().sum(), slopes) for o in results]
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (lambda s, b, h, i, j: torch.lgamma(s), "cannot translate 'lgamma'"),
        (lambda s, b, h, i, j: s + torch.atan2(s, s), "cannot translate 'atan2'"),
        (lambda s, b, h, i, j: s + torch.rand(()), "cannot translate 'rand'"),
        (lambda s, b, h, i, j: s + torch.rand_like(s), "cannot translate 'rand_like'"),
        (lambda s, b, h, i, j: s + s.view(torch.int32), "cannot translate 'view'"),
        (lambda s, b, h, i, j: torch.add(s, 1, out=s), "with an output"),
        (lambda s, b, h, i, j: torch.vmap(torch.sin)(s[None])[0], "inside vmap"),
        (lambda s, b, h, i, j: torch.Tensor([s])[0], "cannot make a Python number"),
        (lambda s, b, h, i, j: s + F.one_hot(h)[0], "cannot translate 'one_hot'"),
        (lambda s, b, h, i, j: s + i.tolist(), "cannot translate 'tolist'"),
        (lambda s, b, h, i, j: s + torch.tensor([i, j]).sum(), "use torch.stack"),
        (lambda s, b, h, i, j: s + torch.ones(9)[:i].sum(), "Python number"),
        (lambda s, b, h, i, j: s + ((i > j) - (j > 3)), "nor could PyTorch: Subtraction"),
        (lambda s, b, h, i, j: i.add_(s), "nor could PyTorch: result type"),
        (lambda s, b, h, i, j: torch.ones(1).add_(s), "cannot write to a captured"),
        (lambda s, b, h, i, j: torch.ones(3, 3)[b][0].add_(s), "cannot write to a captured"),
        (lambda s, b, h, i, j: s + torch.ones(3, 3)[b, 3], "index 3 is out of bounds"),
        (lambda s, b, h, i, j: s + torch.ones(3)[i.byte()], "whole numbers only"),
        (lambda s, b, h, i, j: s + (SECONDS[i] - SECONDS[j]), "float64 in 'sub'"),
        (lambda s, b, h, i, j: s * (SECONDS[i] > SECONDS[j]), "float64 in 'gt'"),
        (lambda s, b, h, i, j: s + SECONDS[i].long() % 2, "float64 in 'to'"),
        (lambda s, b, h, i, j: s + SECONDS[i].sin(), "float64 in 'sin'"),
        (lambda s, b, h, i, j: s + (i + 2**40).double() % 2, "float64 in 'remainder'"),
        (lambda s, b, h, i, j: s if i > j else -s, "cannot branch"),
        (lambda s, b, h, i, j: math.exp(s), "cannot make a Python number"),
        (lambda s, b, h, i, j: s + torch.ones(3)[s], "whole numbers only"),
        (lambda s, b, h, i, j: s + torch.ones(3)[i, j], "2 indices for a tensor of 1"),
    ],
)
def test_an_error_shows_the_users_line(score_mod, message):
    with pytest.raises(attn.Error, match=rf"test_flex.py:\d+: .*({message}).*\n.*lambda s"):
        attn.flex_attention(*inputs("cpu"), score_mod)


def test_a_block_mask_of_another_size():
    block_mask = flex.create_block_mask(lambda b, h, i, j: j <= i, None, None, 128, 128, "cpu")
    with pytest.raises(attn.Error, match="'block_mask' was made for"):
        attn.flex_attention(*inputs("cpu"), block_mask=block_mask)
