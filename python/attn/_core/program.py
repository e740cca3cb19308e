"""One source and its binaries: each is compiled when first called, for one set of parameters."""

import base64
import dataclasses
import functools
import json
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from . import cache, debugging, native
from .binary import Binary
from .devices import Device
from .errors import CompileWarning, Error, warn
from .gradient import Gradient, Part, find_gradient
from .native import Stage
from .plan import Plan
from .source import Source, name_variant
from .tensors import Tensor, find_framework, frameworks, get_type, type_name

MAX_PLANS = 1024
# Ends a setting that is no parameter: "o.like": "q" gives the output o the stride order of q.
LIKE = ".like"
# And "o.fill": 0 gives that value to whatever the kernel does not write of a new o.
FILL = ".fill"
# Among the settings, it says that later kernels write the rest of the outputs.
UNFINISHED = ".unfinished"
# Each kernel for such a chip gets this remark.
_OF_CHIP = re.compile(r"^remark: attn has no code of its own for .*\n", re.MULTILINE)
_said: set[str] = set()
_TUNED = "<tuned>"


@dataclasses.dataclass(slots=True)
class Call:
    program: "Program"
    names: tuple[str, ...]
    values: Sequence[Any]
    # Compile-time parameters, as source text or as plain Python values.
    settings: Mapping[str, object]
    # Those of `names` that are outputs.
    written: tuple[str, ...] = ()

    def dispatch(self) -> list[Tensor]:
        for framework in frameworks:
            outputs = framework.call(self)
            if outputs is not None:
                return outputs
        return self.program.run(self.names, self.values, self.settings)


class Signature(NamedTuple):
    parameters: list[str]
    # For each input: its name, then the names in its type and its extents.
    inputs: list[list[str]]
    outputs: list[str]
    # The inputs whose default is None.
    optional: list[str]
    # As the source spells it.
    text: str = ""
    # Whether a gradient can be derived.
    is_open: bool = True


def spell(value: object) -> str:
    """A compile-time parameter's value as source text."""
    return value if isinstance(value, str) else type_name(value) or str(value)


def find_device(arguments: Mapping[str, Any]) -> Device:
    first: tuple[str, str, Device] | None = None
    for name, value in arguments.items():
        if framework := find_framework(value):
            place = framework.get_layout(name, value).device
            first = first or (name, place, framework.open_device(value))
            if place != first[1]:
                raise Error(f"'{name}' is on {place}, but '{first[0]}' is on {first[1]}")
    if first is None:
        raise Error("pass at least one tensor, which says where to run")
    return first[2]


def _say_once(remark: re.Match[str]) -> str:
    is_new = remark[0] not in _said
    _said.add(remark[0])
    return remark[0] * is_new


def _spell_out_chips(request: dict[str, Any]) -> dict[str, Any]:
    """So that a call on a GPU finds what was compiled for that GPU in advance."""
    if request["path"].endswith(".mlir"):
        return request
    arch, device = request["arch"].removesuffix("a"), request["device"]
    return {**request, "arch": arch or device or "sm_90", "device": device or arch or "sm_90"}


def _get_key(name: str, value: object) -> object:
    framework = find_framework(value)
    return framework.get_layout(name, value) if framework else type(value)


class Program:
    def __init__(self, source: Source) -> None:
        self.source, self.key = source, source.encode()
        self.binaries: dict[object, Binary] = {}
        self.plans: dict[object, Plan] = {}
        # One for each variant, so that they compile side by side.
        self._locks: dict[object, threading.Lock] = {}

    @functools.cached_property
    def signature(self) -> Signature:
        if self.source.cubin or self.source.path.endswith(".mlir"):
            binary = self.get_binary({}, Stage.DESCRIPTION)
            inputs = [[name, ""] for name in binary.arguments if name not in binary.outputs]
            text = binary.description.get("program", "")
            is_open = "attn.forall" in text and "attn.program " not in text
            return Signature([], inputs, binary.results, [], "", is_open)
        result = native.run_compiler(dataclasses.asdict(self.source), Stage.SIGNATURE)
        return Signature(**json.loads(result["output"]))

    def infer_defines(
        self, arguments: Mapping[str, Any], settings: Mapping[str, object]
    ) -> dict[str, str]:
        """The arguments' types and shapes give the parameters that are not set."""
        defines = {name: spell(value) for name, value in settings.items() if "." not in name}
        defines = self.source.defines | defines
        defines |= {name: "True" for name in self.signature.optional if name in arguments}
        for name, dtype, *extents in self.signature.inputs:
            tensor = arguments.get(name)
            if tensor is None or not find_framework(tensor):
                continue
            # A tensor of another rank says nothing, and the runtime will refuse it by name.
            sizes = zip(extents, tensor.shape, strict=True) if len(extents) == tensor.ndim else ()
            for parameter, value in [(dtype, get_type(name, tensor)), *sizes]:
                if parameter in self.signature.parameters and parameter not in defines:
                    defines[parameter] = value if parameter == dtype else str(int(value))
        return defines

    def get_binary(
        self,
        defines: Mapping[str, str],
        stage: Stage,
        target: str = "",
        gradient: Gradient | None = None,
    ) -> Binary:
        is_given = self.source.cubin and not gradient
        chips = target, native.get_default_arch()
        key = None if is_given else (stage, chips, gradient, *sorted(defines.items()))
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self.binaries:
                self.binaries[key] = self._compile(defines, stage, target, gradient)
                self.binaries[key].origin = defines, stage, target
            return self.binaries[key]

    def make_request(
        self, defines: Mapping[str, str], target: str, gradient: Gradient | None = None
    ) -> dict[str, object]:
        source, arch = self.source, self.source.arch or native.get_default_arch()
        if source.cubin:
            description = self.get_binary({}, Stage.DESCRIPTION).description
            if not description.get("program"):
                raise Error("this cubin carries no program; load its source")
            source = Source("<cubin>.mlir", description["program"])
            arch = description.get("architecture", "sm_90a")
        request = {**dataclasses.asdict(source), "defines": defines, "arch": arch, "device": target}
        tunings = request.pop("tunings")
        for each in (None, gradient):
            if tuning := tunings.get(name_variant(defines, target, each)):
                request.update(tuning=_TUNED, files={**source.files, _TUNED: tuning})
        return {**request, "gradient": gradient._asdict()} if gradient else request

    def explain(self, defines: Mapping[str, str], target: str, gradient: Gradient | None) -> str:
        result = native.run_compiler(
            self.make_request(defines, target, gradient), Stage.EXPLANATION
        )
        return (result["diagnostics"] + result["output"]).decode(errors="replace")

    def _compile(
        self, defines: Mapping[str, str], stage: Stage, target: str, gradient: Gradient | None
    ) -> Binary:
        if self.source.cubin and not gradient:
            return Binary(cubin=base64.b64decode(self.source.cubin))
        request = self.make_request(defines, target, gradient)

        def build() -> tuple[bytes, bytes]:
            result = native.run_compiler(request, stage)
            return result["output"], result["diagnostics"]

        if stage == Stage.CUBIN:
            cubin, diagnostics = cache.get(_spell_out_chips(request), build)
            binary = Binary(cubin=cubin)
        else:
            result = native.run_compiler(request, stage)
            binary, diagnostics = Binary(description=result["description"]), result["diagnostics"]
            binary.text = result["output"]
        if said := _OF_CHIP.sub(_say_once, diagnostics.decode(errors="replace")):
            warn(said, CompileWarning)
        return binary

    def run(
        self, names: tuple[str, ...], values: Sequence[Any], settings: Mapping[str, object]
    ) -> list[Tensor]:
        """Launches, unseen by any framework."""
        return self.get_plan(names, values, settings)(values)

    def get_plan(
        self, names: tuple[str, ...], values: Sequence[Any], settings: Mapping[str, object]
    ) -> Plan | debugging.WatchedPlan:
        layouts = frameworks[0].get_key(values) if frameworks else None
        if layouts is None:
            layouts = [_get_key(*argument) for argument in zip(names, values, strict=True)]
        plan = self.plans.get(key := (names, *settings.items(), *layouts))
        if plan is None:
            arguments = dict(zip(names, values, strict=True))
            device = find_device(arguments)
            defines = self.infer_defines(arguments, settings)
            binary = self.get_binary(defines, device.stage, device.target, find_gradient(settings))
            plan = Plan(binary, device, arguments, get_orders(settings), _get_fills(settings))
            if len(self.plans) >= MAX_PLANS:
                self.plans.clear()
            if not binary.has_sizes_from_scalars():
                self.plans[key] = plan
        if debugging.detecting:
            gradient = find_gradient(settings)
            is_backward = gradient is not None and gradient.part != Part.FORWARD
            return debugging.WatchedPlan(
                plan, names, self.source, is_backward, UNFINISHED not in settings
            )
        return plan


def get_orders(settings: Mapping[str, object]) -> dict[str, str]:
    return {key.removesuffix(LIKE): str(like) for key, like in settings.items() if LIKE in key}


def _get_fills(settings: Mapping[str, object]) -> dict[str, float]:
    return {key.removesuffix(FILL): float(str(x)) for key, x in settings.items() if FILL in key}


# Programs live as long as the process, since a CUDA graph or a compiled PyTorch graph may
# launch one at any later time.
programs: dict[str, Program] = {}


def get_program(source: Source) -> Program:
    program = Program(source)
    return programs.setdefault(program.key, program)


def find_program(key: str) -> Program:
    return programs.get(key) or programs.setdefault(key, get_program(Source.decode(key)))
