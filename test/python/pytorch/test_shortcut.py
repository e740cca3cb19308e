"""A repeated call skips its Python, and still gives what a first call would."""

from unittest import mock

import attn
import pytest
import torch
from attn._functions import shipped
from attn._integrations import torch_shortcut
from support import normal
from torch.fx.experimental.proxy_tensor import make_fx


def afresh(function, *inputs, **named):
    with mock.patch.object(torch_shortcut, "forms", {}):
        return function(*inputs, **named)


@pytest.mark.parametrize("function", [attn.attention, attn.decode])
def test_a_growing_cache_takes_the_shortcut(place, function):
    for n in range(60, 66):
        q, (k, v) = normal(2, 4, 1, 64, device=place), normal(2, 2, 2, n, 64, device=place)
        options = {"mask": torch.rand(2, 1, 1, n, device=place) < 0.8, "return_lse": True}
        expected = afresh(function, q, k, v, **options)
        with mock.patch.object(shipped, "run", wraps=shipped.run) as slow:
            results = [function(q, k, v, **options) for _ in range(2)]
        assert slow.call_count <= (n == 60)
        for result in results:
            torch.testing.assert_close(result, expected, atol=0, rtol=0, check_stride=True)


def test_whatever_changes_is_noticed(place):
    q, (k, v) = normal(2, 2, 3, 64, device=place), normal(2, 2, 2, 70, 64, device=place)
    odd = normal(k.numel() + 1, device=place)[1:].view(k.shape)
    for function in (attn.attention, attn.decode, attn.scaled_dot_product_attention):
        for _ in range(2):
            for inputs, options in [
                ((q, k, k), {}),
                ((q, k, k[..., :32]), {}),
                ((q, k, v), {}),
                ((q, k, v), {"scale": 0.3}),
                ((q, k, v), {"scale": 0.4}),
                ((q, odd, v), {}),
                ((q, k.mT.contiguous().mT, v), {}),
                ((q, k[:, :, ::2], v[:, :, ::2]), {}),
                ((q, k[:, :, :0], v[:, :, :0]), {}),
                ((q, torch._neg_view(k), v), {}),
                ((k[:, :, :3], k, v), {}),
            ]:
                assert torch.equal(
                    function(*inputs, **options), afresh(function, *inputs, **options)
                )
        with pytest.raises(attn.Error):
            function(q, k, v[:, :, 1:])
        assert function(q.detach().requires_grad_(), k, v).requires_grad
        with torch.autocast(place, torch.bfloat16):
            assert function(q, k, v).dtype == torch.bfloat16


def test_an_output_that_comes_to_overlap_is_refused(place):
    memory, k = normal(2, 1, 1, 8, 64, device=place), normal(1, 1, 8, 64, device=place)
    for _ in range(2):
        attn.attention(memory[0], k, k, out=memory[1])
    with pytest.raises(attn.Error, match="overlaps"):
        attn.attention(memory[0], k, k, out=memory.view(-1)[64:576].view(k.shape))


def test_whatever_watches_sees_a_repeated_call(place):
    q, k, v = normal(3, 1, 1, 8, 64, device=place)
    expected = [attn.attention(q, k, v) for _ in range(2)][1]

    def call(q, k, v):
        return attn.attention(q, k, v)

    assert "attn.launch" in make_fx(call)(q, k, v).code
    assert torch.equal(torch.vmap(call)(q[None], k[None], v[None])[0], expected)
    if hasattr(torch.jit, "trace"):
        assert torch.equal(torch.jit.trace(call, (q, k, v))(q, k, -v), -expected)
    learned = torch.nn.Parameter(q.clone())
    with torch.no_grad():
        assert not any(call(learned, k, v).requires_grad for _ in range(2))
    assert call(learned, k, v).requires_grad


def learn(inputs, d_o, **options):
    inputs = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
    o = attn.attention(*inputs, **options)
    return o, *torch.autograd.grad(o, [x for x in inputs if x.requires_grad], d_o)


def test_a_training_step_takes_the_shortcut(place):
    for step in range(4):
        *inputs, d_o = normal(4, 1, 2, 50, 64, device=place).unbind()
        inputs = [x.clone().requires_grad_() for x in inputs]
        expected = afresh(learn, inputs, d_o, causal=True)
        with mock.patch.object(shipped, "run", wraps=shipped.run) as slow:
            torch.testing.assert_close(learn(inputs, d_o, causal=True), expected, atol=0, rtol=0)
        assert slow.call_count <= (step == 0)


def test_whatever_changes_in_training_is_noticed(place):
    q, k, v, d_o = (normal(1, 2, 50, 64, device=place) for _ in range(4))
    learned = [x.clone().requires_grad_() for x in (q, k, v)]
    for _ in range(3):
        for inputs, given in [
            (learned, d_o),
            (learned, d_o.mT.contiguous().mT),
            (learned, d_o[:1, :1, :1, :1].expand_as(d_o)),
            (learned, torch._neg_view(d_o)),
            ((learned[0], k, v), d_o),
            ((q, k, learned[2]), d_o),
        ]:
            torch.testing.assert_close(
                learn(inputs, given), afresh(learn, inputs, given), atol=0, rtol=0
            )


def test_a_repeated_step_keeps_the_rules_of_autograd(place):
    x = normal(1, 2, 50, 64, device=place).requires_grad_()
    expected = afresh(lambda: torch.autograd.grad(attn.attention(x, x, x).sum(), x))
    for _ in range(3):
        loss = attn.attention(x, x, x).sum()
        for _ in range(2):
            torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=True), expected)
    for _ in range(3):
        q, k, v = (x * 1 for _ in range(3))
        o = attn.attention(q, k, v)
    k.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        o.sum().backward()
