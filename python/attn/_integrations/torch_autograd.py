"""Kernels under autograd and the transforms of torch.func."""

from typing import Any

import torch
from torch.autograd import forward_ad

from .._core.errors import Error, warn
from .._core.program import Call
from . import torch_operator
from .torch_operator import Operands, library

library.define("no_gradient(Tensor like, Tensor gradient) -> Tensor")
_NO_TANGENTS = "attn has no forward-mode derivatives"


def _refuse_gradient(like: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    raise Error("attn has no backward pass yet; run it under torch.no_grad(), or detach its inputs")


def _remember(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.save_for_backward(*inputs[2])
    ctx.nothing = [None if numbers else [] for numbers in inputs[3:5]]


def _backward(ctx: Any, gradients: list[torch.Tensor]) -> tuple[object, ...]:
    # An operator, so that torch.compile can trace a backward pass that only fails if it runs.
    gradient = next(each for each in gradients if each is not None)
    refused = [
        torch.ops.attn.no_gradient(like, gradient) if like.requires_grad else None
        for like in ctx.saved_tensors
    ]
    return None, None, refused, *ctx.nothing, None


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
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return _refuse_gradient(gradients[0], gradients[0])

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


library.impl("no_gradient", _refuse_gradient, "CompositeExplicitAutograd")
torch.library.register_fake(
    "attn::no_gradient", lambda like, _: torch.empty_like(like), lib=library
)
torch.library.register_autograd("attn::launch", _backward, setup_context=_remember, lib=library)
torch.library.register_vmap(
    "attn::launch",
    lambda info, axes, *rest: _map(
        info, axes[2], Operands(*rest), lambda each: torch.ops.attn.launch(*each)
    ),
    lib=library,
)
