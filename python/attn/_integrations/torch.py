"""PyTorch's tensors, and how a call on them runs."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._core import tensors
from .._core.devices import Device, Gpu, Interpreter
from .._core.errors import Error
from .._core.program import Call
from .._core.tensors import ALIGNMENT, FRAMEWORK_NAMES, Layout, Tensor
from . import torch_autograd, torch_operator, torch_seed, torch_sharding, torch_shortcut
from .torch_gradients import with_saving
from .torch_watching import are_transforms_active, is_special, is_transformed, is_watched

_NUMBERS = (int, float, bool)
_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class PyTorch(tensors.Framework):
    tensor_type = torch.Tensor
    module = torch
    get_address = staticmethod(torch.Tensor.data_ptr)
    draw_seed = staticmethod(torch_seed.draw_seed)

    def get_layout(self, name: str, tensor: Tensor) -> Layout:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise Error(f"'{name}' is sparse or nested; a kernel takes plain tensors")
        if not tensor.is_cuda and not tensor.is_cpu:
            raise Error(f"'{name}' is on {tensor.device}; a kernel runs on CUDA or on the CPU")
        return Layout(
            tensors.get_type(name, tensor),
            tensor.itemsize,
            tuple(tensor.shape),
            tuple(stride * tensor.itemsize for stride in tensor.stride()),
            tensor.data_ptr() % ALIGNMENT,
            str(tensor.device),
        )

    def get_key(self, values: Sequence[Any]) -> list[object] | None:
        key: list[object] = []
        try:
            for value in values:
                kind = type(value)
                if kind in _NUMBERS:
                    key.append(kind)
                else:
                    key += value.shape, value.stride(), value.dtype, value.device
                    key.append(value.data_ptr() % ALIGNMENT)
        except (AttributeError, RuntimeError):
            return None
        return key

    def make_allocator(
        self, like: Tensor, dtype: str, shape: Sequence[int], strides: Sequence[int]
    ) -> Callable[[], Tensor]:
        element = getattr(torch, FRAMEWORK_NAMES[dtype])
        return functools.partial(
            torch.empty_strided, shape, strides, dtype=element, device=like.device
        )

    def convert(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.to(getattr(torch, FRAMEWORK_NAMES[dtype]))

    def to_host(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu", copy=True)

    def name_device(self, tensor: Tensor) -> str:
        return str(torch.cuda.get_device_name(tensor.device)) if tensor.is_cuda else ""

    def expose_device(self, tensor: Tensor) -> dict[str, str]:
        if not tensor.is_cuda:
            return {}
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        index = tensor.device.index
        return {"CUDA_VISIBLE_DEVICES": visible.split(",")[index] if visible else str(index)}

    def open_device(self, tensor: Tensor) -> Device:
        if tensor.is_cpu:
            return Interpreter()
        get_stream = functools.partial(torch._C._cuda_getCurrentRawStream, tensor.device.index)
        return Gpu(get_stream, torch_operator.get_target(tensor))

    def get_target(self, tensor: Tensor) -> str:
        return torch_operator.get_target(tensor)

    def get_default_target(self) -> str:
        return torch_operator.name_gpu(0)

    def call(self, call: Call) -> list[Tensor] | None:
        has_transform = is_transformed()
        is_seen, is_learning, is_plain = has_transform or is_watched(), False, not call.written
        has_tensor = False
        for value in call.values:
            if isinstance(value, torch.Tensor):
                has_tensor = True
                is_seen = is_seen or is_special(value)
                is_learning = is_learning or value.requires_grad
            elif type(value) not in _NUMBERS:
                is_plain = False
        if not has_tensor or not (is_seen or (is_learning and torch.is_grad_enabled())):
            return None
        if is_seen and any(torch_sharding.is_distributed(value) for value in call.values):
            return torch_sharding.call_sharded(call)
        saving = with_saving(call)
        if has_transform:
            outputs = torch_autograd.call_transformed(saving)
        elif is_seen or not is_plain:
            outputs = torch_operator.call(saving)
        else:
            outputs = list(torch_autograd.Eager.apply(saving, *saving.values))
        if saving is call:
            return outputs
        return outputs[: len(torch_operator.list_outputs(call.program.key))]

    def repeat(
        self, function: Callable[..., Any], grows: bool, inputs: Any, named: dict[str, Any]
    ) -> Any:
        if is_watched() or is_transformed():
            return function(*inputs, **named)
        return torch_shortcut.repeat(function, grows, inputs, named)

    def is_compiling(self) -> bool:
        return bool(torch.compiler.is_compiling())

    def can_write(self, values: Sequence[Any]) -> bool:
        if is_transformed() or torch_operator.is_jit_tracing():
            return False
        learned = [each for each in values if isinstance(each, torch.Tensor) and each.requires_grad]
        return not (learned and torch.is_grad_enabled())

    def mark_written(self, tensor: Tensor) -> None:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)

    def autocast(self, *tensors: Tensor) -> Sequence[Tensor]:
        kind = "cuda" if tensors[0].is_cuda else "cpu"
        if not torch.is_autocast_enabled(kind):
            return tensors
        dtype = torch.get_autocast_dtype(kind)
        return [each.to(dtype) if each.dtype in _AUTOCAST_TYPES else each for each in tensors]

    def is_surely(self, condition: Any) -> bool:
        # torch.jit.trace passes sizes as tensors, and would keep the answer for all sizes.
        if isinstance(condition, torch.Tensor):
            return False
        if not torch.compiler.is_compiling() and type(condition) is bool:
            return condition
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return bool(statically_known_true(condition))

    def start_alike(self, first: Tensor, second: Tensor) -> bool:
        # A traced tensor has no address to tell by, and each of two needs its own gradient.
        if is_watched() or are_transforms_active() or type(second) is not torch.Tensor:
            return False
        return bool(
            not is_special(first)
            and first.data_ptr() == second.data_ptr()
            and first.stride() == second.stride()
            and not is_special(second)
            and not (torch.is_grad_enabled() and (first.requires_grad or second.requires_grad))
        )


tensors.frameworks.insert(0, PyTorch())
