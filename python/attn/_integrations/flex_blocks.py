"""What a BlockMask adds to the kernel: a table of its blocks, and tiles that stay within them."""

from typing import Any, NamedTuple

import torch

from .._core.devices import Interpreter
from .._core.errors import Error, warn
from .._core.native import PACKAGE, Stage
from .._core.program import get_program
from .._core.source import Source
from .._functions import shipped

_PATH = "kernels/flex_table.attn"
_TABLE = get_program(Source(f"attn/{_PATH}", (PACKAGE / _PATH).read_text("utf-8")))
_LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
_ALIASES = {name: f"block_mask.{name}" for name in _LISTS}
# PyTorch's own mask for no mask has one block of this size.
_ENDLESS = 1 << 30
_LARGEST_TILE, _SMALLEST_QUICK_TILE = 128, 16


class Tiling(NamedTuple):
    """The sizes of the blocks, and the arguments of `tiles` that keep each tile within one."""

    height: int
    width: int
    rows: str = ""
    cols: str = ""
    # Whether the source itself must skip blocks.
    branches: bool = False


def check_block_mask(mask: Any, query: torch.Tensor, key: torch.Tensor) -> None:
    scores = [*query.shape[:3], key.shape[2]]
    outer = [1, 1, *mask.kv_indices.shape[:-2]][-2:]
    fits = mask.kv_indices.ndim <= 4
    for size, needed in zip(outer, scores[:2], strict=True):
        fits = fits and (size == 1 or size >= needed)
    for size, needed, block in zip(mask.seq_lengths, scores[2:], mask.BLOCK_SIZE, strict=True):
        # Some versions of _adjust round the lengths up to whole blocks.
        fits = fits and (size == needed or size == -(-needed // block) * block or block >= _ENDLESS)
    if not fits:
        raise Error(f"'block_mask' was made for {[*mask.shape]}, but the scores are {scores}")
    if isinstance(query, torch.Tensor) and mask.kv_indices.device != query.device:
        raise Error(f"'block_mask' is on {mask.kv_indices.device}, but 'query' on {query.device}")


def build_table(mask: Any) -> torch.Tensor:
    """It is built for each call: a graph's replay or another stream leaves no sign in the lists."""
    count = -(-mask.seq_lengths[1] // mask.BLOCK_SIZE[1])
    arguments = {"columns": mask.kv_indices.new_empty(count, dtype=torch.int32)}
    for name, rank in zip(_LISTS, (3, 4, 3, 4), strict=True):
        if (tensor := getattr(mask, name)) is not None:
            tensor = tensor if tensor.ndim >= rank else tensor[(None,) * (rank - tensor.ndim)]
            arguments[name] = tensor if tensor.dtype == torch.int32 else tensor.int()
    return shipped.run(_TABLE, arguments, {}, _ALIASES)[0]


def _find_divisor(size: int, most: int) -> int:
    return next(each for each in range(min(size, most), 0, -1) if size % each == 0)


def choose_tiling(sizes: Any, query: Any, value: Any) -> Tiling:
    """A tile that reached into a block that is not listed would read it, and 0 × NaN is NaN.

    A pinned size also binds the backward pass, which wants other tiles. So blocks of 128 leave the
    sizes open, among those that divide them.
    """
    height, width = map(int, sizes)
    keys, values, is_half = 128, 128, True
    if query is not None:
        keys, values, is_half = int(query.shape[3]), int(value.shape[3]), query.itemsize == 2
        # The interpreter runs every block, whatever its mask.
        if getattr(query, "is_cpu", True) and Interpreter.stage == Stage.DESCRIPTION:
            rows, cols = [_find_divisor(size, _LARGEST_TILE) for size in (height, width)]
            return Tiling(height, width, f", size={rows}", f", size={cols}", branches=True)
    if height % _LARGEST_TILE or width % _LARGEST_TILE:
        rows = _find_divisor(height, 64)
        cols = _find_divisor(width, 64 if is_half and keys + values <= 512 else 32)
        if min(rows, cols) < _SMALLEST_QUICK_TILE:
            warn(
                f"'block_mask' has blocks of {height} x {width}, so it runs in tiles of "
                f"{rows} x {cols}, which is slow; use multiples of 64"
            )
        return Tiling(height, width, f", size={rows}", f", size={cols}")
    return Tiling(height, width, f", divides={height}", f", divides={width}")
