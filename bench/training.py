"""Turns races of forward passes into races of their backward passes, or of both."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._functorch.config

from .race import Entries, Problem, Runner, get_checked

Suite = Callable[[], Iterator[Problem]]
# They have no backward pass, or none that fits the card.
_FORWARD_ONLY = ("Triton", "unfused")


def _reverse(prepare: Callable[[], Runner], inputs: Sequence[Any], with_forward: bool) -> Runner:
    # A compiled graph could otherwise run backwards only once.
    torch._functorch.config.donated_buffer = with_forward
    forward = prepare()
    # An entry with tensors of its own has them as its first arguments.
    inputs = [x.requires_grad_() for x in getattr(forward, "args", ())[:3]] or inputs
    output = get_checked(forward())
    generator = torch.Generator("cuda").manual_seed(0)
    d_output = torch.randn(output.shape, generator=generator, dtype=output.dtype, device="cuda")
    if with_forward:
        return lambda: list(torch.autograd.grad(get_checked(forward()), inputs, d_output))
    return lambda: list(torch.autograd.grad(output, inputs, d_output, retain_graph=True))


def _repeatable(prepare: Callable[[], Runner]) -> Runner:
    runner = prepare()

    def run() -> Any:
        torch.use_deterministic_algorithms(True)
        try:
            return runner()
        finally:
            torch.use_deterministic_algorithms(False)

    return run


def differentiate(suite: Suite, with_forward: bool) -> Iterator[Problem]:
    """A backward pass counts as five dots where the forward pass has two."""
    # That mode would also fill each new tensor.
    torch.utils.deterministic.fill_uninitialized_memory = False
    for problem in suite():
        if not problem.inputs:
            continue
        inputs = [x.requires_grad_() for x in problem.inputs]
        entries: Entries = {
            name: functools.partial(_reverse, prepare, inputs, with_forward)
            for name, prepare in problem.entries.items()
            if name not in _FORWARD_ONLY
        }
        flash: Callable[..., Runner] | None = problem.entries.get("FlashAttention-3")
        if flash:
            entries["deterministic"] = functools.partial(_repeatable, entries["attn"])
            entries["FlashAttention-3, deterministic"] = functools.partial(
                _reverse, functools.partial(flash, deterministic=True), inputs, with_forward
            )
        work = problem.work * (3.5 if with_forward else 2.5)
        yield dataclasses.replace(problem, work=work, entries=entries)
