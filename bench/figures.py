"""Prints the JSON reports in a folder as a Markdown page, with a table for each run."""

import argparse
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

INTRODUCTION = """\
Each section is one run of a benchmark suite, by [this method](performance.md#method). Higher is
faster, except in `host`, which gives times. A cell is empty if that kernel cannot run the case, or
is not part of it. Four numbers are batch, heads, length and D, and five have the key heads after
the heads. A pair such as 192/128 is the width of the keys and of the values. The pages on
[performance](performance.md#plain-attention), the [gallery](gallery.md), [serving](serving.md),
[training](training.md#speed), [chips](chips.md#speed) and [other libraries](coming-from.md) explain
each suite's cases and columns.

`python -m bench.figures bench/results > docs/figures.md` writes this page."""


def _write_row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _write_table(unit: str, races: list[dict[str, Any]]) -> Iterator[str]:
    names = list(dict.fromkeys(name for race in races for name in race["results"]))
    yield _write_row([unit, *names])
    yield _write_row(["---"] * (len(names) + 1))
    for race in races:
        speeds = {name: f"{result['speed']:.0f}" for name, result in race["results"].items()}
        title = race["problem"] + ", in CUDA graphs" * race["in_graphs"]
        yield _write_row([title, *(speeds.get(name, "") for name in names)])


def write_page(folder: Path) -> str:
    lines = ["# Figures", "", INTRODUCTION]
    for path in sorted(folder.glob("*.json")):
        report = json.loads(path.read_text())
        versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
        rest = ", with no rest between launches" * report["sustained"]
        lines += ["", f"## `{path.stem}`", ""]
        lines.append(f"{report['card']}{rest}. Commit {report['commit']}, with {versions}.")
        for unit, races in itertools.groupby(report["races"], lambda race: race["unit"]):
            lines += ["", *_write_table(unit, list(races))]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.figures", description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("build/bench"))
    folder = parser.parse_args().folder
    if not any(folder.glob("*.json")):
        parser.error(f"{folder} holds no reports; python -m bench writes them")
    print(write_page(folder))


if __name__ == "__main__":
    main()
