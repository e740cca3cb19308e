"""The gradients of the attention functions: their values, and PyTorch's ways to ask for them."""

import concurrent.futures
import functools
import math
import subprocess
import sys

import attn
import pytest
import torch
from harness import runs_hopper
from support import ATTENTION, assert_gradients, dense, differentiate, distances, normal
from torch.utils.checkpoint import checkpoint

causal_attention = functools.partial(attn.attention, causal=True)


def causal_formula(q, k, v):
    return dense(q, k, v, distances(q, k) >= 0)[0]


def leaves(device, m=70, n=90, heads=2, groups=1, d=16, dtype=torch.half):
    shapes = [(1, heads, m, d), (1, groups, n, d), (1, groups, n, d)]
    return [normal(*shape, device=device, dtype=dtype).requires_grad_() for shape in shapes]


def column(values, device, heads=1):
    """One head, with these numbers in its first column."""
    x = torch.zeros(1, heads, len(values), 16, dtype=torch.half, device=device)
    x[..., 0] = torch.tensor(values)
    return x.requires_grad_()


def assert_columns(tensors, *expected):
    for x, values in zip(tensors, expected, strict=True):
        actual = (x.grad[..., 0] if x.ndim > 1 else x.grad).flatten().float().cpu()
        torch.testing.assert_close(actual, torch.tensor(values).float(), atol=1e-3, rtol=1e-3)


def test_known_values(device):
    def make(q=(0,), k=(1, 3), v=(0, 2), heads=1):
        return column(q, device, heads), column(k, device), column(v, device)

    attn.attention(*(qkv := make()), scale=1).sum().backward()
    assert_columns(qkv, [1], [0, 0], [0.5, 0.5])
    attn.attention(*(qkv := make()), scale=1, return_lse=True)[1].sum().backward()
    assert_columns(qkv, [2], [0, 0], [0, 0])
    sinks = torch.zeros(1, device=device, requires_grad=True)
    attn.attention(*(qkv := make(k=[1], v=[2])), scale=1, sinks=sinks).sum().backward()
    assert_columns([*qkv, sinks], [0.5], [0], [0.5], [-0.5])
    o = attn.attention(*(qkv := make(heads=3)), scale=1)
    o.backward(torch.arange(1, 4, device=device)[:, None, None].expand_as(o).half())
    assert_columns(qkv[2:], [3, 3])
    attn.attention(*(qkv := make(q=[1], k=[0, 1])), scale=1, softcap=1).sum().backward()
    assert_columns(qkv[:2], [0.18226], [-0.43397, 0.18226])
    causal_attention(*(qkv := make(q=[1, 1], k=[1], v=[2]))).sum().backward()
    assert_columns(qkv, [0, 0], [0], [1])


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float])
@pytest.mark.parametrize("d", [8, 64, 96, 256])
def test_types_and_widths(device, dtype, d):
    if dtype == torch.float and d == 256:
        d = 128
    assert_gradients(causal_attention, causal_formula, *leaves(device, 150, 200, d=d, dtype=dtype))


def test_every_option_at_once(device):
    q, k, v = leaves(device, 200, 260, heads=4, groups=2)
    slopes, sinks = torch.rand(2, 4, device=device) / 8
    far = distances(q, k)

    def ours(q, k, v, slopes, sinks):
        options = {"window": (150, 20), "softcap": 3.0, "alibi": slopes, "sinks": sinks}
        return attn.attention(q, k, v, return_lse=True, **options)

    def formula(q, k, v, slopes, sinks):
        def edit(scores):
            return (scores / 3).tanh() * 3 - (slopes[:, None, None] * far.abs()).to(q.dtype)

        o, lse = dense(q, k, v, (far <= 150) & (far >= -20), edit=edit)
        total = torch.logaddexp(lse, sinks[:, None])
        return (o * (lse - total).exp()[..., None]).to(q.dtype), total

    assert_gradients(ours, formula, q, k, v, slopes, sinks)


def test_positions_beyond_a_range_add_nothing(device):
    q, k, v = leaves(device, 64, 64, d=64)
    assert_gradients(attn.attention, lambda *qkv: dense(*qkv)[0], q / 8 + 4, k / 8 - 4, v)
    q, k, v = leaves(device, 1025, 1025, heads=1)
    slopes, far = torch.tensor([-1.0], device=device), distances(q, k)
    assert_gradients(
        functools.partial(causal_attention, alibi=slopes),
        lambda *qkv: dense(*qkv, far >= 0, edit=lambda scores: scores + far)[0],
        *(q, k, v),
    )


@pytest.mark.parametrize("scale", [0.0, -0.3, 1e3, 1e30])
def test_weights_sum_to_one_at_any_scale(device, scale):
    q, k, v = leaves(device, 150, 200, heads=1)
    o = attn.attention(q, k, v, scale=scale)
    (d_v,) = torch.autograd.grad(o.sum(), v)
    exact = dense(q.double(), k.double(), v.double(), scale=scale)[0]
    torch.testing.assert_close(d_v, torch.autograd.grad(exact.sum(), v)[0], atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize("shape", [(2, 2, 70, 90), (70, 90), (2, 1, 1, 90), (2, 70, 1)])
def test_a_mask_sums_over_its_broadcast_axes(place, shape):
    q, k, v = (normal(2, 2, n, 16, device=place) for n in (70, 90, 90))
    bias = normal(*shape, device=place)
    bias[..., 3:4] = torch.finfo(bias.dtype).min

    def formula(q, k, v, bias):
        return dense(q, k, v, edit=lambda scores: scores + bias)[0]

    assert_gradients(attn.scaled_dot_product_attention, formula, q, k, v, bias)


def test_dropout_uses_its_mask_again(device):
    q, k, _ = leaves(device, 65, 65, heads=1, d=72)
    v = torch.eye(65, 72, dtype=torch.half, device=device)[None, None].requires_grad_()
    o = attn.scaled_dot_product_attention(q, k, v, dropout_p=0.5, is_causal=True)
    kept = o.detach()[..., :65] != 0
    assert 0.2 < kept.float().mean() < 0.3
    d_o = normal(*o.shape, device=device)
    weights = dense(q.double(), k.double(), v.detach().double(), distances(q, k) >= 0)[0][..., :65]
    exact = (weights * kept * 2) @ v.double()
    for ours, truth in zip(
        *[torch.autograd.grad(y, (q, k, v), d_o) for y in (o, exact.half())], strict=True
    ):
        torch.testing.assert_close(ours, truth, atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("starts_q", "starts_k"),
    [([0, 0, 1, 1], [0, 3, 5, 9]), ([0, 5], [0, 5]), ([0, 130, 131, 300], [0, 200, 200, 390])],
)
def test_packed_batches(device, starts_q, starts_k, deterministic):
    """Each tensor ends in three rows of NaN, which belong to no sequence."""
    q = normal(starts_q[-1] + 3, 4, 16, device=device)
    k, v = normal(2, starts_k[-1] + 3, 2, 16, device=device)
    offsets = [torch.tensor(x, dtype=torch.int32, device=device) for x in (starts_q, starts_k)]
    for x in (q, k, v):
        x[-3:] = math.nan

    def ours(q, k, v):
        return attn.attention_varlen(q, k, v, *offsets, causal=True, deterministic=deterministic)[
            :-3
        ]

    def formula(q, k, v):
        parts = [
            x.transpose(0, 1).tensor_split(starts[1:], 1)[:-1]
            for x, starts in ((q, starts_q), (k, starts_k), (v, starts_k))
        ]
        return torch.cat([causal_formula(*each) for each in zip(*parts, strict=True)], 1).transpose(
            0, 1
        )

    assert_gradients(ours, formula, q, k, v)


def test_decode_and_its_pages(device):
    q, k, v = leaves(device, 2, 160, heads=4, groups=2)
    assert_gradients(attn.decode, causal_formula, q, k, v)
    table = torch.tensor([[7, 2, 2, 9, 0]], dtype=torch.int32, device=device)
    lengths = torch.tensor([70], dtype=torch.int32, device=device)

    def formula(q, *pages):
        return causal_formula(
            q, *[x[table].transpose(1, 2).flatten(2, 3)[:, :, :70] for x in pages]
        )

    pages = normal(2, 10, 2, 16, 16, device=device)
    assert_gradients(
        functools.partial(attn.decode, page_table=table, lengths=lengths), formula, q, *pages
    )


def test_merge(device):
    def ours(q, k, v):
        parts = [attn.attention(q, k[:, :, keys], v[:, :, keys], return_lse=True) for keys in cuts]
        return attn.merge(*zip(*parts, strict=True))

    cuts = slice(0, 30), slice(30, 30), slice(30, 90)
    assert_gradients(ours, dense, *leaves(device))


@pytest.mark.parametrize("shape", [(1, 5, 0), (1, 0, 5), (0, 5, 5)])
def test_empty_tensors_give_zeros(device, shape):
    batch, m, n = shape
    qkv = [normal(batch, 2, length, 16, device=device).requires_grad_() for length in (m, n, n)]
    causal_attention(*qkv).sum().backward()
    assert all(x.grad.shape == x.shape and not x.grad.any() for x in qkv)


def test_any_layout_of_the_incoming_gradient(place):
    qkv = leaves(place)
    o = causal_attention(*qkv, deterministic=True)
    for d_o in (
        torch.ones(1, device=place).half().expand_as(o),
        normal(16, 70, 2, 1, device=place).permute(3, 2, 1, 0),
    ):
        results = [
            torch.autograd.grad(o, qkv, x, retain_graph=True) for x in (d_o, d_o.contiguous())
        ]
        assert all(map(torch.equal, *results))


def test_only_what_is_asked_for_is_saved_and_computed(place):
    q, k, v = (x.detach() for x in leaves(place, 300, 300))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        assert causal_attention(q, k, v).grad_fn is None and not saved
        o = causal_attention(q, k, v.requires_grad_())
    # Beside the inputs, two numbers for each query.
    assert sum(x.numel() for x in saved) == sum(x.numel() for x in (q, k, v)) + 2 * 2 * 300
    assert torch.equal(o, causal_attention(q, k, v.detach()))
    assert_gradients(
        lambda v: causal_attention(q, k, v),
        lambda v: causal_formula(q.to(v.dtype), k.to(v.dtype), v),
        v,
    )


def compiled(function):
    torch._dynamo.reset()
    backend = "inductor" if torch.cuda.is_available() else "aot_eager"
    return torch.compile(function, fullgraph=True, backend=backend)


def exported(function):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return function(q, k, v)

    return lambda *qkv: torch.export.export(Model(), qkv).module()(*qkv)


@pytest.mark.parametrize(
    "wrap",
    [
        compiled,
        exported,
        lambda f: functools.partial(checkpoint, f, use_reentrant=False),
        lambda f: compiled(lambda *qkv: checkpoint(f, *qkv, use_reentrant=False)),
        lambda f: lambda *qkv: torch.vmap(f)(*[x[None] for x in qkv])[0],
    ],
    ids=["compile", "export", "checkpoint", "compiled checkpoint", "vmap"],
)
def test_under_a_wrapper(place, wrap):
    kernel = attn.load(ATTENTION)

    def model(q, k, v):
        return causal_attention(q, k, v) + kernel(q, k, v)[0]

    assert_gradients(wrap(model), lambda *qkv: 2 * causal_formula(*qkv), *leaves(place))


def test_other_ways_to_ask(place):
    qkv = leaves(place)

    def loss(*qkv):
        return causal_attention(*qkv, deterministic=True).square().sum()

    expected = torch.autograd.grad(loss(*qkv), qkv)
    assert all(map(torch.equal, torch.func.grad(loss, (0, 1, 2))(*qkv), expected))
    stacked = [torch.stack([x, x]) for x in qkv]
    assert torch.equal(torch.vmap(torch.func.grad(loss, (0, 1, 2)))(*stacked)[0][1], expected[0])
    checkpoint(loss, *qkv, use_reentrant=True).backward()
    assert all(torch.equal(x.grad, y) for x, y in zip(qkv, expected, strict=True))


def test_autocast(place):
    qkv = leaves(place, dtype=torch.float)
    with torch.autocast(place, torch.bfloat16):
        actual = differentiate(causal_attention, qkv, weights := [])
    expected = differentiate(causal_attention, [x.bfloat16() for x in qkv], weights)
    for ours, truth in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, truth.float(), atol=1e-2, rtol=1e-2)


def test_a_second_derivative_is_refused(place):
    q, k, v = leaves(place)
    (d_q,) = torch.autograd.grad(causal_attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(attn.Error, match="no second derivatives"):
        d_q.sum().backward()


def test_changing_a_saved_tensor_is_noticed(place):
    o = causal_attention(*leaves(place))
    with pytest.raises(RuntimeError, match="inplace"):
        o.mul_(2).sum().backward()


def test_data_parallel(tmp_path, monkeypatch):
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return causal_attention(*super().forward(x).chunk(3, -1))

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    layer, x = Layer(16, 48), torch.randn(1, 2, 50, 16)
    expected = torch.autograd.grad(layer(x).sum(), layer.weight)[0]
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(layer)
        model(x).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(layer.weight.grad, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("d", [64, 128, 256])
def test_bits_repeat(d):
    qkv = leaves("cuda", 2000, 2100, heads=8, groups=2, d=d)
    slopes, d_o = torch.rand(8, device="cuda") / 64, [normal(1, 8, 2000, d, device="cuda")]

    def run(**options):
        def function(q, k, v, slopes):
            return causal_attention(q, k, v, alibi=slopes, **options)

        return differentiate(function, [*qkv, slopes], d_o)

    first = run(deterministic=True)
    torch.use_deterministic_algorithms(True)
    try:
        assert all(all(map(torch.equal, run(), first)) for _ in range(30))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.gpu
def test_in_a_cuda_graph_and_on_other_threads():
    qkv, d_o = leaves("cuda", 500, 600, d=128), [normal(1, 2, 500, 128, device="cuda")]

    def run():
        return differentiate(causal_attention, qkv, d_o)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(run).result()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run()
    for _ in range(2):
        qkv[0].data.normal_()
        graph.replay()
        torch.testing.assert_close(captured, run(), atol=1e-3, rtol=1e-3)


@pytest.mark.gpu
def test_the_first_call_of_the_backward_thread(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    script = """
import attn, torch
q = torch.ones(1, 1, 9, 64, dtype=torch.half, device="cuda", requires_grad=True)
o = attn.attention(q.detach(), q.detach(), q)
print(torch.autograd.grad(o, q, torch.ones_like(o))[0].mean().item())
"""
    assert float(subprocess.check_output([sys.executable, "-c", script])) == pytest.approx(1, 2e-3)


@pytest.mark.gpu
def test_memory_is_linear_in_the_length():
    for n in (8000, 80000):
        qkv = leaves("cuda", n, n, groups=2, d=128)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.autograd.grad(causal_attention(*qkv), qkv, qkv[0])
        kept = 0 if runs_hopper(on_gpu=True) else 512 << 20
        assert torch.cuda.max_memory_allocated() - before < 7 * qkv[0].nbytes + kept
