"""Kernels: compiled when first called, once for each setting of their parameters."""

import functools
import hashlib
import json
import os
import sys
import threading
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import _cache, _native, _plan, _tensors
from ._native import Binary, CompileWarning, Error, Stage
from ._tensors import Tensor

MAX_PLANS = 1024
Schedule = str | Mapping[str, int] | None
PathLike = str | os.PathLike[str]

# Kernels by their contents. They live as long as the process, since a CUDA
# graph or a compiled PyTorch graph may launch one at any later time.
registry: dict[str, "Kernel"] = {}


def spell(value: object) -> str:
    """A compile-time parameter's value as source text."""
    return value if isinstance(value, str) else _tensors.type_name(value) or str(value)


def _read(path: PathLike) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None


class Kernel:
    """A kernel to call on tensors. `attn.load` and `attn.compile` make one."""

    def __init__(
        self, request: dict[str, Any], defines: Mapping[str, object], cubin: bytes | None = None
    ) -> None:
        self._request = request
        self._defines = {name: spell(value) for name, value in defines.items()}
        self._fixed = None if cubin is None else Binary(cubin=cubin)
        self._binaries: dict[str, Binary] = {}
        self._plans: dict[object, _plan.Plan] = {}
        self._lock = threading.Lock()
        self._parameters: list[str] = []
        self._imports: list[str] = []
        if self._fixed or request["path"].endswith(".mlir"):
            binary = self._fixed or self._compile({}, Stage.DESCRIPTION)
            self._inputs = [[name, ""] for name in binary.arguments if name not in binary.outputs]
        else:
            result = _native.run_compiler({**request, "defines": {}}, Stage.SIGNATURE)
            signature = json.loads(result["output"])
            self._parameters, self._inputs = signature["parameters"], signature["inputs"]
            self._imports = [os.fsdecode(path) for path in result["imports"].split(b"\0") if path]
        for name in self._defines:
            if name not in self._parameters:
                raise Error(f"this kernel has no parameter '{name}'; it has {self._parameters}")
        self._names = tuple(name for name, *_ in self._inputs)
        contents = json.dumps([self._identify(), self._defines], sort_keys=True).encode()
        self._key = hashlib.sha256(contents + (cubin or b"")).hexdigest()

    def _identify(self) -> list[object]:
        files = [path for path in (*self._imports, self._request.get("tuning")) if path]
        return [self._request, [hashlib.sha256(_read(path)).hexdigest() for path in files]]

    def _compile(self, defines: Mapping[str, str], stage: Stage) -> Binary:
        request = {**self._request, "defines": defines}
        if stage != Stage.CUBIN:
            result = _native.run_compiler(request, stage)
            binary = Binary(description=result["description"])
            binary.llvm_ir = result["output"]
            return binary

        def build() -> tuple[bytes, bytes]:
            result = _native.run_compiler(request, stage)
            return result["output"], result["diagnostics"]

        cubin, diagnostics = _cache.get([self._identify(), defines], build)
        if diagnostics:
            warnings.warn(diagnostics.decode(errors="replace"), CompileWarning, stacklevel=2)
        return Binary(cubin=cubin)

    def _get_binary(self, arguments: Mapping[str, Any], defines: Mapping[str, object]) -> Binary:
        """The variant for these arguments, whose types and shapes give the unset parameters."""
        if self._fixed:
            return self._fixed
        settings = {**self._defines, **{name: spell(value) for name, value in defines.items()}}
        for name, dtype, *extents in self._inputs:
            tensor = arguments.get(name)
            if tensor is None or not _tensors.is_array(tensor):
                continue
            if not _tensors.type_name(tensor.dtype):
                _tensors.Layout(name, tensor)
            # A tensor of another rank says nothing, and the runtime will refuse it by name.
            sizes = zip(extents, tensor.shape, strict=True) if len(extents) == tensor.ndim else ()
            for parameter, value in [(dtype, tensor.dtype), *sizes]:
                if parameter in self._parameters:
                    settings.setdefault(
                        parameter, spell(value if parameter == dtype else int(value))
                    )
        is_on_gpu = any(getattr(value, "is_cuda", False) for value in arguments.values())
        stage = (
            Stage.CUBIN
            if is_on_gpu
            else Stage.DESCRIPTION
            if _plan.emulator_seed is None
            else Stage.LLVM
        )
        key = json.dumps([stage, settings], sort_keys=True)
        with self._lock:
            if key not in self._binaries:
                self._binaries[key] = self._compile(settings, stage)
            return self._binaries[key]

    def _run(
        self, names: tuple[str, ...], values: Sequence[Any], defines: Mapping[str, object]
    ) -> list[Tensor]:
        torch = sys.modules.get("torch")
        tensor_type = torch.Tensor if torch else ()
        key: list[object] = [names, _plan.emulator_seed is None, *defines.items()]
        for name, value in zip(names, values, strict=True):
            if isinstance(value, tensor_type):
                key += value.shape, value.stride(), value.dtype, value.device, value.data_ptr() & 15
            elif _tensors.is_array(value):
                key += vars(_tensors.Layout(name, value)).values()
            else:
                key.append(type(value))
        plan = self._plans.get(layouts := tuple(key))
        if plan is None:
            arguments = dict(zip(names, values, strict=True))
            if len(arguments) < len(names):
                raise Error(
                    f"'{next(name for name in names if names.count(name) > 1)}' is given twice"
                )
            plan = _plan.Plan(self._get_binary(arguments, defines), arguments)
            if len(self._plans) >= MAX_PLANS:
                self._plans.clear()
            # A shape that is derived from a scalar can change while all layouts stay.
            if not plan.derives_shapes or all(map(_tensors.is_array, values)):
                self._plans[layouts] = plan
        return plan(values)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        """Runs the kernel and returns its outputs, or its one output.

        Keywords name inputs, compile-time parameters, or outputs to write in place of new tensors.
        """
        if len(inputs) > len(self._names):
            raise Error(f"this kernel takes {len(self._names)} inputs, not {len(inputs)}")
        defines = {name: named.pop(name) for name in self._parameters if name in named}
        values = [_tensors.adopt(value) for value in (*inputs, *named.values())]
        names = (*self._names[: len(inputs)], *named)
        # None leaves an input to its default.
        given = [i for i, value in enumerate(values) if value is not None]
        if len(given) < len(values):
            names, values = tuple(names[i] for i in given), [values[i] for i in given]
        outputs = call(self._key, names, values, defines)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _register(kernel: Kernel) -> Kernel:
    return registry.setdefault(kernel._key, kernel)


def _from_source(
    path: str,
    text: str,
    kernel: str | None,
    schedule: Schedule,
    tuning: PathLike | None,
    defines: Mapping[str, object],
) -> Kernel:
    if isinstance(schedule, Mapping):
        schedule = ",".join(f"{name}={value:d}" for name, value in schedule.items())
    request = {
        "path": path if path == "<string>" else os.path.abspath(path),
        "text": text,
        "kernel": kernel or "",
        "schedule": schedule or "",
        "tuning": os.path.abspath(tuning) if tuning else "",
    }
    return _register(Kernel(request, defines))


def load(
    path: PathLike,
    /,
    *,
    kernel: str | None = None,
    schedule: Schedule = None,
    tuning: PathLike | None = None,
    **parameters: object,
) -> Kernel:
    """Loads .attn source, .mlir or a cubin. Other keywords set compile-time parameters."""
    contents = _read(path)
    if not contents.startswith(b"\x7fELF") and not os.fspath(path).endswith(".cubin"):
        if contents.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise _native.CompileError(f"{path} is UTF-16; save it as UTF-8")
        return _from_source(
            os.fspath(path), contents.decode(errors="replace"), kernel, schedule, tuning, parameters
        )
    if kernel or schedule or tuning or parameters:
        raise Error("a cubin is compiled already, so it takes no options; load its source")
    return _register(Kernel({}, {}, contents))


def compile(
    text: str,
    /,
    *,
    kernel: str | None = None,
    schedule: Schedule = None,
    tuning: PathLike | None = None,
    **parameters: object,
) -> Kernel:
    """Like `load`, for source in a string. Its imports come from the current folder."""
    return _from_source("<string>", text, kernel, schedule, tuning, parameters)


@functools.cache
def shipped(file: str, kernel: str) -> Kernel:
    return load(_native.KERNELS / f"{file}.attn", kernel=kernel)


def find(key: str) -> Kernel:
    """The kernel with this key, which for a shipped one is FILE:KERNEL."""
    return registry.get(key) or shipped(*key.split(":"))


def call(
    key: str, names: tuple[str, ...], values: Sequence[Any], defines: Mapping[str, object]
) -> list[Tensor]:
    """Runs a kernel directly, or as an operator where PyTorch must see the call."""
    torch = sys.modules.get("torch")
    is_seen = torch is not None and torch.compiler.is_compiling()
    if torch is not None and torch.is_grad_enabled():
        for value in values:
            is_seen = is_seen or (isinstance(value, torch.Tensor) and value.requires_grad)
    if not is_seen:
        return find(key)._run(names, values, defines)
    from . import _torch

    return _torch.call(key, names, values, defines)
