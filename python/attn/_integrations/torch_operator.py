"""Kernels as PyTorch operators, for whatever traces, fakes or wraps tensors.

An operator's arguments hold the kernel's whole source, so a saved graph needs nothing else.
"""

from typing import Any, NamedTuple

import torch

from .._core.binary import Binary
from .._core.devices import Interpreter
from .._core.errors import Error
from .._core.gradient import find_gradient
from .._core.native import Stage
from .._core.plan import choose_box, derive_shape
from .._core.program import Call, find_program, get_orders
from .._core.tensors import ALIGNMENT, FRAMEWORK_NAMES, padded_strides
from .torch_identity import join_cache_key

library = torch.library.Library("attn", "DEF")
# The names are those of the tensors, then of the integers, then of the reals. A size that
# torch.jit.trace has made a tensor of counts as a tensor.
_SCHEMA = "str key, str names, Tensor[] tensors, SymInt[] integers, float[] reals, str settings"
_TAGS = (torch.Tag.needs_fixed_stride_order, torch.Tag.pt2_compliant_tag)
library.define(f"launch({_SCHEMA}) -> Tensor[]", tags=_TAGS)
library.define(f"allocate({_SCHEMA}) -> Tensor[]", tags=_TAGS)
library.define(f"launch_into({_SCHEMA}, str written, Tensor(a!)[] outputs) -> ()", tags=_TAGS)


# Newer versions have no torch.jit.trace.
is_tracing = getattr(torch._C, "_is_tracing", bool)


def is_jit_tracing() -> bool:
    return not torch.compiler.is_compiling() and is_tracing()


def list_outputs(key: str) -> tuple[str, ...]:
    return tuple(find_program(key).signature.outputs)


def has_gradient(key: str) -> bool:
    return find_program(key).signature.is_open


# A program's first signature comes from the compiler, which torch.compile must call and not trace.
# This is what assume_constant_result does, without the seconds that it takes to import.
for _function in (list_outputs, has_gradient):
    vars(_function)["_dynamo_marked_constant"] = True


class Operands(NamedTuple):
    key: str
    names: str
    tensors: list[torch.Tensor]
    integers: list[int]
    reals: list[float]
    settings: str

    def parse(self) -> Call:
        pairs = [setting.split("=", 1) for setting in self.settings.split(";") if setting]
        values = [*self.tensors, *self.integers, *self.reals]
        return Call(find_program(self.key), tuple(self.names.split(",")), values, dict(pairs))


def to_operands(call: Call) -> Operands:
    """The call without the outputs that it was given."""
    tensors, integers, reals = {}, {}, {}
    for name, value in zip(call.names, call.values, strict=True):
        if name in call.written:
            continue
        if isinstance(value, torch.Tensor):
            tensors[name] = value
        elif isinstance(value, int | torch.SymInt):
            integers[name] = value + 0
        elif isinstance(value, float | torch.SymFloat):
            reals[name] = value
        elif hasattr(value, "__dlpack__"):
            raise Error(f"'{name}' is no tensor, so PyTorch cannot follow it; convert it first")
        elif choose_box(name, value)[0] == "i64":
            integers[name] = int(value)
        else:
            reals[name] = float(value)
    return Operands(
        call.program.key,
        ",".join([*tensors, *integers, *reals]),
        [*tensors.values()],
        [*integers.values()],
        [*reals.values()],
        ";".join([f"{name}={value}" for name, value in call.settings.items()]),
    )


def call(call: Call) -> list[torch.Tensor]:
    operands = to_operands(call)
    if not call.written:
        return list(torch.ops.attn.launch(*operands))
    if is_jit_tracing():
        raise Error(f"torch.jit.trace cannot record that a kernel writes to '{call.written[0]}'")
    given = dict(zip(call.names, call.values, strict=True))
    for name, value in given.items():
        if torch.is_grad_enabled() and isinstance(value, torch.Tensor) and value.requires_grad:
            raise Error(
                f"'{name}' requires a gradient, so the kernel must allocate '{call.written[0]}'"
                "; a call that writes or updates a given tensor has none"
            )
    names = list_outputs(call.program.key)
    for name in names:
        if name in given and not isinstance(given[name], torch.Tensor):
            raise Error(f"the output '{name}' must be a tensor, as the inputs are")
    if missing := [name for name in names if name not in given]:
        # A given output may be the only one to have a size.
        whole = to_operands(Call(call.program, call.names, call.values, call.settings))
        given |= dict(zip(missing, torch.ops.attn.allocate(*whole), strict=True))
    outputs = [given[name] for name in names]
    torch.ops.attn.launch_into(*operands, ",".join(names), outputs)
    return outputs


def _get_arguments(call: Call) -> dict[str, Any]:
    """A tensor with no axes is how torch.jit.trace passes a size."""
    return {
        name: value.item() if _is_traced_size(value) else value
        for name, value in zip(call.names, call.values, strict=True)
    }


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not _is_traced_size(value)


def _is_traced_size(value: Any) -> bool:
    return type(value) is torch.Tensor and value.ndim == 0 and value.dtype == torch.int64


def _launch_into(*operands: Any) -> None:
    call, names, outputs = Operands(*operands[:-2]).parse(), *operands[-2:]
    arguments = _get_arguments(call) | dict(zip(names.split(","), outputs, strict=True))
    call.program.run(tuple(arguments), [*arguments.values()], call.settings)


def _launch(*operands: Any) -> list[torch.Tensor]:
    call = Operands(*operands).parse()
    return call.program.run(call.names, [*_get_arguments(call).values()], call.settings)


def name_gpu(index: int) -> str:
    if index not in _gpus:
        # A fake tensor may lie on a GPU that is not there.
        if index >= torch.cuda.device_count():
            return ""
        _gpus[index] = "sm_{}{}".format(*torch.cuda.get_device_capability(index))
    return _gpus[index]


_gpus: dict[int, str] = {}
# torch.compile must call this, and not trace it.
vars(name_gpu)["_dynamo_marked_constant"] = True


def get_target(tensor: torch.Tensor) -> str:
    return name_gpu(tensor.device.index) if tensor.is_cuda else ""


def find_binary(call: Call) -> Binary:
    """The variant that a call runs. Its tensors may be fake."""
    like = next((each for each in call.values if _is_tensor(each)), None)
    if like is None:
        raise Error("pass at least one tensor as an input, which says where to run")
    defines = call.program.infer_defines(_get_arguments(call), call.settings)
    stage = Stage.CUBIN if like.is_cuda else Interpreter.stage
    return call.program.get_binary(defines, stage, get_target(like), find_gradient(call.settings))


def _check_devices(tensors: dict[str, torch.Tensor]) -> None:
    first, like = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        if tensor.device != like.device:
            raise Error(f"'{name}' is on {tensor.device}, but '{first}' is on {like.device}")


def _allocate(*operands: Any) -> list[torch.Tensor]:
    """The outputs that are not given, as a launch would allocate them."""
    call = Operands(*operands).parse()
    binary, arguments, orders = find_binary(call), _get_arguments(call), get_orders(call.settings)
    tensors = {name: each for name, each in arguments.items() if isinstance(each, torch.Tensor)}
    _check_devices(tensors)
    like = next(iter(tensors.values()))
    sizes: dict[object, Any] = {}
    for name, tensor in tensors.items():
        binary.address_of_name(name)
        sizes = dict(zip(binary.arguments[name]["shape"], tensor.shape, strict=False)) | sizes
    outputs = []
    for name in binary.results:
        if name in tensors:
            continue
        binary.check_new(name)
        extents, dtype = binary.arguments[name]["shape"], binary.arguments[name]["type"]
        shape: Any = [sizes.get(each) if isinstance(each, str) else each for each in extents]
        if any(size is None for size in shape):
            # The runtime derives this size, so the graph is specialised to it.
            shape = derive_shape(binary, name, arguments)
        element = getattr(torch, FRAMEWORK_NAMES[dtype])
        unit = ALIGNMENT // element.itemsize if name in binary.aligned else 1
        strides = padded_strides(
            shape, unit, tensors[orders[name]].stride() if name in orders else ()
        )
        outputs.append(like.new_empty_strided(shape, strides, dtype=element))
    return outputs


def _trace(*operands: Any) -> list[torch.Tensor]:
    join_cache_key()
    return _allocate(*operands)


def _trace_into(*operands: Any) -> None:
    """One meta tensor among real ones comes here too, and the call would silently do nothing."""
    join_cache_key()
    call, names, outputs = Operands(*operands[:-2]).parse(), *operands[-2:]
    inputs = {name: x for name, x in zip(call.names, call.values, strict=True) if _is_tensor(x)}
    _check_devices(inputs | dict(zip(names.split(","), outputs, strict=True)))


for _name, _real, _fake in [
    ("launch", _launch, _trace),
    ("allocate", _allocate, _trace),
    ("launch_into", _launch_into, _trace_into),
]:
    library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attn::{_name}", _fake, lib=library)
