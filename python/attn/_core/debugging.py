"""Finds the source line at which a NaN in a kernel's results arose."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from . import native
from .binary import WORKSPACE, Binary
from .devices import Interpreter
from .errors import Error, warn
from .plan import Plan
from .source import Source
from .tensors import Tensor, copy_to_host, get_framework, get_type

# One entry for each block that is open. Autograd has threads of its own, so all threads share it.
detecting: list[None] = []


@contextlib.contextmanager
def detect_nan() -> Iterator[None]:
    """Within it, a kernel or a gradient that gives a NaN raises an error with the line at fault.

    Each call waits for its results, and one with a NaN runs again on the interpreter.
    """
    detecting.append(None)
    try:
        yield
    finally:
        detecting.pop()


class _Tracer(Interpreter):
    def __init__(self, start: float) -> None:
        self._start, self.origin = start, ""

    def run(self, binary: Binary, packed: bytes, count: int) -> None:
        find = native.library().attnFindNan
        said = native.call_long(find, binary.handle, packed, count, self._start, patience=None)
        self.origin = said.get("origin", b"").decode(errors="replace")


def _locate_nan(name: str, tensor: Tensor) -> float | None:
    """How far through the tensor its first NaN lies, from 0 to 1."""
    if get_type(name, tensor)[0] not in "fbe":
        return None
    framework = get_framework(name, tensor)
    flags = framework.module.isnan(framework.convert(tensor, "f32")).reshape(-1)
    if not flags.any():
        return None
    return int(framework.convert(flags, "u8").argmax()) / len(flags)


def _show_line(origin: str, source: Source) -> str:
    place = re.match(r"(.*?):(\d+):(\d+): ", origin)
    text = {source.path: source.text, **source.files}.get(place[1], "") if place else ""
    lines = re.split(r"\r\n?|\n", text)
    if not place or not text or int(place[2]) > len(lines):
        return ""
    return f"\n{lines[int(place[2]) - 1]}\n{' ' * (int(place[3]) - 1)}^"


class WatchedPlan:
    def __init__(
        self, plan: Plan, names: Sequence[str], source: Source, is_backward: bool, is_last: bool
    ) -> None:
        self.binary, self._plan, self._names = plan.binary, plan, names
        self._source, self._is_backward, self._is_last = source, is_backward, is_last

    def __call__(self, values: Sequence[Any]) -> list[Tensor]:
        given = dict(zip(self._names, values, strict=True))
        updated = {x: given[x] for x in given if self.binary.arguments[x].get("updated")}
        before = copy_to_host(updated)
        outputs = self._plan(values)
        results = zip(self.binary.results, outputs, strict=True)
        places = {name: _locate_nan(name, x) for name, x in results if not name.startswith("attn_")}
        if spoilt := {name: place for name, place in places.items() if place is not None}:
            self._explain(spoilt, given, before)
        return outputs

    def _explain(
        self, spoilt: Mapping[str, float], given: dict[str, Any], before: dict[str, Any]
    ) -> None:
        # The iteration that stores a NaN is likely to lie as far through its loop.
        tracer = _Tracer(min(spoilt.values()))
        host = copy_to_host({x: given[x] for x in given if x != WORKSPACE}) | before
        Plan(self.binary, tracer, host, {}, {})([*host.values()])
        subject = f"'{self.binary.description['name']}'"
        if tracer.origin:
            ending = ", in the backward pass" * self._is_backward
            raise Error(tracer.origin + ending + _show_line(tracer.origin, self._source))
        # Until the last kernel of a call has run, its outputs may hold anything.
        if self._is_last:
            warn(
                f"'{next(iter(spoilt))}' of {subject} holds a NaN, but the interpreter stores "
                "none; either nothing stores to that place, or the GPU's rounding leads to the NaN"
            )
