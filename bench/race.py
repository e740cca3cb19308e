"""Checks several kernels on one problem, then times them in turn."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Runner = Callable[..., Any]
Entries = dict[str, Callable[[], Runner]]
_WORK_IN_A_MILLISECOND = {"TFLOP/s": 1e9, "GB/s": 1e6, "tokens/s": 1e-3}


@dataclass
class Problem:
    name: str
    # FLOPs, bytes or tokens.
    work: float

    # Each entry sets a kernel up and returns a function that runs it. The first one is attn.
    entries: Entries
    # Entries that compute something else, and are timed only for scale.
    unchecked: tuple[str, ...] = ()
    unit: str = "TFLOP/s"
    # How far results may differ, relative to the largest. By default, 16 rounding steps.
    tolerance: float | None = None
    # The tensors that a race of backward passes differentiates.
    inputs: Sequence[Any] = ()
    # If the host sets the pace, its speed drifts. The entries then alternate, for so many calls.
    host_rounds: int = 0


def get_checked(result: Any) -> Any:
    """The first of a tuple of outputs, or all of a list of gradients."""
    if isinstance(result, list):
        return torch.cat([gradient.flatten() for gradient in result])
    return result[0] if isinstance(result, tuple) else result


def _time_round(runner: Runner, launches: int, scratch: Any) -> tuple[float, float]:
    """The milliseconds of a launch, on the GPU and on the host."""
    marks, on_host = [], []
    # A head start for the host, so that a short kernel's time is not its caller's.
    torch.cuda._sleep(20_000_000)
    for _ in range(3 + launches):
        scratch.zero_()
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        began = time.perf_counter()
        runner()
        on_host.append((time.perf_counter() - began) * 1e3)
        stop.record()
        marks.append((start, stop))
    torch.cuda.synchronize()
    on_gpu = [start.elapsed_time(stop) for start, stop in marks[3:]]
    # Later calls may wait for room in the queue.
    return statistics.median(on_gpu), statistics.median(on_host[:10])


def time_in_turn(runners: dict[str, Runner], sustained: bool) -> tuple[dict[str, float], bool]:
    """Median milliseconds over shuffled rounds, with L2 flushed before each launch.

    It also says whether some entry's host time is near enough to that to be part of it.
    """
    rounds, launches, rest = (3, 600, 0.0) if sustained else (5, 15, 0.05)
    scratch = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in runners}
    for name in [
        name for _ in range(rounds) for name in random.sample(list(runners), len(runners))
    ]:
        time.sleep(rest)
        results[name].append(_time_round(runners[name], launches, scratch))
    times = {name: statistics.median(gpu for gpu, _ in own) for name, own in results.items()}
    return times, any(
        statistics.median(host for _, host in own) > 0.75 * times[name]
        for name, own in results.items()
    )


def capture(runner: Runner) -> Runner:
    """On the current stream, since a backward pass runs on that of its forward pass."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        runner()
    replay: Runner = graph.replay
    return replay


def time_on_host(runners: dict[str, Runner], rounds: int) -> dict[str, float]:
    """Median milliseconds, from a call until the GPU is done."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for name in [name for _ in range(rounds) for name in random.sample([*runners], len(runners))]:
        start = time.perf_counter()
        runners[name]()
        torch.cuda.synchronize()
        times[name].append((time.perf_counter() - start) * 1e3)
    return {name: statistics.median(own) for name, own in times.items()}


def race(problem: Problem, sustained: bool) -> dict[str, Any]:
    """A peer that cannot run is listed with its reason. A wrong result stops everything."""
    runners: dict[str, Runner] = {}
    results: dict[str, dict[str, float]] = {}
    absent: dict[str, str] = {}
    ours = None
    for name, prepare in problem.entries.items():
        try:
            runner = prepare()
            runner()
        except Exception as error:
            if ours is None:
                raise
            absent[name] = f"{type(error).__name__}: {error}".splitlines()[0][:120]
            continue
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        output = runner()
        results[name] = {"peak_bytes": torch.cuda.max_memory_allocated() - before}
        parts = output if isinstance(output, list) else [get_checked(output)]
        step = max(torch.finfo(part.dtype).eps for part in parts)
        output = get_checked(output)
        ours = output.float() if ours is None else ours
        if name != "attn" and name not in problem.unchecked:
            difference = (output - ours).abs().max().item()
            tolerance = problem.tolerance or 16 * step
            if not difference <= tolerance * max(ours.abs().max().item(), 1):
                raise SystemExit(f"{problem.name}: {name} differs from attn by {difference}")
            results[name]["largest_difference"] = difference
        runners[name] = runner
    if problem.host_rounds:
        times, in_graphs = time_on_host(runners, problem.host_rounds), False
    else:
        times, in_graphs = time_in_turn(runners, sustained)
    if in_graphs:
        times = time_in_turn({name: capture(each) for name, each in runners.items()}, sustained)[0]
    for name, milliseconds in times.items():
        speed = problem.work / milliseconds / _WORK_IN_A_MILLISECOND[problem.unit]
        results[name] |= {"milliseconds": milliseconds, "speed": speed}
    about = {"problem": problem.name, "unit": problem.unit, "in_graphs": in_graphs}
    return about | {"results": results, "absent": absent}


def summarize(outcome: dict[str, Any]) -> str:
    speeds = [f"{name} {result['speed']:.1f}" for name, result in outcome["results"].items()]
    speeds += [f"no {name}" for name in outcome["absent"]]
    speeds += ["in CUDA graphs"] * outcome["in_graphs"]
    return f"{outcome['problem']} ({outcome['unit']}): {', '.join(speeds)}"
