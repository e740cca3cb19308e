"""Causal attention within a window, written as a Python function."""

import attn
import torch
from attn.language import (
    dot,
    f16,
    f32,
    inf,
    online_softmax,
    parallel,
    parameters,
    sizes,
    tiles,
    where,
    zeros,
)

B, H, N = sizes("B H N")
T, D = parameters(T=f16, D=128)
WINDOW = 256


def is_visible(query, key):
    return (key <= query) & (query - key < WINDOW)


@attn.kernel
def window(
    q: T[B, H, N, D], k: T[B, H, N, D], v: T[B, H, N, D], scale: f32 = D**-0.5, *, o: T[B, H, N, D]
):
    for b, h, rows in parallel(B, H, tiles(N)):
        query = q[b, h, rows, :]
        acc, softmax = zeros(rows, D), online_softmax(rows)
        for cols in reversed(tiles(N)):
            scores = dot(query, k[b, h, cols, :].T) * scale
            weights, acc = softmax.step(where(is_visible(rows, cols.T), scores, -inf), acc)
            acc += dot(T(weights), v[b, h, cols, :])
        o[b, h, rows, :] = T(softmax.normalize(acc))


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    q, k, v = torch.randn(3, 1, 2, 500, 64, dtype=torch.float16, device=device)
    print(window.check(q, k, v))
    if device == "cuda":
        print(window.benchmark(q, k, v, backward=True))
