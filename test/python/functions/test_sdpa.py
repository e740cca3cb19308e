"""attn.scaled_dot_product_attention against PyTorch's function."""

import random

import attn
import pytest
import torch
from support import normal
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as theirs

ours = attn.scaled_dot_product_attention


def widen(value):
    is_float = torch.is_tensor(value) and value.is_floating_point()
    return value.double() if is_float else value


def assert_same(arguments, options):
    with sdpa_kernel(SDPBackend.MATH):
        expected = theirs(*map(widen, arguments), **{name: widen(x) for name, x in options.items()})
    o = ours(*arguments, **options)
    assert o.dtype == arguments[0].dtype
    step = 0 if o.itemsize > 2 else torch.finfo(o.dtype).eps
    allowed = 1e-3 + step * max(arguments[2].abs().flatten().tolist(), default=0)
    torch.testing.assert_close(
        o.double(), expected, atol=allowed, rtol=0, msg=lambda m: f"{m}{options}"
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_pytorchs_own_samples(device, dtype):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = [op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention"]
    samples = list(info.sample_inputs(device, dtype))
    assert len(samples) > 20
    for sample in samples:
        arguments = (sample.input, *sample.args)
        assert ours(*arguments, **sample.kwargs).shape == theirs(*arguments, **sample.kwargs).shape
        assert_same(arguments, {**sample.kwargs, "dropout_p": 0.0})


def draw_call(draw):
    """Mostly what PyTorch accepts, and the near misses."""

    def vary(shape):
        shape = [draw.choice([size] * 14 + [1, 1, 1, size + 1]) for size in shape]
        return shape[draw.choice([0] * 8 + [1]) :]

    outer = [draw.choice([2, 3, 6]) for _ in range(draw.choice([0, 1, 2, 2, 2, 3]))]
    (m, n), (d, e) = draw.choices([1, 5, 9], k=2), draw.choices([3, 8], k=2)
    options = {"is_causal": draw.random() < 0.3, "enable_gqa": draw.random() < 0.3}
    grouped = [*outer[:-1], draw.choice([1, 2, 3])] if options["enable_gqa"] and outer else outer
    shapes = [*vary(outer), m, d], [*vary(grouped), n, *vary([d])], [*vary(grouped), n, e]
    dtype = draw.choice([torch.float32, torch.half])
    arguments = [normal(*s, dtype=draw.choice([dtype] * 30 + [torch.bfloat16])) for s in shapes]
    if draw.random() < 0.5:
        kind = draw.choice([torch.bool, torch.bool, dtype, torch.float32, torch.int32, torch.half])
        shape = vary([*outer, m, n])
        options["attn_mask"] = (torch.rand([1] * (2 - len(shape)) + shape) > 0.3).to(kind)
    if draw.random() < 0.3:
        options["scale"] = draw.choice([0, 0.3, -1, torch.tensor(0.5)])
    return arguments, options


def test_it_accepts_and_refuses_what_pytorch_does():
    draw, accepted = random.Random(0), 0
    for _ in range(600):
        arguments, options = draw_call(draw)
        try:
            with sdpa_kernel(SDPBackend.MATH):
                theirs(*arguments, **options)
        except (RuntimeError, IndexError):
            with pytest.raises(attn.Error):
                ours(*arguments, **options)
            continue
        assert_same(arguments, options)
        accepted += 1
    assert 150 < accepted < 450


def test_a_causal_bias_is_no_tensor_of_numbers(device):
    q = torch.zeros(1, 2, 2, 1, dtype=torch.half, device=device)
    v = torch.tensor([[0], [2]], dtype=torch.half, device=device).expand_as(q)
    assert ours(q, q, v, causal_lower_right(2, 2)).flatten().tolist() == [0, 1, 0, 1]
    q, k, v = (normal(1, 2, n, 16, device=device) for n in (40, 150, 150))
    ones = torch.ones(40, 150, dtype=torch.bool, device=device)
    for bias, diagonal in [(causal_lower_right, 110), (causal_upper_left, 0)]:
        expected = theirs(q.float(), k.float(), v.float(), ones.tril(diagonal))
        torch.testing.assert_close(
            ours(q, k, v, bias(40, 150)).float(), expected, atol=2e-3, rtol=0
        )


@pytest.mark.parametrize(
    ("query", "key", "value"),
    [
        ((2, 3, 0), (2, 4, 0), (2, 4, 8)),
        ((2, 3, 8), (2, 0, 8), (2, 0, 5)),
        ((2, 0, 8), (2, 4, 8), (2, 4, 8)),
        ((2, 3, 8), (2, 4, 8), (2, 4, 0)),
        ((0, 3, 8), (0, 4, 8), (0, 4, 8)),
        ((2, 70, 1), (2, 90, 1), (2, 90, 257)),
        ((2, 70, 1100), (2, 90, 1100), (2, 90, 1031)),
    ],
)
@pytest.mark.filterwarnings("ignore:heads of more")
def test_any_size(device, query, key, value):
    assert_same([normal(*shape, device=device) for shape in (query, key, value)], {})


@pytest.mark.parametrize("d", [5, 64])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (1, 0, 2, 3)])
def test_the_output_lies_as_the_query_does(device, order, d):
    q = torch.empty_permuted((2, 3, 20, d), order, dtype=torch.half, device=device).normal_()
    for mask in (None, q.new_zeros(20, 20)):
        assert ours(q, q, q, mask).stride() == q.stride()
        assert_same([q, q, q, mask], {})
    assert attn.attention(q, q, q).stride(0) > attn.attention(q, q, q).stride(2)


def test_float64_says_that_it_is_not(place):
    q = normal(2, 9, 8, dtype=torch.double, device=place)
    mask = q.new_full((9, 9), torch.finfo(torch.double).min).triu()
    with pytest.warns(UserWarning, match="float64 attention in float32"):
        assert_same([q, q, q, mask], {})


def test_autocast_takes_the_mask_too(place):
    q, mask = torch.randn(2, 9, 8, device=place), torch.randn(9, 9, device=place).half()
    with torch.autocast(place, torch.bfloat16):
        torch.testing.assert_close(ours(q, q, q, mask), theirs(q, q, q, mask), atol=0.03, rtol=0)


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_nested_tensors(place, layout):
    sequences = [normal(n, 2, 16, device=place) for n in (3, 20)]
    x = torch.nested.nested_tensor(sequences, layout=layout).transpose(1, 2)
    o = ours(x, x, x)
    for own, each in zip(o.unbind(), x.unbind(), strict=True):
        torch.testing.assert_close(own, theirs(each, each, each), atol=2e-3, rtol=1e-3)
    assert layout == torch.strided or o.shape == x.shape


def test_a_scale_in_a_tensor_is_read_on_each_call(place):
    q, k, v = torch.randn(3, 1, 2, 9, 16, device=place).half()
    for scale in (0.125, 0.5):
        o = attn.scaled_dot_product_attention(q, k, v, scale=torch.tensor(scale))
        assert torch.equal(o, attn.scaled_dot_product_attention(q, k, v, scale=scale))
