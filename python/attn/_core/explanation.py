"""The text of `explain`, which a notebook shows with a picture of each loop's blocks."""

import html
import json
from collections.abc import Callable, Mapping
from typing import Any

from . import native
from .binary import Binary
from .devices import Interpreter
from .errors import Error
from .plan import Plan
from .tensors import copy_to_host

_COLOURS = {"skipped": "#e8e8e8", "masked": "#f2a33c", "whole": "#2a6fb0"}
_PIXELS = 360


class _Mapper(Interpreter):
    blocks = b"[]"

    def run(self, binary: Binary, packed: bytes, count: int) -> None:
        map_blocks = native.library().attnMapBlocks
        said = native.call_long(map_blocks, binary.handle, packed, count, patience=None)
        self.blocks = said.get("blocks", b"[]")


def _draw_loop(line: str, blocks: set[tuple[int, ...]]) -> str:
    height, width = (max(block[i] for block in blocks) for i in (1, 3))
    shapes = [f'<rect width="{width}" height="{height}" fill="{_COLOURS["skipped"]}"/>']
    for kind in ("whole", "masked"):
        outline = "".join(
            f"M{left} {top}H{right}V{bottom}H{left}z"
            for top, bottom, left, right, is_whole in sorted(blocks)
            if is_whole == (kind == "whole")
        )
        border = 'stroke="white" stroke-width="0.4" vector-effect="non-scaling-stroke"'
        shapes.append(f'<path class="{kind}" d="{outline}" fill="{_COLOURS[kind]}" {border}/>')
    areas = {"masked": 0, "whole": 0}
    for top, bottom, left, right, is_whole in blocks:
        areas["whole" if is_whole else "masked"] += (bottom - top) * (right - left)
    areas["skipped"] = max(height * width - sum(areas.values()), 0)
    legend = ", ".join(
        f'<span style="color:{colour}">&#9632;</span> {kind} {areas[kind] / (height * width):.0%}'
        for kind, colour in _COLOURS.items()
    )
    pixels = min(max(_PIXELS * height // width, 40), 2 * _PIXELS)
    return (
        f"<p>{html.escape(line)}{height} rows by {width} columns: {legend}</p>"
        f'<svg width="{_PIXELS}" height="{pixels}" viewBox="0 0 {width} {height}" '
        f'preserveAspectRatio="none">{"".join(shapes)}</svg>'
    )


def draw_blocks(binary: Binary, arguments: Mapping[str, Any]) -> str:
    mapper, host = _Mapper(), copy_to_host(arguments)
    Plan(binary, mapper, host, {}, {})([*host.values()])
    loops: dict[str, set[tuple[int, ...]]] = {}
    for line, *block in json.loads(mapper.blocks):
        if block[0] < block[1] and block[2] < block[3]:
            loops.setdefault(line, set()).add(tuple(block))
    return "".join(_draw_loop(*loop) for loop in loops.items())


class Explanation(str):
    """Drawing takes time, so it waits until the picture is shown."""

    draw: Callable[[], str] | str = ""

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str.__str__(self),)

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(self)

    def _repr_html_(self) -> str:
        try:
            # This also lets go of the tensors.
            self.draw = self.draw() if callable(self.draw) else self.draw
        except Error as error:
            self.draw = f"<p>The blocks cannot be drawn: {html.escape(str(error))}</p>"
        return f"{self.draw}<pre>{html.escape(self)}</pre>"
