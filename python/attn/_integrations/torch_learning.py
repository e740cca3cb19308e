"""Repeats a call that needs gradients, and its backward pass, from records of their launches."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch

from .._core.gradient import get_workspace_bytes
from .._core.shortcut import Launched
from .torch_autograd import Eager
from .torch_gradients import Remembered, differentiate
from .torch_record import Record, find_tensor

# Calls a function on tensors and numbers, through the shortcuts that it keeps.
Repeater = Callable[[Callable[..., Any], Sequence[Any]], Any]


class LearningRecord:
    """Raises LookupError unless autograd saw one launch, on the arguments themselves."""

    can_grow = False

    def __init__(
        self, launch: Launched, tensors: list[torch.Tensor], result: Any, repeater: Repeater
    ) -> None:
        self._is_tuple = isinstance(result, tuple)
        results = result if self._is_tuple else (result,)
        node = getattr(results[0], "grad_fn", None)
        if not isinstance(node, Eager._backward_cls):
            raise LookupError
        self._remembered: Remembered = node.remembered
        names = [*map(launch.get_name, range(len(launch.held)))]
        held = dict(zip(names, launch.held, strict=True))
        outputs = tuple([held[name] for name in launch.binary.results])
        self.forward = Record(launch, tensors, [], outputs)
        self.results = [_find_itself(each, outputs) for each in results]

        # What the backward pass reads may be a view of an argument, unless it needs a gradient.
        known, read = [*tensors, *outputs], [held[name] for name in self._remembered.tensor_names]
        sources = [(_find_itself if x.requires_grad else find_tensor)(x, known) for x in read]
        if any(x.dtype != known[at].dtype for x, at in zip(read, sources, strict=True)):
            raise LookupError
        self._views = [
            (sources.index(at), None if x is known[at] else (x.shape, x.stride()))
            for x, at in zip(read, sources, strict=True)
        ]
        self.pick_saved = itemgetter(*sources)
        learned = [name for name in names[: launch.given] if _needs_gradient(held[name])]
        self._wanted = {name: _find_itself(held[name], tensors) for name in learned}
        if sorted(self._wanted.values()) != [i for i, x in enumerate(tensors) if x.requires_grad]:
            raise LookupError
        self._arguments, self._repeater = len(tensors), repeater

    def run(self, given: Sequence[torch.Tensor], has_grown: bool) -> Any:
        results = _apply(self, *given)
        return results if self._is_tuple else results[0]

    def _differentiate(self, is_fixed: bool, workspace: int, *values: Any) -> tuple[Any, ...]:
        """The first two only tell shortcuts apart."""
        saved = [values[at].as_strided(*view) if view else values[at] for at, view in self._views]
        gradients = [None] * len(self._remembered.binary.results)
        for output, gradient in zip(self.results, values[len(saved) :], strict=True):
            gradients[output] = gradient
        found = differentiate(self._remembered, saved, tuple(self._wanted), gradients)
        return tuple([found.get(name) for name in self._wanted])

    def backward(self, values: Sequence[Any]) -> list[Any]:
        """From the saved tensors and the results' gradients, one entry for each of `apply`'s."""
        is_fixed = torch.are_deterministic_algorithms_enabled()
        found = self._repeater(self._differentiate, (is_fixed, get_workspace_bytes(), *values))
        gradients = [None] * (1 + self._arguments)
        for at, gradient in zip(self._wanted.values(), found, strict=True):
            gradients[1 + at] = gradient
        return gradients


class _Repeated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, record: LearningRecord, *tensors: torch.Tensor) -> Any:
        outputs = record.forward.run(tensors, False)
        ctx.save_for_backward(*record.pick_saved(tensors + outputs))
        ctx.set_materialize_grads(False)
        ctx.record = record
        return tuple([outputs[at] for at in record.results])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        return tuple(ctx.record.backward(ctx.saved_tensors + gradients))


# Function.apply only adds work for the transforms of torch.func, which take no shortcut.
_apply = super(torch.autograd.Function, _Repeated).apply


def _needs_gradient(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _find_itself(tensor: torch.Tensor, known: Sequence[torch.Tensor]) -> int:
    return [i for i, each in enumerate(known) if each is tensor][0]
