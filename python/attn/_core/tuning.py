"""Tunes a variant of a kernel, or finds that the cache remembers its tuning."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from . import cache
from .gradient import Gradient
from .program import Program, get_program
from .runner import Report, Runner
from .source import name_variant
from .tensors import find_framework


def _describe(value: Any) -> object:
    framework = find_framework(value)
    return [list(value.shape), framework.name_device(value)] if framework else str(value)


def _tune_part(
    program: Program,
    defines: Mapping[str, str],
    arguments: Mapping[str, Any],
    gradient: Gradient | None,
) -> tuple[Program, str]:
    runner = Runner(program, defines, arguments)
    runner.require_gpu("tune")
    variant = name_variant(defines, runner.target, gradient)
    # A gradient starts from the tuning of its forward pass, and nothing from one of its own.
    others = {key: text for key, text in program.source.tunings.items() if key != variant}
    source = dataclasses.replace(program.source, tuning="", tunings=others)
    request = get_program(source).make_request(defines, runner.target, gradient)

    def search() -> tuple[bytes, bytes]:
        with runner.opened():
            return runner.tune(request), b""

    # It matters neither where the source lies, nor which lines its messages would show.
    texts = [source.text, *[x for path, x in source.files.items() if path.endswith(".attn")]]
    code = [re.sub(r"(?m)^#line .*\n", "", text) for text in texts]
    shapes = {name: _describe(value) for name, value in arguments.items()}
    key = ["tuning", code, source.kernel, source.schedule, request["arch"], variant, shapes]
    tuning = cache.get(key, search)[0].decode()
    found = json.loads(tuning)
    summary = f"{found['milliseconds']:.4f} ms, against {found['default_milliseconds']:.4f} ms"
    tuned = dataclasses.replace(program.source, tunings={**others, variant: tuning})
    return get_program(tuned), f"{summary} by default, with {found['schedule']}"


def tune(
    program: Program,
    defines: Mapping[str, str],
    arguments: Mapping[str, Any],
    parts: Mapping[str, Gradient | None],
) -> tuple[Program, Report]:
    """The same program with the tunings of these parts."""
    report = Report()
    for part, gradient in parts.items():
        program, report[part] = _tune_part(program, defines, arguments, gradient)
    return program, report
