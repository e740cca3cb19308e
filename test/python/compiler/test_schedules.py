"""The default schedules. They were measured, so a change to one needs the benchmark."""

import os
import re
from pathlib import Path

from support import ATTENTION, EXAMPLES, tool

GOLDEN = Path(__file__).with_name("default_schedules.txt")


def list_choices(path, *flags):
    kernels = re.findall(r"kernel @(\w+).*#attn.schedule<(.*?)>", tool("translate", path, *flags))
    title = " ".join([str(path.relative_to(EXAMPLES)), *flags])
    return [f"{title}: {name} {schedule}" for name, schedule in kernels]


def test_each_example_keeps_its_schedule():
    """With ATTN_UPDATE_GOLDEN=1, this writes the file instead."""
    paths = sorted(path for path in EXAMPLES.rglob("*.attn") if "\nkernel " in path.read_text())
    lines = [line for path in paths for line in list_choices(path)]
    for width in (64, 128, 256):
        lines += list_choices(ATTENTION, f"-DD={width}", "--grad=q,k,v", "--grad-of=o")
    if os.environ.get("ATTN_UPDATE_GOLDEN"):
        GOLDEN.write_text("\n".join(lines) + "\n")
    assert lines == GOLDEN.read_text().splitlines()
