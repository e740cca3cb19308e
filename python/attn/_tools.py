"""The wheel's commands, which hand over to the programs inside it."""

import os
import sys

from ._core import native


def _run(tool: str) -> None:
    native.use_packaged_tools()
    os.execv(native.NATIVE / "bin" / tool, [tool, *sys.argv[1:]])


def opt() -> None:
    _run("attn-opt")


def translate() -> None:
    _run("attn-translate")


def run() -> None:
    _run("attn-run")
