"""The kernels in ../kernels, and calls to them."""

from collections.abc import Mapping
from typing import Any

from .._core.errors import Error
from .._core.native import PACKAGE
from .._core.program import Call, Program, get_program
from .._core.source import Source
from .._core.tensors import Tensor


def _ship(file: str, kernel: str, schedule: str = "") -> Program:
    # The paths say nothing of this machine, since a saved graph holds them.
    def read(name: str) -> tuple[str, str]:
        return f"attn/kernels/{name}.attn", (PACKAGE / f"kernels/{name}.attn").read_text("utf-8")

    files = dict(map(read, ["options", "packing", "random"]))
    return get_program(Source(*read(file), kernel, schedule, files=files))


ATTENTION = _ship("attention", "attention")
PREPARED = _ship("attention", "attention", "prepare=1")
VARLEN = _ship("varlen", "varlen")
CACHED = _ship("varlen", "cached")
DECODE = _ship("decode", "decode")
FEW = _ship("decode", "few")
WIDE = _ship("wide", "wide")
MERGE = _ship("merge", "merge")
APPEND = _ship("append", "append")
ROTATE = _ship("append", "rotate")
SPARSE = _ship("sparse", "sparse")
TOP = _ship("top", "top")
CHUNKED = _ship("linear", "chunked")
STEPWISE = _ship("linear", "stepwise")


def run(
    program: Program,
    arguments: Mapping[str, Any],
    settings: Mapping[str, object],
    aliases: Mapping[str, str],
    written: tuple[str, ...] = (),
) -> list[Tensor]:
    """Errors name the kernel's arguments by `aliases`, as the caller knows them."""
    try:
        return Call(program, tuple(arguments), [*arguments.values()], settings, written).dispatch()
    except Error as error:
        raise rename(error, aliases) from None


def rename(error: Error, aliases: Mapping[str, str]) -> Error:
    message = str(error)
    for ours, theirs in aliases.items():
        message = message.replace(f"'{ours}'", f"'{theirs}'")
    return type(error)(message)
