"""A user's own kernels."""

import base64
import dataclasses
import functools
import json
import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import native
from .binary import WORKSPACE
from .errors import CompileError, Error
from .explanation import Explanation, draw_blocks
from .gradient import DETERMINISTIC, Gradient, Part, get_workspace_bytes
from .program import Call, Program, get_program, spell
from .runner import Report, Runner
from .source import Source
from .tensors import adopt, find_framework
from .tuning import tune

Schedule = str | Mapping[str, int] | None
PathLike = str | os.PathLike[str]
_DIFFERENTIABLE = ("f16", "bf16", "f32")


class Kernel:
    """A kernel to call on tensors. `attn.kernel`, `attn.load` and `attn.compile` make one."""

    def __init__(self, program: Program, deterministic: bool = False) -> None:
        self._program, self._deterministic = program, deterministic
        self._parameters = tuple(program.signature.parameters)
        self._inputs = tuple(name for name, *_ in program.signature.inputs)
        self._outputs = (*program.signature.outputs, WORKSPACE)

    def _refresh(self) -> None:
        """For a kernel whose source may have changed."""

    def __reduce__(self) -> tuple[object, ...]:
        self._refresh()
        return _open, (self._program.source, self._deterministic)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        """Runs the kernel and returns its outputs, or its one output.

        Keywords name inputs, compile-time parameters, or outputs to write in place of new tensors.
        """
        given, settings = self._bind(inputs, named)
        written = tuple([name for name in self._outputs if name in given])
        outputs = Call(self._program, tuple(given), [*given.values()], settings, written).dispatch()
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _bind(
        self, inputs: Sequence[Any], named: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, str]]:
        self._refresh()
        if len(inputs) > len(self._inputs):
            raise Error(f"this kernel takes {len(self._inputs)} inputs, not {len(inputs)}")
        settings = {name: spell(named.pop(name)) for name in self._parameters if name in named}
        if self._deterministic:
            settings[DETERMINISTIC] = "True"
        # None leaves an input to its default.
        given = {
            name: adopt(name, value)
            for name, value in zip(self._inputs, inputs, strict=False)
            if value is not None
        }
        for name, value in named.items():
            if value is None:
                continue
            if name in given:
                raise Error(f"'{name}' is given twice")
            given[name] = adopt(name, value)
        return given, settings

    def _choose_variant(
        self, inputs: Sequence[Any], named: dict[str, Any]
    ) -> tuple[dict[str, str], str, dict[str, Any]]:
        """Its parameters, the kind of the tensors' GPU, and its arguments by name."""
        given, settings = self._bind(inputs, named)
        target = ""
        for name, value in given.items():
            if name not in self._inputs + self._outputs:
                raise Error(f"this kernel has no argument or parameter '{name}'")
            if framework := find_framework(value):
                target = target or framework.get_target(value)
        return self._program.infer_defines(given, settings), target, given

    def _choose_parts(
        self, inputs: Sequence[Any], named: dict[str, Any], is_check: bool = False
    ) -> tuple[dict[str, str], str, dict[str, Any], dict[str, Gradient | None]]:
        """The same, and which passes are meant."""
        is_own = "backward" in self._parameters + self._inputs + self._outputs
        backward = None if is_own else named.pop("backward", None)
        if not isinstance(backward, bool | None):
            raise Error(f"'backward' must be True or False, not {backward!r}")
        defines, target, given = self._choose_variant(inputs, named)
        learned = [x for x in self._inputs if getattr(given.get(x), "requires_grad", False)]
        parts: dict[str, Gradient | None] = {"forward": None}
        if backward is False or not (backward or learned or is_check):
            return defines, target, given, parts
        binary = self._program.get_binary(defines, native.Stage.DESCRIPTION, target)
        floats = [x for x, about in binary.arguments.items() if about["type"] in _DIFFERENTIABLE]
        floats = [name for name in floats if binary.arguments[name]["shape"]]
        wanted = [name for name in learned or self._inputs if name in floats]
        outputs = [name for name in binary.results if name in floats]
        is_updating = any(about.get("updated") for about in binary.arguments.values())
        if wanted and outputs and not is_updating and self._program.signature.is_open:
            # A loss mostly reads the first output alone, and a gradient for all takes longer.
            outputs = outputs if is_check else outputs[:1]
            workspace = get_workspace_bytes()
            own = Gradient(
                Part.WHOLE, tuple(wanted), tuple(outputs), self._deterministic, workspace
            )
            parts["backward"] = own
        elif backward:
            raise Error("this kernel has no backward pass for these arguments")
        return defines, target, given, parts

    @property
    def source(self) -> str:
        """The text that it was made from. For a cubin, that is the IR which it carries."""
        self._refresh()
        program = self._program
        if not program.source.cubin:
            return program.source.text
        return str(program.get_binary({}, native.Stage.DESCRIPTION).description.get("program", ""))

    @property
    def signature(self) -> str:
        """Its name, parameters, inputs and outputs, in the language's own syntax."""
        self._refresh()
        if self._program.signature.text:
            return self._program.signature.text
        return self._program.get_binary({}, native.Stage.DESCRIPTION).spell_signature()

    def __repr__(self) -> str:
        return f"<attn.Kernel {self.signature}>"

    def compile(self, *inputs: Any, **named: Any) -> bytes:
        """The cubin that a call with these arguments would run, which also goes into the cache.

        It needs no GPU. Tensors may lie anywhere, and parameters may stand in for them.
        """
        defines, target, _ = self._choose_variant(inputs, named)
        return self._program.get_binary(defines, native.Stage.CUBIN, target).text

    def explain(self, *inputs: Any, **named: Any) -> str:
        """What `attn-translate --explain` says, for the arguments that `compile` takes.

        It covers the backward pass if an input requires a gradient, or with `backward=True`. A
        notebook also draws which blocks the kernel skips, masks or leaves whole.
        """
        defines, target, given, parts = self._choose_parts(inputs, named)
        program = self._program
        text = Explanation(program.explain(defines, target, parts.get("backward")))
        if any(map(find_framework, given.values())):
            describe = functools.partial(program.get_binary, defines, native.Stage.DESCRIPTION)
            text.draw = lambda: draw_blocks(describe(target), given)
        return text

    def check(self, *inputs: Any, **named: Any) -> Report:
        """Does what `attn-run --check` does, on these arguments, and raises an error if it fails.

        Unless `backward=False`, it also checks the gradients of the inputs that require one, or
        else of all that hold floats.
        """
        defines, _, given, parts = self._choose_parts(inputs, named, is_check=True)
        with Runner(self._program, defines, given).opened() as runner:
            return Report({part: runner.check(gradient) for part, gradient in parts.items()})

    def benchmark(self, *inputs: Any, **named: Any) -> Report:
        """Times the kernel on these arguments, and its backward pass as `explain` covers that."""
        defines, _, given, parts = self._choose_parts(inputs, named)
        runner = Runner(self._program, defines, given)
        runner.require_gpu("benchmark")
        with runner.opened():
            return Report({part: runner.time(gradient) for part, gradient in parts.items()})

    def tune(self, *inputs: Any, **named: Any) -> Report:
        """Finds the fastest schedule for these arguments, which later calls like them then use.

        It tunes the backward pass as `explain` covers that. The cache remembers the result, so the
        same search in another process returns at once.
        """
        if self._program.source.cubin:
            raise Error("a cubin is compiled already, so it cannot be tuned; load its source")
        defines, _, given, parts = self._choose_parts(inputs, named)
        self._program, report = tune(self._program, defines, given, parts)
        return report


def _open(source: Source, deterministic: object = None) -> Kernel:
    if not isinstance(deterministic, bool | None):
        raise Error(f"'deterministic' must be True or False, not {deterministic!r}")
    return Kernel(get_program(source), bool(deterministic))


def _get_path(name: str, path: object) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise Error(f"'{name}' must be the name of a file, not {type(path).__name__}")
    return os.fsdecode(path)


def _read(path: str) -> bytes:
    try:
        if Path(path).is_char_device():
            raise Error(f"cannot read {path}: it is not a regular file")
        return Path(path).read_bytes()
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def _spell_schedule(schedule: Schedule) -> str:
    if schedule is None or isinstance(schedule, str):
        return schedule or ""
    try:
        return ",".join(f"{name}={operator.index(value):d}" for name, value in schedule.items())
    except (AttributeError, TypeError):
        raise Error(
            f"'schedule' takes text, or a dict of whole numbers, not {schedule!r}"
        ) from None


def open_text(
    path: str,
    text: str,
    files: Mapping[str, str],
    kernel: str | None,
    schedule: Schedule,
    tuning: PathLike | None,
    deterministic: object,
    arch: object,
    defines: Mapping[str, object],
) -> Kernel:
    if not isinstance(kernel, str | None):
        raise Error(f"'kernel' must be a kernel's name, not {type(kernel).__name__}")
    tuning = os.path.abspath(_get_path("tuning", tuning)) if tuning else ""
    source = Source(path, text, kernel or "", _spell_schedule(schedule), files=dict(files))
    # Files are read now, so that the kernel stays the same if they change or go.
    read = {tuning: _read(tuning)} if tuning else {}
    if not path.endswith(".mlir"):
        result = native.run_compiler(dataclasses.asdict(source), native.Stage.SIGNATURE)
        read |= {x.removeprefix("import "): result[x] for x in result if x.startswith("import ")}
        # A kernel's own parameter of that name comes first.
        parameters = json.loads(result["output"])["parameters"]
        if "deterministic" in parameters and deterministic is not None:
            deterministic, defines = None, {**defines, "deterministic": deterministic}
        if "arch" in parameters and arch is not None:
            arch, defines = None, {**defines, "arch": arch}
    if not isinstance(arch, str | None):
        raise Error(f"'arch' must be a chip's name, such as 'sm_80', not {arch!r}")
    opened = _open(
        dataclasses.replace(
            source,
            tuning=tuning,
            arch=native.check_arch(arch or "", "arch"),
            files={**files, **{path: x.decode(errors="replace") for path, x in read.items()}},
            defines={name: spell(value) for name, value in defines.items()},
        ),
        deterministic,
    )
    for name in defines:
        if name not in opened._parameters:
            raise Error(f"this kernel has no parameter '{name}'; it has {[*opened._parameters]}")
    return opened


def load(
    path: PathLike,
    /,
    *,
    kernel: str | None = None,
    schedule: Schedule = None,
    tuning: PathLike | None = None,
    deterministic: bool | None = None,
    arch: str | None = None,
    **parameters: object,
) -> Kernel:
    """Loads .attn source, .mlir or a cubin. Other keywords set compile-time parameters.

    With `deterministic`, gradients repeat bit for bit. `arch` names the chip whose code to
    generate, which is by default that of the tensors' GPU.
    """
    path = _get_path("path", path)
    contents = _read(path)
    if not contents.startswith(b"\x7fELF") and not path.endswith(".cubin"):
        if contents.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise CompileError(f"{path} is UTF-16; save it as UTF-8")
        text = contents.decode(errors="replace")
        path = os.path.abspath(path)
        return open_text(path, text, {}, kernel, schedule, tuning, deterministic, arch, parameters)
    if kernel or schedule or tuning or arch or parameters:
        raise Error("a cubin is compiled already, so it takes no options; load its source")
    if not contents:
        raise Error(f"{path} is empty")
    return _open(Source(cubin=base64.b64encode(contents).decode()), deterministic)


def compile(
    text: str,
    /,
    *,
    kernel: str | None = None,
    schedule: Schedule = None,
    tuning: PathLike | None = None,
    deterministic: bool | None = None,
    arch: str | None = None,
    **parameters: object,
) -> Kernel:
    """Like `load`, for source in a string. Its imports come from the current folder."""
    if not isinstance(text, str):
        raise Error(f"'text' must be a string of source, not {type(text).__name__}")
    return open_text(
        "<string>", text, {}, kernel, schedule, tuning, deterministic, arch, parameters
    )
