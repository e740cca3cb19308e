"""Inputs and an independent dense formula for each example."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from support import (
    assert_accurate,
    assert_gradients,
    dense,
    dense_fp8,
    distances,
    normal,
    scores_of,
    softmax,
    weigh,
)


@dataclass
class Case:
    arguments: dict
    # Takes all tensors of floats, in float64 or as they are.
    formula: Callable

    def get_floats(self):
        pairs = self.arguments.items()
        return {name: x for name, x in pairs if torch.is_tensor(x) and x.is_floating_point()}

    def check_gradients(self, kernel):
        floats = self.get_floats()

        def run(*tensors):
            return kernel(**self.arguments | dict(zip(floats, tensors, strict=True)))

        assert_gradients(run, self.formula, *floats.values())

    def check(self, result):
        tensors = self.get_floats().values()
        exact, baseline = self.formula(*[x.double() for x in tensors]), self.formula(*tensors)
        if isinstance(exact, tuple):
            torch.testing.assert_close(result[1].double(), exact[1], atol=1e-3, rtol=1e-5)
            result, exact, baseline = result[0], exact[0], baseline[0]
        assert_accurate(result, exact, baseline)


def mix(x):
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * factor & 0xFFFFFFFF
    return x ^ (x >> 16)


def survivors(seed, heads, i, j, p):
    stream = mix(
        mix(seed + mix(torch.arange(heads, device=i.device)) & 0xFFFFFFFF)[:, None, None] ^ i
    )
    x = stream + j * 0x9E3779B9 & 0xFFFFFFFF
    return ((x ^ (x >> 15)) * 0x85EBCA6B & 0xFFFFFFFF) >= p * 2**32


def make_cases(m, n, device, heads=2):
    """Only `attention` takes two lengths; the rest use the longer."""
    cross = {
        name: normal(1, heads, length, 128, device=device)
        for name, length in zip("qkv", (m, n, n), strict=True)
    }
    n = max(m, n)
    qkv = {name: normal(1, heads, n, 128, device=device) for name in "qkv"}
    narrow = {name: x[..., :64] for name, x in qkv.items()}
    i = torch.arange(n, device=device)[:, None]
    j = i.T
    causal = j <= i

    def integers(values):
        return torch.as_tensor(values, dtype=torch.int32, device=device)

    def masked(visible, edit=lambda scores: scores, base=qkv, **arguments):
        return Case(
            {**base, **arguments},
            lambda q, k, v, *rest: dense(q, k, v, visible, edit=lambda s: edit(s, *rest))[0],
        )

    document = integers(torch.randint(0, 4, (1, n)).sort().values * 7 % 5)
    mask = (torch.rand(1, 1, n, n) < 0.3).to(device).expand(1, heads, n, n)
    bias = normal(1, 1, n, n, device=device).expand(1, heads, n, n)
    per_head = torch.linspace(0.5, 0.01, heads, device=device)
    blocks = -(-n // 128)
    order = torch.rand(heads, blocks, blocks).argsort(-1)
    counts = torch.randint(0, blocks + 1, (heads, blocks))
    listed = (order.argsort(-1) < counts[..., None]).to(device)[:, i // 128, j // 128]
    angles = (i * 0.97 ** torch.arange(64, device=device)).double()
    cos, sin = angles.cos().half(), angles.sin().half()
    offsets = [0, n // 7, n // 7, n // 2, n]

    def with_sinks(q, k, v, sinks):
        scores = scores_of(q, k).masked_fill(~causal, -math.inf)
        extended = torch.cat([scores, sinks[:, None, None].expand(1, -1, n, 1).to(q.dtype)], -1)
        return weigh(extended.softmax(-1)[..., :-1], v)

    def rotary(q, k, v, cos, sin):
        x, y = q.chunk(2, -1)
        return dense(torch.cat([x * cos - y * sin, y * cos + x * sin], -1), k, v, causal)[0]

    def differential(q, k, v):
        first, second = (
            dense(x, y, v, causal)[0] for x, y in zip(q.chunk(2, -1), k.chunk(2, -1), strict=True)
        )
        return first - 0.3 * second

    def stick_breaking(q, k, v):
        scores = scores_of(q, k)
        log_kept = torch.nn.functional.logsigmoid(-scores) * (j < i)
        return weigh(
            (scores + log_kept.flip(-1).cumsum(-1).flip(-1)).exp().masked_fill(j >= i, 0), v
        )

    def varlen(q, k, v):
        sequence = torch.bucketize(i, integers(offsets), right=True)
        return dense(*[x.transpose(0, 1) for x in (q, k, v)], causal & (sequence == sequence.T))[
            0
        ].transpose(0, 1)

    def wide(d, e):
        return masked(
            causal,
            base={
                name: normal(1, 1, n, size, device=device)
                for name, size in zip("qkv", (d, d, e), strict=True)
            },
        )

    def latent(q, pages):
        keys = pages.flip(0).flatten(0, 1)[None, :n]
        return dense(q, keys, keys[..., :512])[0]

    pages = -(-n // 64)
    cache = {
        "q": normal(1, 16, 576, device=device),
        "pages": normal(pages, 64, 576, device=device),
        "table": integers([range(pages - 1, -1, -1)]),
        "lengths": integers([n]),
    }
    product = {
        "x": normal(m, n, device=device),
        "w": normal(n, 328, device=device),
        "bias": normal(328, dtype=torch.float32, device=device),
    }
    few = min(m, 5)
    chosen = integers(torch.rand(few, n + 9).argsort(-1)[:, :150] - 9).clamp_min(-1)
    groups = [normal(1, min(n, 150), 1, *shape, device=device) for shape in ([12, 64], [64], [64])]
    selected = integers(torch.rand(1, min(n, 150), 1, 4).argsort(-1)[..., :3] - 1)

    def sparse_rows(q, cache):
        visible = (chosen[:, :, None] == j).any(1)[:, None]
        return dense(q, cache[None], cache[None, :, :512], visible)[0]

    def selected_blocks(q, k, v):
        own = slice(q.shape[1])
        visible = (selected[0, :, 0, :, None] == j[:, own] // 64).any(1) & causal[own, own]
        o = dense(*[x[0].transpose(0, 1) for x in (q[:, :, 0], k, v)], visible)[0]
        return o.transpose(0, 1)[None, :, None]

    # The other cases' inputs do not depend on these draws.
    with torch.random.fork_rng(devices=[]):
        together = [normal(1, 1, min(n, 300) * rows, 64, device=device) for rows in (16, 1, 1)]
        picked = (torch.rand(1, 1, min(n, 300), 5) < 0.15).to(device)

    def shared_blocks(q, k, v):
        own = slice(k.shape[2])
        visible = picked[0, 0].repeat_interleave(64, 1)[:, own] & causal[own, own]
        return dense(q, k, v, visible.repeat_interleave(16, 0))[0]

    def off_zero(*shape):
        """Their dots are exact and never 0, so no rounding decides the slope of a ReLU."""
        x = (normal(*shape, device=device) * 4).round() / 4
        x[..., 0] = 1 / 8
        return x

    def indexer(q, k, weights):
        scores = (q.double() @ k.double().T).to(weights.dtype).relu() * weights[..., None]
        return scores.sum(1).masked_fill(~causal[n - m :], -math.inf)

    return {
        "attention": Case(cross, lambda q, k, v: dense(q, k, v, distances(q, k) >= 0)),
        **{
            name: masked(None, base=narrow)
            for name in ("spelled_out", "steps/normalize_inside", "steps/normalize_once")
        },
        "window": masked(causal & (i - j < 200), window=200),
        "window_sinks": masked(causal & ((i - j < 130) | (j < 4)), window=130, leading=4),
        "chunked": masked(causal & (i // 300 == j // 300), chunk=300),
        "prefix_lm": masked(causal | (j < n // 3), prefix=integers([n // 3])),
        "documents": masked(causal & (document == document.T), document=document),
        "block_sparse": masked(listed, counts=integers(counts), blocks=integers(order)),
        "boolean_mask": masked(mask, mask=mask),
        "softcap": masked(causal, lambda s: (s / 2).tanh() * 2, cap=2.0),
        "alibi": masked(
            causal,
            lambda s, slopes: s - (slopes[:, None, None] * (i - j)).to(s.dtype),
            slopes=per_head,
        ),
        "bias": masked(causal, lambda s, bias: s + bias, bias=bias),
        "sinks": Case({**qkv, "sinks": per_head}, with_sinks),
        "dropout": Case(
            {**qkv, "p": 0.25, "seed": 2**32 - 5},
            lambda q, k, v: weigh(
                softmax(scores_of(q, k), causal)[0]
                * survivors(2**32 - 5, heads, i, j, 0.25)
                / 0.75,
                v,
            ),
        ),
        "varlen": Case(
            {
                **{name: x[0].transpose(0, 1) for name, x in qkv.items()},
                "offsets": integers(offsets),
            },
            varlen,
        ),
        "wide_heads": wide(192, 128),
        "wide_heads:512": wide(512, 512),
        "sigmoid_window": Case(
            {**qkv, "scale": 0.1, "bias": -2.0, "window": 200},
            lambda q, k, v: weigh(
                (scores_of(q, k, 0.1) - 2).sigmoid() * (causal & (i - j < 200)), v
            ),
        ),
        "differential": Case({**qkv, "weight": 0.3}, differential),
        "rotary": Case({**qkv, "cos": cos, "sin": sin}, rotary),
        "stick_breaking": Case(qkv, stick_breaking),
        "max_logit": Case(
            qkv,
            lambda q, k, v: (
                dense(q, k, v, causal)[0],
                scores_of(q, k).masked_fill(~causal, -math.inf).amax(-1),
            ),
        ),
        "decode": Case(
            {**qkv, "q": qkv["q"][:, :, :4], "lengths": integers([n - n // 5])},
            lambda q, k, v: dense(q, k, v, j < n - n // 5)[0],
        ),
        "latent": Case(cache, latent),
        "sparse_rows": Case(
            {
                "q": normal(few, 70, 576, device=device),
                "cache": normal(n, 576, device=device),
                "chosen": chosen,
            },
            sparse_rows,
        ),
        "selected_blocks": Case(
            dict(zip("qkv", groups, strict=True), blocks=selected), selected_blocks
        ),
        "shared_blocks": Case(
            dict(zip("qkv", together, strict=True), chosen=picked), shared_blocks
        ),
        "indexer": Case(
            {
                "q": off_zero(m, 3, 64),
                "k": off_zero(n, 64),
                "weights": normal(m, 3, dtype=torch.float32, device=device),
            },
            indexer,
        ),
        "fp8": Case(
            {name: x.to(torch.float8_e4m3fn) for name, x in qkv.items()},
            lambda q, k, v: dense(q, k, v, causal)[0]
            if q.itemsize > 1
            else dense_fp8(q, k, v, causal),
        ),
        "matmul": Case(
            product, lambda x, w, b: ((x.double() @ w.double()).to(x.dtype) + b.to(x.dtype)).relu()
        ),
    }


NAMES = list(make_cases(1, 1, "cpu"))
