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
SHARE = _ship("share", "share")
WIDE = _ship("wide", "wide")
MERGE = _ship("merge", "merge")
APPEND = _ship("append", "append")
ROTATE = _ship("append", "rotate")
SPARSE = _ship("sparse", "sparse")
TOP = _ship("top", "top")
CHUNKED = _ship("linear", "chunked")
STEPWISE = _ship("linear", "stepwise")

# The programs whose results for one sequence, or for one key head, depend on no other. Each set
# has the names of the sizes that count those.
SEPARABLE = {each.key for each in (ATTENTION, PREPARED, VARLEN, CACHED, DECODE, FEW, SHARE, WIDE)}
BATCH_SIZES = frozenset(["B", "P", "A", "M0", "B0", "Q0", "K0", "V0"])
HEAD_SIZES = frozenset(["H", "G", "M1", "B1", "Q1", "K1", "V1"])
# For the query heads of a lone key head, which a split kernel has as its rows.
ROW_SIZES = frozenset(["R", "H", "M2", "B2", "Q1"])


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
