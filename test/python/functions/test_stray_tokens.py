"""Packed tokens that belong to no sequence read as rows that see no key."""

import contextlib
import itertools
import math
from unittest import mock

import attn
import pytest
import torch
from attn import flash
from attn._integrations import torch_shortcut
from harness import _forget_plans
from support import assert_attention, assert_gradients, dense, distances, normal, rotated
from test_decode import integers
from test_serving import make_angles

TOKENS = 150
OFFSETS = [[3, 4, 80], [0, 150], [0, 1], [1, 149], [7], [0, 5, 80, 0, 0], [90, 140, 0, 3], [9, 9]]


@pytest.fixture(autouse=True)
def dirty_memory():
    """New tensors start as NaN, so that one which is never written cannot pass by luck."""

    def dirty(allocate):
        def allocate_dirty(*inputs, **named):
            tensor = allocate(*inputs, **named)
            if tensor.is_floating_point() and type(tensor) is torch.Tensor:
                tensor.fill_(math.nan)
            return tensor

        return allocate_dirty

    with contextlib.ExitStack() as stack:
        for owner, name in ((torch, "empty_strided"), (torch.Tensor, "new_empty_strided")):
            stack.enter_context(mock.patch.object(owner, name, dirty(getattr(owner, name))))
        _forget_plans()
        yield
    _forget_plans()


def find_sequences(offsets):
    """Each sequence that has tokens, with its rows; and which tokens are in none."""
    pairs = enumerate(itertools.pairwise(offsets))
    sequences = [(b, slice(first, stop)) for b, (first, stop) in pairs if first < stop]
    is_stray = torch.ones(TOKENS, dtype=torch.bool)
    for _, rows in sequences:
        is_stray[rows] = False
    return sequences, is_stray


def check_packed(o, lse, q, find_keys, offsets):
    sequences, is_stray = find_sequences(offsets)
    assert (o.cpu()[is_stray] == 0).all() and (lse.cpu()[:, is_stray] == -math.inf).all()
    for b, rows in sequences:
        own = q[rows].transpose(0, 1), *find_keys(b, rows)
        visible = distances(*own[:2]) >= 0
        assert_attention((o[rows].transpose(0, 1), lse[:, rows]), *own, visible=visible)


@pytest.mark.parametrize("is_shared", [True, False])
def test_packed_keys(device, is_shared):
    for offsets in OFFSETS:
        q, k, v = qkv = normal(3, TOKENS, 2, 64, device=device)
        qkv[:, find_sequences(offsets)[1].to(device)] = math.nan
        given = integers(offsets, device)
        arguments = q, k, v, given, given if is_shared else given.clone()
        for _ in range(2):
            o, lse = attn.attention_varlen(*arguments, causal=True, return_lse=True)
            check_packed(o, lse, q, lambda _, rows, x=qkv: x[1:, rows].transpose(1, 2), offsets)
    assert any(form.shortcuts for form in torch_shortcut.forms.values())


def test_a_cache(device):
    for offsets in (each for each in OFFSETS if len(each) > 1):
        q, count = normal(TOKENS, 2, 64, device=device), len(offsets) - 1
        caches = normal(2, count, 2, 160, 64, device=device)
        o, lse = attn.attention_varlen(
            *(q, *caches, integers(offsets, device)),
            lengths=integers([160] * count, device),
            causal=True,
            return_lse=True,
        )
        check_packed(o, lse, q, lambda b, _, x=caches: x[:, b], offsets)


def test_a_given_output_keeps_its_own_and_a_sink_adds_nothing(device):
    q, offsets = normal(TOKENS, 2, 64, device=device), integers([3, 80], device)
    options = {"sinks": torch.ones(2, device=device), "return_lse": True}
    expected = attn.attention_varlen(q, q, q, offsets, offsets, **options)
    out = torch.full_like(q, 7)
    _, lse = attn.attention_varlen(q, q, q, offsets, offsets, out=out, **options)
    assert (out[:3] == 7).all() and (out[80:] == 7).all() and (lse[:, 80:] == -math.inf).all()
    assert torch.equal(out[3:80], expected[0][3:80]) and torch.equal(lse, expected[1])


def test_flash(place):
    q, offsets = normal(TOKENS, 2, 64, device=place), integers([0, 1, 20], place)
    pages, table = normal(4, 16, 2, 64, device=place), integers([[0, 1], [2, 3]], place)
    for keys, options in ((q, {}), (pages, {"block_table": table})):
        o, lse, _ = flash.flash_attn_varlen_func(
            q, keys, keys, offsets, offsets, 19, 19, return_attn_probs=True, **options
        )
        assert o[:20].isfinite().all() and (o[20:] == 0).all() and (lse[:, 20:] == math.inf).all()


class Packed(torch.nn.Module):
    def forward(self, q, k, v, offsets):
        return attn.attention_varlen(q, k, v, offsets, offsets)


@pytest.mark.parametrize("is_exported", [False, True])
def test_training(place, is_exported):
    """A graph that was exported for inference has the steps that clear, and learns all the same."""
    qkv, offsets = normal(3, 60, 2, 16, device=place).unbind(), integers([3, 50], place)
    model = Packed()
    if is_exported:
        model = torch.export.export(model, (*[x.clone() for x in qkv], offsets)).module()
    o = model(*[x.clone().requires_grad_() for x in qkv], offsets)
    assert (o[:3] == 0).all() and (o[50:] == 0).all() and torch.equal(o, model(*qkv, offsets))

    def formula(*qkv):
        inside = dense(*[x[3:50].transpose(0, 1) for x in qkv])[0].transpose(0, 1)
        return torch.nn.functional.pad(inside, (0, 0, 0, 0, 3, 10))

    assert_gradients(lambda *qkv: model(*qkv, offsets), formula, *qkv)


@pytest.mark.parametrize("learns", [False, True])
def test_rotate(device, learns):
    angles = make_angles(device, TOKENS, 8)
    for offsets in OFFSETS:
        x = normal(TOKENS, 2, 80, device=device)
        expected, given = torch.zeros_like(x), integers(offsets, device)
        for _, rows in find_sequences(offsets)[0]:
            own = [table[: rows.stop - rows.start] for table in angles]
            expected[rows] = rotated(x[rows].transpose(0, 1), *own, False).transpose(0, 1)
        o = attn.rotate(x.requires_grad_(learns), given.diff(), angles, cu_seqlens=given)
        torch.testing.assert_close(o, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("learns", [False, True])
def test_a_graph_replays_with_fewer_tokens(learns):
    qkv, offsets = normal(3, TOKENS, 2, 64, device="cuda"), integers([0, 70, 150], "cuda")
    q, k, v = [x.clone().requires_grad_(learns) for x in qkv]
    attn.attention_varlen(q, k, v, offsets, offsets, causal=True, return_lse=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        o, lse = attn.attention_varlen(q, k, v, offsets, offsets, causal=True, return_lse=True)
    graph.replay()
    offsets.copy_(integers([0, 5, 9], "cuda"))
    graph.replay()
    results = o.detach(), lse.detach()
    check_packed(*results, qkv[0], lambda _, rows: qkv[1:, rows].transpose(1, 2), [0, 5, 9])


def test_a_repeated_call_that_learns_clears_them_too(place):
    qkv, offsets = normal(3, TOKENS, 2, 64, device=place), integers([0, 5, 9], place)
    q, k, v = [x.clone().requires_grad_() for x in qkv]
    for _ in range(3):
        o, lse = attn.attention_varlen(q, k, v, offsets, offsets, causal=True, return_lse=True)
        results = o.detach(), lse.detach()
        check_packed(*results, qkv[0], lambda _, rows: qkv[1:, rows].transpose(1, 2), [0, 5, 9])
