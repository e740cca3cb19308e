"""Draws a report's throughput as one panel of bars for each problem."""

import math
from pathlib import Path
from typing import Any


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    races = report["races"]
    columns = min(len(races), 3 if len(races) < 30 else 6)
    rows = math.ceil(len(races) / columns)
    height = 0.9 + 0.3 * max(len(race["results"]) for race in races)
    figure = Figure(figsize=(3.8 * columns, height * rows + 0.4), layout="constrained")
    figure.suptitle(f"{races[0]['unit']} on an {report['card']}")
    fastest = max(result["speed"] for race in races for result in race["results"].values())
    for index, race in enumerate(races):
        speeds = sorted((result["speed"], name) for name, result in race["results"].items())
        axes = figure.add_subplot(rows, columns, index + 1)
        colours = ["#1f6feb" if name == "attn" else "#afb8c1" for _, name in speeds]
        bars = axes.barh(
            [name for _, name in speeds], [speed for speed, _ in speeds], color=colours
        )
        axes.bar_label(bars, fmt="%.0f", padding=3)
        axes.set(title=race["problem"], xlim=(0, 1.15 * fastest), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)
