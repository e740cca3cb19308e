"""Runs suites of races, and writes a JSON report and a plot for each."""

import argparse
import contextlib
import functools
import importlib.metadata
import importlib.util
import json
import subprocess
from pathlib import Path
from typing import Any

import torch

from . import (
    chips,
    drop_in,
    gym,
    host,
    learned,
    linear,
    models,
    plain,
    programs,
    serving,
    sparse,
    training,
    variants,
)
from .plot import plot
from .race import race, summarize

SUITES: dict[str, training.Suite] = {
    suite.__name__: suite
    for suite in (
        plain.headline,
        plain.shapes,
        plain.long,
        plain.sharp,
        plain.sweep,
        plain.layouts,
        variants.flexible,
        variants.beyond,
        variants.fused,
        variants.steps,
        variants.long_windows,
        serving.decode,
        serving.caches,
        serving.fp8,
        serving.mixed,
        serving.drafts,
        serving.engines,
        programs.programs,
        programs.quantized,
        programs.matrices,
        learned.learned,
        gym.gym,
        sparse.sparse,
        sparse.small_pages,
        linear.linear,
        models.models,
        drop_in.drop_in,
        chips.chips,
    )
}
SUITES |= {
    f"{name}_{part}": functools.partial(training.differentiate, SUITES[name], part == "training")
    for name in (
        "headline",
        "shapes",
        "long",
        "sweep",
        "layouts",
        "flexible",
        "beyond",
        "fused",
        "gym",
        "programs",
        "learned",
        "linear",
        "chips",
    )
    for part in ("backward", "training")
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    names = ", ".join([*SUITES, "host"])
    parser.add_argument("suites", nargs="*", default=["headline"], help=f"any of {names}")
    parser.add_argument("--sustained", action="store_true", help="time 600 launches with no rest")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("build/bench"), help="the folder for the results"
    )
    parser.add_argument("--commit", help="what the reports name as the commit (default: git's)")
    options = parser.parse_args()
    if unknown := set(options.suites) - {*SUITES, "host"}:
        parser.error(f"there is no suite {', '.join(unknown)}; there are {names}")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU")
    describe = ["git", "describe", "--always", "--dirty"]
    commit = options.commit or subprocess.run(describe, capture_output=True, text=True).stdout
    options.output.mkdir(parents=True, exist_ok=True)
    # The default stream cannot be captured in a graph.
    torch.cuda.set_stream(torch.cuda.Stream())

    for suite in options.suites:
        versions = {
            "torch": torch.__version__,
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
        }
        for module in ("triton", "flash_attn_3", "fla", "flash_qla"):
            if importlib.util.find_spec(module):
                versions[module] = getattr(
                    importlib.import_module(module), "__version__", "unknown"
                )
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions["flash-attn-4"] = importlib.metadata.version("flash-attn-4")
        report: dict[str, Any] = {
            "card": torch.cuda.get_device_name(),
            "commit": commit.strip() or "unknown",
            "versions": versions,
            "sustained": options.sustained,
            "races": [],
        }
        print(f"{suite}, on an {report['card']}")
        if suite == "host":
            outcomes = host.measure()
        else:
            outcomes = (race(problem, options.sustained) for problem in SUITES[suite]())
        for outcome in outcomes:
            report["races"].append(outcome)
            print(f"  {summarize(outcome)}", flush=True)
            (options.output / f"{suite}.json").write_text(json.dumps(report, indent=1))
        if importlib.util.find_spec("matplotlib"):
            plot(report, options.output / f"{suite}.png")


if __name__ == "__main__":
    main()
