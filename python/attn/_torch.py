"""Kernels as a PyTorch operator, for torch.compile and for tensors that require a gradient."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from . import _kernel, _plan, _tensors
from ._native import WORKSPACE, Error

_library = torch.library.Library("attn", "DEF")
_library.define(
    "launch(str key, str names, Tensor[] tensors, Scalar[] scalars, str defines) -> Tensor[]"
)
_library.define("no_gradient(Tensor like, Tensor gradient) -> Tensor")


def call(
    key: str, names: Sequence[str], values: Sequence[Any], defines: Mapping[str, object]
) -> list[torch.Tensor]:
    tensors = {
        name: value
        for name, value in zip(names, values, strict=True)
        if isinstance(value, torch.Tensor)
    }
    scalars = {
        name: value for name, value in zip(names, values, strict=True) if name not in tensors
    }
    settings = ";".join([f"{name}={value}" for name, value in defines.items()])
    outputs = torch.ops.attn.launch(
        key, ",".join([*tensors, *scalars]), [*tensors.values()], [*scalars.values()], settings
    )
    return list(outputs)


def _parse(defines: str) -> dict[str, object]:
    pairs = (setting.split("=", 1) for setting in defines.split(";") if setting)
    return {name: _tensors.type_name(text) or text for name, text in pairs}


def _launch(
    key: str, names: str, tensors: list[torch.Tensor], scalars: list[Any], defines: str
) -> list[torch.Tensor]:
    kernel, given = _kernel.find(key), tuple(names.split(","))
    for name in given:
        if name not in kernel._names:
            raise Error(
                f"'{name}' is no input; under torch.compile or autograd, "
                "a kernel allocates its outputs"
            )
    return kernel._run(given, [*tensors, *scalars], _parse(defines))


def _describe(
    key: str, names: str, tensors: list[torch.Tensor], scalars: list[Any], defines: str
) -> list[torch.Tensor]:
    arguments = dict(zip(names.split(","), [*tensors, *scalars], strict=True))
    binary = _kernel.find(key)._get_binary(arguments, _parse(defines))
    sizes: dict[object, Any] = {}
    for name, tensor in zip(arguments, tensors, strict=False):
        sizes.update(zip(binary.arguments[name]["shape"], tensor.shape, strict=False))
    outputs = []
    for name in binary.outputs:
        if name == WORKSPACE:
            continue
        extents, dtype = binary.arguments[name]["shape"], binary.arguments[name]["type"]
        shape: list[Any] = [
            sizes.get(extent) if isinstance(extent, str) else extent for extent in extents
        ]
        if any(size is None for size in shape):
            # The runtime derives this size, so the graph is specialised to it.
            packed, _boxes = _plan.pack_shapes(binary, arguments)
            shape = list(binary.describe_output(name, packed)[0])
        element = getattr(torch, _tensors.FRAMEWORK_NAMES[dtype])
        unit = _tensors.ALIGNMENT // element.itemsize if name in binary.copied_by_tma else 1
        outputs.append(
            tensors[0].new_empty_strided(shape, _tensors.padded_strides(shape, unit), dtype=element)
        )
    return outputs


def _refuse_gradient(like: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    raise Error("attn has no backward pass yet; run it under torch.no_grad(), or detach its inputs")


def _remember(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.save_for_backward(*inputs[2])
    ctx.scalars = len(inputs[3])


def _backward(ctx: Any, gradients: list[torch.Tensor]) -> tuple[object, ...]:
    # An operator, so that torch.compile can trace a backward pass that only fails if it runs.
    gradient = next(each for each in gradients if each is not None)
    refused = [
        torch.ops.attn.no_gradient(like, gradient) if like.requires_grad else None
        for like in ctx.saved_tensors
    ]
    return None, None, refused, None if ctx.scalars else [], None


_library.impl("launch", _launch, "CompositeExplicitAutograd")
_library.impl("no_gradient", _refuse_gradient, "CompositeExplicitAutograd")
torch.library.register_fake("attn::launch", _describe, lib=_library)
torch.library.register_fake(
    "attn::no_gradient", lambda like, _: torch.empty_like(like), lib=_library
)
torch.library.register_autograd("attn::launch", _backward, setup_context=_remember, lib=_library)
