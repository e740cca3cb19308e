"""Prints the error of FP8 attention against float64, as docs/serving.md lists it."""

from typing import Any

import attn
import torch


def _dense(q: Any, k: Any, v: Any) -> Any:
    return (q.double() @ k.double().mT * q.shape[-1] ** -0.5).softmax(-1) @ v.double()


def main() -> None:
    print(
        "inputs, keys: relative RMS error of the kernel alone, and with the rounding of its inputs"
    )
    for outliers in (0.0, 0.001):
        for keys in (1024, 16384, 131072):
            wide = [torch.randn(1, 4, n, 128, device="cuda") for n in (256, keys, keys)]
            wide = [
                (x + 10 * torch.randn_like(x) * (torch.rand_like(x) < outliers)).bfloat16()
                for x in wide
            ]
            (q, q_scale), (k, k_scale), (v, v_scale) = pairs = [attn.quantize(x) for x in wide]
            o = attn.attention(q, k, v, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)
            references = _dense(*[x.double() * scale for x, scale in pairs]), _dense(*wide)
            errors = [f"{(o - exact).norm() / exact.norm():.1%}" for exact in references]
            print(f"{'outliers' if outliers else 'normal'}, {keys}: {', '.join(errors)}")


if __name__ == "__main__":
    main()
