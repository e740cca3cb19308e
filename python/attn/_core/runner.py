"""Checks, times and tunes a kernel on the caller's tensors, by handing them to attn-run.

A schedule that faults ends CUDA for its whole process, so that is a process of its own.
"""

import codecs
import contextlib
import importlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from base64 import b64decode
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from . import native
from .binary import WORKSPACE
from .errors import Error, warn
from .gradient import Gradient
from .native import Stage
from .program import Program, find_device
from .tensors import find_framework, get_framework, get_type

_PROGRESS = re.compile(r"\r\w+ +\[[# ]*\] \d+/\d+\n?")


class Timing(NamedTuple):
    """The median of 20 launches, each with a flushed L2 cache."""

    milliseconds: float
    tflops: float
    gbps: float

    def __repr__(self) -> str:
        return f"{self.milliseconds:.4f} ms, {self.tflops:.1f} TFLOP/s, {self.gbps:.0f} GB/s"


class Report(dict[str, Any]):
    """What was found for "forward", and maybe for "backward"."""

    def __repr__(self) -> str:
        return "\n".join(f"{part}: {found}" for part, found in self.items())

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(repr(self))


def _follow(process: subprocess.Popen[bytes]) -> str:
    """Passes the progress bar on to wherever sys.stderr is shown, and gives the other messages."""
    said, decode = "", codecs.getincrementaldecoder("utf-8")("replace").decode
    while process.stderr and (chunk := os.read(process.stderr.fileno(), 1 << 16)):
        said += decode(chunk)
        print(*_PROGRESS.findall(said), sep="", end="", file=sys.stderr, flush=True)
        said = _PROGRESS.sub("", said)
    return said


class Runner:
    def __init__(
        self, program: Program, defines: Mapping[str, str], arguments: Mapping[str, Any]
    ) -> None:
        self._program, self._defines, self._arguments = program, defines, arguments
        self.target = find_device(arguments).target
        self._binary = program.get_binary(defines, Stage.DESCRIPTION, self.target)
        self._like = next(each for each in arguments.values() if find_framework(each))
        self._flags: list[str] = []

    def require_gpu(self, method: str) -> None:
        if not self.target:
            raise Error(f"{method}() times the kernel on a GPU, so its tensors must lie on one")

    def _save(self, folder: Path) -> Iterator[str]:
        for name, value in self._arguments.items():
            if name not in self._binary.arguments or name == WORKSPACE:
                continue
            about, framework = self._binary.arguments[name], find_framework(value)
            if framework is None:
                yield f"--arg={name}={value + 0 if about['type'] == 'f32' else int(value)}"
                continue
            if (dtype := get_type(name, value)) != about["type"]:
                raise Error(f"'{name}' must hold {about['type']}, not {dtype}")
            if about["output"] and not about.get("updated"):
                sizes = zip(about["shape"], value.shape, strict=False)
                yield from [f"--shape={x}={size}" for x, size in sizes if str(x).isidentifier()]
                continue
            host = framework.to_host(value)
            # NumPy lacks these types.
            host = framework.convert(host, "f32") if dtype in ("bf16", "e4m3", "e5m2") else host
            importlib.import_module("numpy").save(folder / f"{name}.npy", host)
            yield f"--arg={name}={folder / name}.npy"

    @contextlib.contextmanager
    def opened(self) -> Iterator["Runner"]:
        with tempfile.TemporaryDirectory(prefix="attn-") as folder:
            self._folder = Path(folder)
            self._flags = [*self._save(self._folder)]
            yield self

    def _run(self, request: Mapping[str, object], *flags: str) -> str:
        command = [str(native.NATIVE / "bin/attn-run")]
        command.append("--device=gpu" if self.target else "--device=interpreter")
        if (cubin := self._program.source.cubin) and "gradient" not in request:
            (path := self._folder / "kernel.cubin").write_bytes(b64decode(cubin))
            command.append(str(path))
        else:
            text = json.dumps({**request, "stage": Stage.CUBIN})
            (path := self._folder / "request.json").write_text(text)
            command += [str(path), "--request"]
        with (
            tempfile.TemporaryFile() as output,
            subprocess.Popen(
                [*command, *self._flags, *flags],
                stdout=output,
                stderr=subprocess.PIPE,
                env={**os.environ, **get_framework("", self._like).expose_device(self._like)},
                start_new_session=True,
            ) as process,
        ):
            try:
                said = _follow(process)
            except BaseException:
                # The tuner's children too.
                os.killpg(process.pid, signal.SIGKILL)
                raise
            if process.wait():
                message = re.sub(r"(?m)^error: |; if an input must lie in a range.*", "", said)
                raise Error(message.strip() or f"attn-run ended with status {process.returncode}")
            for line in re.findall(r"(?m)^warning: (.*)", said):
                warn(line)
            output.seek(0)
            return output.read().decode(errors="replace")

    def _report(self, gradient: Gradient | None, *flags: str) -> Any:
        request = self._program.make_request(self._defines, self.target, gradient)
        return json.loads(self._run(request, "--json", *flags))

    def check(self, gradient: Gradient | None) -> str:
        report = self._report(gradient, "--check", "--launches=0")
        difference = report.get("largest_difference")
        ending = "" if difference is None else f", with a largest difference of {difference:.1e}"
        return f"passed against {report['checked']}{ending}"

    def time(self, gradient: Gradient | None) -> Timing:
        report = self._report(gradient)
        return Timing(*[report[field] for field in Timing._fields])

    def tune(self, request: Mapping[str, object]) -> bytes:
        """The contents of a tuning file."""
        self._run(request, "--tune", f"-o={self._folder / 'tuning.json'}")
        return (self._folder / "tuning.json").read_bytes()
