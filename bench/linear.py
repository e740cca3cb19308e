"""Linear attention, beside the kernels of flash-linear-attention and FlashQLA."""

import functools
import importlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attn
import torch

from .race import Entries, Problem, Runner

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
HEADS, WIDTH = 16, 128
PEERS = {"scalar_decay": "simple_gla", "delta_rule": "gated_delta_rule"}
SHAPES = ((8, 4096), (1, 8192))
# These add up to 8 x 4096 tokens, and none is a whole number of chunks.
LENGTHS = (3000, 5000, 4100, 4090, 3500, 4700, 3900, 4478)


def _make_inputs(name: str, batch: int, tokens: int) -> list[Any]:
    """q, k and v lie token by token, as the peer wants them, and the gates head by head."""
    q, k, v = torch.randn(3, batch, tokens, HEADS, WIDTH, device="cuda")
    a, beta = torch.randn(2, batch, HEADS, tokens, device="cuda")
    qkv = [x.bfloat16() for x in (q / WIDTH**0.5, torch.nn.functional.normalize(k, dim=-1), v)]
    gates = [torch.nn.functional.logsigmoid(a + 4), beta.sigmoid()]
    return qkv + gates[: 2 if name == "delta_rule" else 1]


def _ours(name: str, inputs: list[Any]) -> Runner:
    kernel = attn.load(EXAMPLES / f"{name}.attn")
    arguments = [x.transpose(1, 2) if x.ndim == 4 else x for x in inputs]
    return lambda: kernel(*arguments)[0].transpose(1, 2)


def _call(module: str, rule: str, inputs: list[Any], **options: Any) -> Runner:
    chunked = getattr(importlib.import_module(module), f"chunk_{rule}")
    arguments = [x if x.ndim == 4 else x.transpose(1, 2).contiguous() for x in inputs]
    return lambda: chunked(*arguments, scale=1.0, output_final_state=True, **options)[0]


def _list_peers(rule: str, inputs: list[Any], **options: Any) -> Entries:
    modules = {"fla": f"fla.ops.{rule}"}
    if rule == "gated_delta_rule":
        modules["FlashQLA"] = "flash_qla"
    return {
        name: functools.partial(_call, module, rule, inputs, **options)
        for name, module in modules.items()
    }


def _race_function(name: str, rule: str, inputs: list[Any], **options: Any) -> Problem:
    entries = {"attn": functools.partial(_call, "attn.linear", rule, inputs, **options)}
    peers = _list_peers(rule, inputs, **options)
    return Problem(name, 4.0 * inputs[0].nbytes, {**entries, **peers}, unit="GB/s", inputs=inputs)


def linear() -> Iterator[Problem]:
    """The work is the bytes of q, k, v and the output."""
    for batch, tokens in SHAPES:
        shape = f"{batch} x {tokens}"
        for name, rule in PEERS.items():
            inputs = _make_inputs(name, batch, tokens)
            entries: Entries = {"attn": functools.partial(_ours, name, inputs)}
            entries |= _list_peers(rule, inputs)
            work = 4.0 * inputs[0].nbytes
            yield Problem(f"{name}, {shape}", work, entries, unit="GB/s", inputs=inputs)
        inputs = _make_inputs("delta_rule", batch, tokens)
        yield _race_function(
            f"chunk_gated_delta_rule with the L2 norm, {shape}",
            "gated_delta_rule",
            inputs,
            use_qk_l2norm_in_kernel=True,
        )
        inputs = _make_inputs("delta_rule", batch, tokens)
        inputs[3] = torch.nn.functional.logsigmoid(torch.randn(inputs[0].shape, device="cuda") + 4)
        yield _race_function(f"chunk_kda, {shape}", "kda", inputs)
    offsets = torch.tensor([0, *itertools.accumulate(LENGTHS)], device="cuda")
    for name, rule in PEERS.items():
        inputs = _make_inputs(name, 1, sum(LENGTHS))
        yield _race_function(f"chunk_{rule}, packed", rule, inputs, cu_seqlens=offsets)
