"""Variants that learn something beside q, k and v, with their formulas in PyTorch."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import attn
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import logsigmoid, silu, softplus

from .programs import FOLDER
from .race import Entries, Problem, Runner

Function = Callable[..., Any]
# The batch, heads, length and D of each race.
SHAPES = {
    **dict.fromkeys(("t5", "shaw", "ssmax", "fox", "mlstm", "softpick"), (2, 16, 8192, 128)),
    **dict.fromkeys(("routed", "natten"), (2, 16, 8192, 128)),
    **dict.fromkeys(("graphormer", "realformer"), (4, 16, 2048, 128)),
    "sam": (4, 16, 4096, 64),
    "hstu": (8, 4, 8192, 128),
    "evoformer": (768, 4, 768, 32),
    "kerple_wide": (1, 8, 8192, 256),
}


@dataclass
class Variant:
    """`formula(attend, *learned)` gives the output.

    `attend(q, k, v, edit, weigh)` applies the mask. It calls `edit` as FlexAttention does, and
    `weigh` on the masked scores in place of a softmax.
    """

    # The kernel's first arguments, which have gradients, and its others.
    learned: list[Any]
    formula: Function
    mask: Function | None = None
    fixed: dict[str, Any] = field(default_factory=dict)
    # How many keys the mask applies to, if not to all.
    keys: int | None = None


def _causal(b: Any, h: Any, i: Any, j: Any) -> Any:
    return j <= i


class Variants:
    """A method for each program."""

    def __init__(self, batch: int, heads: int, n: int, d: int, device: str) -> None:
        self.batch, self.heads, self.n, self.d, self.device = batch, heads, n, d, device
        self.qkv = [self._real(batch, heads, n, d).half() for _ in range(3)]
        self.grouped = [self.qkv[0], *[x[:, ::2].contiguous() for x in self.qkv[1:]]]
        self.width = max(width for width in range(1, math.isqrt(n) + 1) if n % width == 0)

    def _real(self, *shape: int) -> Any:
        return torch.randn(shape, device=self.device)

    def _whole(self, start: int, stop: int, *shape: int) -> Any:
        return torch.randint(start, stop, shape, device=self.device, dtype=torch.int32)

    def _forget_gates(self) -> Any:
        return logsigmoid(self._real(self.batch, self.heads, self.n) + 4).cumsum(-1)

    def t5(self) -> Variant:
        def bucket(d: Any) -> Any:
            far = 16 + ((d.clamp(min=16) / 16).log() / math.log(130 / 16) * 16).int()
            return torch.where(d < 16, d.clamp(min=0), far.clamp(max=31))

        def formula(attend: Function, q: Any, k: Any, v: Any, table: Any) -> Any:
            return attend(q, k, v, lambda s, b, h, i, j: s + table[h, bucket(i - j)])

        return Variant([*self.qkv, self._real(self.heads, 32)], formula, _causal)

    def shaw(self) -> Variant:
        def formula(attend: Function, q: Any, k: Any, v: Any, keys: Any) -> Any:
            own = q @ keys.mT * self.d**-0.5
            return attend(
                q, k, v, lambda s, b, h, i, j: s + own[b, h, i, (j - i).clamp(-16, 16) + 16]
            )

        return Variant([*self.qkv, self._real(33, self.d).half()], formula, _causal)

    def ssmax(self) -> Variant:
        counts = torch.arange(self.n, device=self.device) + 1

        def formula(attend: Function, q: Any, k: Any, v: Any, slope: Any, tau: Any) -> Any:
            factor = slope[:, None] * counts.to(tau.dtype).log() + tau.tanh()
            return attend(q, k, v, lambda s, b, h, i, j: s * factor[b, h, i])

        slope = self._real(self.heads).sigmoid() / 2
        tau = self._real(self.batch, self.heads, self.n)
        return Variant([*self.grouped, slope, tau], formula, _causal)

    def fox(self) -> Variant:
        window = self.n // 4

        def formula(attend: Function, q: Any, k: Any, v: Any, c: Any) -> Any:
            # FlexAttention differentiates only a tensor that it reads once.
            less = -c
            return attend(q, k, v, lambda s, b, h, i, j: s + (c[b, h, i] + less[b, h, j]))

        def mask(b: Any, h: Any, i: Any, j: Any) -> Any:
            return (j <= i) & (i - j < window)

        return Variant([*self.qkv, self._forget_gates()], formula, mask, {"window": window})

    def mlstm(self) -> Variant:
        def formula(attend: Function, q: Any, k: Any, v: Any, f: Any, i: Any) -> Any:
            def weigh(s: Any) -> Any:
                gates = f[..., None] - f[..., None, :] + i[..., None, :]
                gates = gates.masked_fill(s.isneginf(), -math.inf)
                m = gates.amax(-1, keepdim=True)
                w = s.masked_fill(s.isneginf(), 0) * (gates - m).exp()
                return w / (w.sum(-1, keepdim=True).abs().maximum((-m).exp()) + 1e-6)

            return attend(q, k, v, weigh=weigh)

        gates = self._forget_gates(), self._real(self.batch, self.heads, self.n) - 3
        return Variant([*self.qkv, *gates], formula, _causal)

    def softpick(self) -> Variant:
        def weigh(s: Any) -> Any:
            m = s.amax(-1, keepdim=True).relu()
            w = ((s - m).exp() - (-m).exp()).masked_fill(s.isneginf(), 0)
            return w.relu() / (w.abs().sum(-1, keepdim=True) + 1e-6)

        return Variant(self.qkv, lambda attend, *qkv: attend(*qkv, weigh=weigh), _causal)

    def routed(self) -> Variant:
        count = self.n // 4
        chosen = self._real(self.batch, self.n).argsort()[:, :count].sort().values
        chosen[:, 0] = 0

        def formula(attend: Function, q: Any, k: Any, v: Any, route: Any) -> Any:
            v = (v * route.sigmoid()[:, None, :, None]).to(v.dtype)
            return attend(q, *[x.take_along_dim(chosen[:, None, :, None], 2) for x in (k, v)])

        def mask(b: Any, h: Any, i: Any, j: Any) -> Any:
            return chosen[b, j] <= i

        route = self._real(self.batch, self.n)
        return Variant([*self.qkv, route], formula, mask, {"chosen": chosen.int()}, count)

    def natten(self) -> Variant:
        width, height = self.width, self.n // self.width

        def formula(attend: Function, q: Any, k: Any, v: Any, table: Any) -> Any:
            def edit(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
                down, across = j // width - i // width, j % width - i % width
                return s + table[h, down.clamp(-6, 6) + 6, across.clamp(-6, 6) + 6]

            return attend(q, k, v, edit)

        def mask(b: Any, h: Any, i: Any, j: Any) -> Any:
            y, x = (i // width).clamp(3, height - 4), (i % width).clamp(3, width - 4)
            return ((j // width - y).abs() <= 3) & ((j % width - x).abs() <= 3)

        return Variant([*self.qkv, self._real(self.heads, 13, 13)], formula, mask, {"width": width})

    def graphormer(self) -> Variant:
        hops = self._whole(-1, 12, self.batch, self.n, self.n)

        def formula(attend: Function, q: Any, k: Any, v: Any, table: Any) -> Any:
            return attend(q, k, v, lambda s, b, h, i, j: s + table[hops[b, i, j].clamp(min=0), h])

        def mask(b: Any, h: Any, i: Any, j: Any) -> Any:
            return hops[b, i, j] >= 0

        return Variant([*self.qkv, self._real(12, self.heads)], formula, mask, {"hops": hops})

    def realformer(self) -> Variant:
        window = self.n // 2

        def formula(attend: Function, q: Any, k: Any, v: Any, before: Any, mix: Any) -> Any:
            share = mix.sigmoid()
            return attend(q, k, v, lambda s, b, h, i, j: s + share[h] * before[b, h, i, j])

        def mask(b: Any, h: Any, i: Any, j: Any) -> Any:
            return (j <= i) & (i - j < window)

        learned = self._real(self.batch, self.heads, self.n, self.n), self._real(self.heads)
        return Variant([*self.qkv, *learned], formula, mask, {"window": window})

    def sam(self) -> Variant:
        width = self.width

        def formula(attend: Function, q: Any, k: Any, v: Any, down: Any, across: Any) -> Any:
            def edit(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
                return s + down[b, h, i, j // width] + across[b, h, i, j % width]

            return attend(q, k, v, edit)

        tables = [self._real(self.batch, self.heads, self.n, x) for x in (self.n // width, width)]
        return Variant([*self.qkv, *[x.half() for x in tables]], formula)

    def hstu(self) -> Variant:
        times = self._whole(0, 100, self.batch, self.n).cumsum(-1).int()

        def formula(attend: Function, q: Any, k: Any, v: Any, apart: Any, since: Any) -> Any:
            def edit(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
                bucket = (((times[b, i] - times[b, j]).abs() + 1.5).log() * 3.3).int()
                return s + apart[(i - j).abs()] + since[bucket]

            return attend(q, k, v, edit, lambda s: silu(s.masked_fill(s.isneginf(), 0)) / self.n)

        tables = self._real(self.n), self._real(129)
        return Variant([*self.qkv, *tables], formula, _causal, {"times": times})

    def evoformer(self) -> Variant:
        keep = self._real(self.batch, self.n) > -1.5

        def formula(attend: Function, q: Any, k: Any, v: Any, pair: Any, gate: Any) -> Any:
            return attend(q, k, v, lambda s, b, h, i, j: s + pair[h, i, j]) * gate.sigmoid()

        learned = self._real(self.heads, self.n, self.n).half(), torch.randn_like(self.qkv[0])
        return Variant(
            [*self.qkv, *learned], formula, lambda b, h, i, j: keep[b, j], {"keep": keep}
        )

    def kerple_wide(self) -> Variant:
        def formula(attend: Function, q: Any, k: Any, v: Any, r1: Any, r2: Any) -> Any:
            outer, inner = softplus(r1), softplus(r2)

            def edit(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
                return 50 * (s / 50).tanh() - outer[h] * (inner[h] * (i - j).abs()).log1p()

            return attend(q, k, v, edit)

        return Variant(
            [*self.grouped, self._real(self.heads), self._real(self.heads)], formula, _causal
        )


def _ours(name: str, variant: Variant) -> Runner:
    kernel = attn.load(FOLDER / f"{name}.attn")
    return lambda: kernel(*variant.learned, **variant.fixed)


def _flex(variant: Variant) -> Runner:
    torch._dynamo.reset()
    q, compiled = variant.learned[0], torch.compile(flex_attention, dynamic=False)
    batch, _, n, _ = q.shape
    mask = variant.mask and create_block_mask(
        variant.mask, batch, None, n, variant.keys or n, q.device
    )

    def attend(q: Any, k: Any, v: Any, edit: Any = None, weigh: Any = None) -> Any:
        if weigh:
            raise NotImplementedError("FlexAttention has only a softmax")
        return compiled(q, k, v, edit, mask, enable_gqa=k.shape[1] < q.shape[1])

    return lambda: variant.formula(attend, *variant.learned)


def learned() -> Iterator[Problem]:
    for name, (batch, heads, n, d) in SHAPES.items():
        variant = getattr(Variants(batch, heads, n, d, "cuda"), name)()
        i, keys = torch.arange(n, device="cuda"), variant.keys or n
        seen = variant.mask(0, 0, i[:, None], i[:keys]).float().mean().item() if variant.mask else 1
        entries: Entries = {
            "attn": functools.partial(_ours, name, variant),
            "FlexAttention": functools.partial(_flex, variant),
        }
        work = 4.0 * batch * heads * n * keys * d * seen
        yield Problem(name, work, entries, inputs=variant.learned)
