"""The default schedules. They were measured, so a change to one needs the benchmark."""

import os
import re
from pathlib import Path

import pytest
import torch
from attn._functions.splitting import fit_rows
from support import ATTENTION, EXAMPLES, tool

GOLDEN = Path(__file__).with_name("default_schedules.txt")


def list_choices(path, *flags):
    kernels = re.findall(r"kernel @(\w+).*#attn.schedule<(.*?)>", tool("translate", path, *flags))
    # A recurrence has schedules only once it is taken apart.
    if not kernels:
        said = tool("translate", path, *flags, "--explain")
        kernels = re.findall(r"kernel (\w+)\n  schedule: (.*)", said)
    title = " ".join([str(path.relative_to(EXAMPLES)), *flags])
    return [f"{title}: {name} {schedule}" for name, schedule in kernels]


def test_each_example_keeps_its_schedule():
    """With ATTN_UPDATE_GOLDEN=1, this writes the file instead."""
    paths = sorted(path for path in EXAMPLES.rglob("*.attn") if "\nkernel " in path.read_text())
    lines = [line for path in paths for line in list_choices(path)]
    for width in (64, 96, 128, 256):
        lines += list_choices(ATTENTION, f"-DD={width}", "--grad=q,k,v", "--grad-of=o")
    if os.environ.get("ATTN_UPDATE_GOLDEN"):
        GOLDEN.write_text("\n".join(lines) + "\n")
    assert lines == GOLDEN.read_text().splitlines()


def test_explain_says_why_the_winner_won():
    said = tool("translate", ATTENTION, "-DD=256", "--explain")
    (cost,) = map(float, re.findall(r"cheapest candidate that fits. It costs (\S+)", said))
    terms = [*map(float, re.findall(r"^    (\S+) for \w", said, re.MULTILINE))]
    assert abs(sum(terms) - cost) <= 0.2
    rivals = re.findall(r"not with \S+: that costs (\S+), but needs (\d+) .*, and has (\d+)", said)
    assert rivals
    for own, needs, has in rivals:
        assert float(own) <= cost
        assert int(needs) > int(has)


@pytest.mark.parametrize(
    ("rows", "depth", "cols", "itemsize", "expected"),
    [
        (4, 128, 128, 2, 8),
        (9, 128, 128, 2, 16),
        (4, 256, 256, 2, 64),
        (100, 128, 128, 2, 128),
        (500, 128, 128, 2, 192),
        (500, 160, 160, 2, 128),
        (500, 576, 512, 2, 64),
        (500, 64, 64, 4, 64),
    ],
)
def test_a_decode_tile_is_as_tall_as_its_sums_allow(rows, depth, cols, itemsize, expected):
    assert (
        fit_rows(rows, depth, cols, torch.empty(1, dtype={2: torch.half, 4: torch.float}[itemsize]))
        == expected
    )


def test_a_spill_counts_against_a_schedule():
    flags = ["--grad=q,k,v", "--grad-of=o", "--explain"]
    said = tool("translate", EXAMPLES / "alibi.attn", "-DD=64", *flags)
    kernel = said.split("kernel alibi_forward\n")[1].split("\nkernel ")[0]
    (cost,) = map(float, re.findall(r"It costs (\S+)", kernel))
    losers = re.findall(r"costs (\S+), but ptxas makes it lose (\S+) more", kernel)
    assert losers and all(float(own) <= cost < float(own) + float(lost) for own, lost in losers)
    assert int(re.search(r"spills: (\d+) bytes", kernel)[1]) <= 64
