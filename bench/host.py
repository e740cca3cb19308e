"""The host's time for a warm call, in microseconds, beside PyTorch's own attention."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import attn
import torch

from .race import summarize

CALLS, ROUNDS = 200, 9


def _time(function: Callable[..., Any], q: Any, caches: list[Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for k, v in caches:
        function(q, k, v)
    return (time.perf_counter() - start) / len(caches) * 1e6


def _train(function: Callable[..., Any]) -> float:
    *inputs, d_output = torch.randn(4, 1, 2, 128, 64, dtype=torch.half, device="cuda").unbind()
    q, k, v = (x.clone().requires_grad_() for x in inputs)
    return _time(lambda *x: torch.autograd.grad(function(*x), x, d_output), q, [(k, v)] * CALLS)


def _report(case: str, times: dict[str, list[float]]) -> dict[str, Any]:
    results = {name: {"speed": statistics.median(own)} for name, own in times.items() if own}
    return {"problem": case, "unit": "µs", "in_graphs": False, "results": results, "absent": {}}


def measure() -> Iterator[dict[str, Any]]:
    """Gives each case in the form of a race's outcome."""
    q = torch.randn(1, 8, 1, 128, dtype=torch.half, device="cuda")
    memory = torch.randn(2, 1, 8, 4096, 128, dtype=torch.half, device="cuda")
    slopes = torch.rand(8, device="cuda")
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def flash(*inputs: Any) -> Any:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            return _time(sdpa, *inputs)

    timers: dict[str, Callable[..., float]] = {
        "attn.attention": functools.partial(_time, attn.attention),
        "attn.decode": functools.partial(_time, attn.decode),
        "attn.flex_attention": functools.partial(
            _time,
            lambda q, k, v: attn.flex_attention(q, k, v, lambda s, b, h, i, j: s + slopes[h] * j),
        ),
        "PyTorch": functools.partial(_time, sdpa),
        "PyTorch flash": flash,
    }
    for grows in (False, True):
        times: dict[str, list[float]] = {name: [] for name in timers}
        for turn in range(ROUNDS):
            lengths = [128 + (turn * CALLS + i) * grows for i in range(CALLS)]
            caches = [memory[..., :n, :].unbind() for n in lengths]
            # PyTorch's default is cuDNN, which plans anew for each length.
            for name in [each for each in timers if not (grows and each == "PyTorch")]:
                times[name].append(timers[name](q, caches))
        yield _report("a cache that grows" if grows else "one shape", times)
    trained: dict[str, Callable[..., Any]] = {"attn.attention": attn.attention, "PyTorch": sdpa}
    times = {name: [] for name in trained}
    for name in [*trained] * ROUNDS:
        times[name].append(_train(trained[name]))
    yield _report("forward and backward", times)


if __name__ == "__main__":
    for outcome in measure():
        print(summarize(outcome))
