"""Kernels under autograd and the transforms of torch.func."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from .._core.errors import Error, warn
from .._core.program import Call
from . import torch_operator
from .torch_gradients import differentiate, remember
from .torch_operator import Operands, find_binary, library

_NO_TANGENTS = "attn has no forward-mode derivatives"


def _backward(ctx: Any, needs: Sequence[bool], gradients: Sequence[Any]) -> list[Any]:
    """`needs` and the result have an entry for each of the call's first values."""
    names = ctx.remembered.call.names[: len(needs)]
    wanted = tuple(itertools.compress(names, needs))
    found = differentiate(ctx.remembered, ctx.saved_tensors, wanted, gradients)
    return [found.get(name) for name in names]


def _set_up_operator(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    call = Operands(*inputs).parse()
    remember(ctx, call, find_binary(call), output)
    ctx.needs = [tensor.requires_grad for tensor in inputs[2]]
    ctx.nothing = [None if numbers else [] for numbers in inputs[3:5]]


def _reverse_operator(ctx: Any, gradients: list[torch.Tensor]) -> tuple[object, ...]:
    return None, None, _backward(ctx, ctx.needs, gradients), *ctx.nothing, None


class Eager(torch.autograd.Function):
    """For plain tensors that nothing traces. It costs a fraction of what the operator does."""

    @staticmethod
    def forward(ctx: Any, call: Call, *values: Any) -> tuple[torch.Tensor, ...]:
        plan = call.program.get_plan(call.names, values, call.settings)
        outputs = plan(values)
        remember(ctx, call, plan.binary, outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return None, *_backward(ctx, ctx.needs_input_grad[1:], gradients)


def _map(
    info: Any, axes: Any, operands: Operands, launch: Any
) -> tuple[list[torch.Tensor], list[int]]:
    """A kernel may mix the entries of any of its axes, so each slice is a call of its own."""
    if info.batch_size == 0:
        raise Error("attn cannot be mapped over an empty axis")
    warn("under vmap, attn launches once for each slice; its own batch axis is faster")
    slices = []
    for i in range(info.batch_size):
        tensors = [
            tensor if axis is None else tensor.select(axis, i)
            for tensor, axis in zip(operands.tensors, axes, strict=True)
        ]
        slices.append(launch(operands._replace(tensors=tensors)))
    return [torch.stack(each) for each in zip(*slices, strict=True)], [0] * len(slices[0])


class _Launch(torch.autograd.Function):
    """torch.func cannot see through an operator's own derivative, and drops its tangents."""

    @staticmethod
    def forward(operands: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(torch.ops.attn.launch(*operands()._replace(tensors=list(tensors))))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        call = inputs[0]()._replace(tensors=list(inputs[1:])).parse()
        remember(ctx, call, find_binary(call), output)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return None, *_backward(ctx, ctx.needs_input_grad[1:], gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor) -> Any:
        raise Error(_NO_TANGENTS)

    @staticmethod
    def vmap(info: Any, axes: Any, operands: Any, *tensors: torch.Tensor) -> Any:
        outputs, output_axes = _map(
            info,
            axes[1:],
            operands()._replace(tensors=list(tensors)),
            lambda each: each.parse().dispatch(),
        )
        return tuple(outputs), tuple(output_axes)


def _is_functionalizing() -> bool:
    transforms = torch._C._functorch.get_interpreter_stack() or []
    kinds = {each.key().name for each in transforms}
    return "Functionalize" in kinds and kinds <= {"Functionalize", "Vmap"}


def call_transformed(call: Call) -> list[torch.Tensor]:
    """Makes a call under a transform of torch.func, or under forward-mode AD."""
    has_tangents = forward_ad._current_level >= 0
    if torch.compiler.is_compiling() or call.written or _is_functionalizing():
        if has_tangents:
            raise Error(_NO_TANGENTS)
        return torch_operator.call(call)
    operands = torch_operator.to_operands(call)
    # The transforms would look inside a tuple, but not inside a function.
    bare = operands._replace(tensors=[])
    return list(_Launch.apply(lambda: bare, *operands.tensors))


torch.library.register_autograd(
    "attn::launch", _reverse_operator, setup_context=_set_up_operator, lib=library
)
torch.library.register_vmap(
    "attn::launch",
    lambda info, axes, *rest: _map(
        info, axes[2], Operands(*rest), lambda each: torch.ops.attn.launch(*each)
    ),
    lib=library,
)
