"""What a call saves for its backward pass, and the call that is that pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._core.binary import Binary
from .._core.errors import Error
from .._core.gradient import (
    DETERMINISTIC,
    VARIANT,
    Gradient,
    Part,
    find_gradient,
    get_workspace_bytes,
)
from .._core.program import LIKE, Call
from .torch_operator import has_gradient, is_jit_tracing, library

library.define('no_gradient(Tensor like, Tensor gradient, str reason="") -> Tensor')
_NO_SECOND = "attn has no second derivatives; its gradients cannot be differentiated again"
_NO_SOURCE = (
    "this kernel was compiled too far to have a gradient; load its .attn source, or compile that "
    "again"
)


class Remembered(NamedTuple):
    """What a backward pass must know of its call, but for the saved tensors."""

    call: Call
    binary: Binary
    tensor_names: tuple[str, ...]
    numbers: dict[str, Any]


def _list_wanted(call: Call) -> tuple[str, ...]:
    return tuple(
        [
            name
            for name, value in zip(call.names, call.values, strict=True)
            if isinstance(value, torch.Tensor) and value.requires_grad
        ]
    )


def with_saving(call: Call) -> Call:
    """The call whose outputs go on with what its backward pass needs.

    A graph that may be stored saves nothing, since that depends on the compiler's version. Its
    backward pass runs the forward one again.
    """
    wanted = _list_wanted(call) if torch.is_grad_enabled() else ()
    if not wanted or call.written or VARIANT in call.settings or not has_gradient(call.program.key):
        return call
    if torch.compiler.is_exporting() or is_jit_tracing():
        return call
    settings = {**call.settings, VARIANT: Gradient(Part.FORWARD, wanted).spell()}
    return Call(call.program, call.names, call.values, settings)


def remember(ctx: Any, call: Call, binary: Binary, outputs: Sequence[torch.Tensor]) -> None:
    tensors: dict[str, Any] = {}
    numbers: dict[str, Any] = {}
    for name, value in zip(call.names, call.values, strict=True):
        (tensors if isinstance(value, torch.Tensor) else numbers)[name] = value
    for name, output in zip(binary.results, outputs, strict=True):
        if binary.arguments[name].get("saved"):
            tensors[name] = output
    ctx.save_for_backward(*tensors.values())
    ctx.set_materialize_grads(False)
    bare = Call(call.program, call.names, (), call.settings)
    ctx.remembered = Remembered(bare, binary, tuple(tensors), numbers)


def differentiate(
    remembered: Remembered,
    saved: Sequence[torch.Tensor],
    wanted: tuple[str, ...],
    gradients: Sequence[torch.Tensor | None],
) -> dict[str, torch.Tensor]:
    """The gradients of the inputs in `wanted`, from those of the outputs."""
    call, binary, tensor_names, numbers = remembered
    known = dict(zip(tensor_names, saved, strict=True)) | numbers
    forward = find_gradient(call.settings)
    pairs = zip(binary.results, gradients, strict=True)
    given = {name: gradient for name, gradient in pairs if gradient is not None}
    is_second = forward and forward.part != Part.FORWARD
    if given and (is_second or not call.program.signature.is_open):
        # An operator, so that torch.compile can trace a backward pass that only fails if it runs.
        cause = next(iter(given.values())), _NO_SECOND if is_second else _NO_SOURCE
        return {name: torch.ops.attn.no_gradient(known[name], *cause) for name in wanted}
    given = {name: given[name] for name in call.program.signature.outputs if name in given}
    if not given or not wanted:
        return {}

    is_saved = forward and set(forward.inputs) == set(wanted)
    wanted = tuple([name for name in binary.arguments if name in wanted])
    is_fixed = DETERMINISTIC in call.settings or torch.are_deterministic_algorithms_enabled()
    part = Part.BACKWARD if is_saved else Part.WHOLE
    variant = Gradient(part, wanted, tuple(given), is_fixed, get_workspace_bytes())
    backward = call.program.get_binary(*binary.origin, variant)
    names = [name for name in backward.arguments if name not in backward.outputs]
    arguments = {name: known[name] for name in names if name in known}
    new = [name for name in names if name not in binary.arguments]
    arguments.update(zip(new, given.values(), strict=True))
    settings = {**call.settings, VARIANT: variant.spell()}
    settings.update(zip([name + LIKE for name in backward.results], wanted, strict=True))
    results = Call(call.program, tuple(arguments), [*arguments.values()], settings).dispatch()
    return dict(zip(wanted, results, strict=True))


def _refuse(like: torch.Tensor, gradient: torch.Tensor, reason: str = "") -> torch.Tensor:
    raise Error(reason or _NO_SOURCE)


library.impl("no_gradient", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake(
    "attn::no_gradient", lambda like, *_: torch.empty_like(like), lib=library
)
