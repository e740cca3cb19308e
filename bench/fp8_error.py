"""Prints the error of FP8 attention against float64, as docs/serving.md lists it."""

import itertools
from collections.abc import Callable
from typing import Any

import attn
import torch

# What becomes of normal q, k and v.
KINDS: dict[str, Callable[[str, Any], Any]] = {
    "normal": lambda name, x: x,
    "outliers": lambda name, x: x + 10 * torch.randn_like(x) * (torch.rand_like(x) < 0.001),
    "values of mean 2": lambda name, x: x + 2 * (name == "v"),
}


def _dense(q: Any, k: Any, v: Any) -> Any:
    return (q.double() @ k.double().mT * q.shape[-1] ** -0.5).softmax(-1) @ v.double()


def _spell_error(o: Any, exact: Any) -> str:
    return f"{(o - exact).norm() / exact.norm():.1%}"


def main() -> None:
    print("inputs, keys, D: relative RMS error; with fast_accumulation; of the inputs' rounding")
    for (kind, edit), keys, d in itertools.product(KINDS.items(), (1024, 16384), (128, 256)):
        wide = [
            edit(name, torch.randn(1, 4, n, d, device="cuda")).bfloat16()
            for name, n in zip("qkv", (256, keys, keys), strict=True)
        ]
        (q, q_scale), (k, k_scale), (v, v_scale) = pairs = [attn.quantize(x) for x in wide]
        scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
        exact = _dense(*[x.double() * scale for x, scale in pairs])
        errors = [
            _spell_error(attn.attention(q, k, v, **scales, fast_accumulation=is_fast), exact)
            for is_fast in (False, True)
        ]
        print(f"{kind}, {keys}, {d}: {'; '.join(errors)}; {_spell_error(exact, _dense(*wide))}")


if __name__ == "__main__":
    main()
