"""attn.flex_attention takes PyTorch's arguments, works under its transforms, and keeps nothing stale."""

import functools
import math
import types
from unittest import mock

import attn
import pytest
import torch
from support import assert_attention, normal, scores_of
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

pytestmark = pytest.mark.filterwarnings("ignore")


def inputs(device, m=40, n=40):
    return [normal(2, 2, length, 64, device=device).requires_grad_() for length in (m, n, n)]


def assert_alike(results, learned):
    torch.testing.assert_close(*results, atol=2e-3, rtol=2e-3)
    gradients = [torch.autograd.grad(o.float().square().sum(), learned) for o in results]
    torch.testing.assert_close(*gradients, atol=2e-2, rtol=2e-2)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.gain = torch.nn.Parameter(torch.randn(2, 64)), 0.5

    def edit(self, s, b, h, i, j):
        return s * self.gain + self.table[h, i - j]

    def forward(self, q, k, v, block_mask=None):
        return attn.flex_attention(q, k, v, self.edit, block_mask)


def test_return_aux_and_kernel_options(device):
    q, k, v = normal(3, 1, 2, 200, 64, device=device)
    visible = torch.ones(200, 200, device=device).tril(-1) > 0
    mask = flex.create_block_mask(lambda b, h, i, j: j < i, None, None, 200, 200, device)
    options = {"BLOCK_M": 64, "fwd_num_stages": 2}
    arguments = q, k, v, lambda s, b, h, i, j: s * 2, mask, None, False, False, options
    o, aux = attn.flex_attention(*arguments, return_aux=flex.AuxRequest(lse=True, max_scores=True))
    assert_attention((o, aux.lse), q, k, v, visible=visible, scale=0.25)
    peak = scores_of(q.double(), k.double(), 0.25).masked_fill(~visible, -math.inf).amax(-1)
    torch.testing.assert_close(aux.max_scores.double(), peak, atol=1e-3, rtol=0)
    assert attn.flex_attention(*arguments, return_aux=flex.AuxRequest())[1] == (None, None)
    with pytest.raises(attn.Error, match="'return_lse' or 'return_aux'"):
        attn.flex_attention(q, k, v, return_lse=True, return_aux=flex.AuxRequest())


def test_the_largest_scores_leave_the_gradients_alone(place):
    qkv = inputs(place)
    o, aux = attn.flex_attention(*qkv, return_aux=flex.AuxRequest(max_scores=True))
    assert not aux.max_scores.requires_grad
    assert_alike([o, attn.flex_attention(*qkv)], qkv)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_selective_checkpointing(place, is_compiled):
    """Only the first pass traces, so that must be no work that a checkpoint counts."""
    qkv, layer = inputs(place), Layer().to(place)
    layer.gain = 0.375 + is_compiled
    mask = flex.create_block_mask(lambda b, h, i, j: j <= i, None, None, 40, 40, place)
    kept = [torch.ops.attn.launch.default, torch.ops.aten.mul.Tensor, torch.ops.aten.add.Tensor]
    contexts = functools.partial(create_selective_checkpoint_contexts, kept)

    def block(q, k, v):
        return (layer(q * 2, k, v, mask) * 0.5).sin()

    def run(q, k, v):
        return checkpoint(block, q, k, v, use_reentrant=False, context_fn=contexts)

    torch._dynamo.reset()
    run = torch.compile(run, fullgraph=True, backend="aot_eager") if is_compiled else run
    assert_alike([run(*qkv), block(*qkv)], [*qkv, layer.table])


def test_symbolic_sizes(place):
    def run(q, k, v):
        n, offset, first = k.shape[2], k.shape[2] - q.shape[2], k[0, 0, :, 0].float()

        def edit(s, b, h, i, j):
            return s * n**-0.25 + (i - j) / n + first[n - 1 - j] + j.clamp(max=n // 2) / len(first)

        return attn.flex_attention(q, k, v, edit, mask_mod=lambda b, h, i, j: j <= i + offset)

    def formula(q, k, v):
        (m, n), first = (q.shape[2], k.shape[2]), k[0, 0, :, 0].float()
        i, j = torch.arange(m, device=place)[:, None], torch.arange(n, device=place)
        s = q.float() @ k.float().mT / 8 * n**-0.25 + (i - j) / n + first.flip(0)
        s = s + j.clamp(max=n // 2) / n
        return (s.masked_fill(j > i + n - m, -math.inf).softmax(-1) @ v.float()).half()

    torch._dynamo.reset()
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    for i, (m, n) in enumerate([(20, 33), (31, 50), (9, 70)]):
        qkv = inputs(place, m, n)
        with torch._dynamo.config.patch(error_on_recompile=i > 0):
            assert_alike([compiled(*qkv), formula(*qkv)], qkv)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_views_of_one_tensor_under_compile(place, backend):
    def run(x, layer):
        return layer(*x.permute(2, 0, 3, 1, 4).unbind()).transpose(1, 2)

    x, layer = normal(2, 40, 3, 2, 64, device=place), Layer().to(place)
    torch._dynamo.reset()
    with torch.no_grad():
        result = torch.compile(run, fullgraph=True, backend=backend)(x, layer)
        assert torch.equal(result, run(x, layer))


def test_a_graph_break_in_a_function():
    qkv, weight = inputs("cpu"), torch.tensor(2.0)

    def run(q, k, v):
        return attn.flex_attention(q, k, v, lambda s, b, h, i, j: s * 2 if weight > 0 else s)

    torch._dynamo.reset()
    expected = attn.flex_attention(*qkv, scale=0.25)
    assert_alike([torch.compile(run, backend="aot_eager")(*qkv), expected], qkv)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    layer, qkv = Layer(), inputs("cpu")
    exported = torch.export.export(layer, tuple(qkv), strict=strict).module()
    assert_alike([exported(*qkv), layer(*qkv)], qkv)


def test_other_modes_do_not_reach_the_trace():
    (q, k, v), table = normal(3, 2, 2, 20, 16, dtype=torch.float), torch.randn(20, 4)

    def run(q, gain):
        return attn.flex_attention(q, k, v, lambda s, b, h, i, j: s * gain + table[i] @ table[j])

    def formula(q, gain):
        return (q @ k.mT / 4 * gain + table @ table.T).softmax(-1) @ v

    with torch.inference_mode():
        torch.testing.assert_close(run(q, 1.5), formula(q, 1.5))
    with torch.autocast("cpu"):
        o = run(q, 1.25)
    torch.testing.assert_close(o.float(), formula(q, 1.25), atol=0.05, rtol=0)
    gradients = [
        torch.func.grad(lambda *x, f=f: f(*x).square().sum(), (0, 1))(q, torch.tensor(0.75))
        for f in (run, formula)
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


class Settings:
    factor = 1.0

    @property
    def doubled(self):
        return 2 * self.factor

    def __call__(self):
        return self.factor


def test_whatever_a_function_reads_may_change(monkeypatch):
    q, k, v = normal(3, 1, 1, 8, 16, dtype=torch.float)
    settings, named, module = Settings(), {}, types.ModuleType("knobs")
    weight, zero, sized = torch.ones(()), [0.0], [None]

    @functools.wraps(torch.sin)
    def disguised():
        return named["gain"]

    functions = [
        lambda s, b, h, i, j: s * settings.factor,
        lambda s, b, h, i, j: s * settings.doubled / 2,
        lambda s, b, h, i, j: s * settings(),
        lambda s, b, h, i, j: s * named["gain"],
        lambda s, b, h, i, j: s * module.gain,
        lambda s, b, h, i, j: s * math.tau,
        lambda s, b, h, i, j: s * weight.gain,
        lambda s, b, h, i, j: s * disguised(),
        lambda s, b, h, i, j: s * globals()["GAIN"],
        lambda s, b, h, i, j: s * (1.5 - math.copysign(0.5, zero[0])),
        lambda s, b, h, i, j: s * len(sized[0]),
        lambda s, b, h, i, j: s * sized[0][:, h].sum(),
        lambda s, b, h, i, j: s * sized[0].T[h].sum(),
        lambda s, b, h, i, j: s * (2 - torch.is_anomaly_enabled()),
    ]
    for gain in (1, 2):
        monkeypatch.setattr(Settings, "factor", gain)
        monkeypatch.setattr(math, "tau", gain)
        monkeypatch.setitem(globals(), "GAIN", gain)
        named["gain"] = module.gain = weight.gain = gain
        zero[0], sized[0] = math.copysign(0, 1.5 - gain), torch.ones(gain, 1)
        with torch.autograd.set_detect_anomaly(gain == 1):
            for function in functions:
                o = attn.flex_attention(q, k, v, function)
                torch.testing.assert_close(o, (q @ k.mT / 4 * gain).softmax(-1) @ v)


def test_attributes_and_growing_tensors_need_no_new_trace():
    layer = Layer()
    layer(*inputs("cpu"))
    layer.table = torch.nn.Parameter(torch.randn(2, 99))
    (q, k, v), j = normal(3, 2, 2, 40, 64).requires_grad_(), torch.arange(40)
    with mock.patch("attn._integrations.flex_source._trace", side_effect=AssertionError):
        o = layer(q, k, v)
    bias = layer.table[:, j[:, None] - j]
    assert_attention(o, q, k, v, edit=lambda s: (s * 0.5 + bias).to(s.dtype))
