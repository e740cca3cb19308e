"""Linear attention, beside the kernels of flash-linear-attention."""

import functools
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attn
import torch

from .race import Entries, Problem, Runner

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
HEADS, WIDTH = 16, 128
PEERS = {"scalar_decay": "simple_gla", "delta_rule": "gated_delta_rule"}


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


def _peer(name: str, inputs: list[Any]) -> Runner:
    chunked = getattr(importlib.import_module(f"fla.ops.{PEERS[name]}"), f"chunk_{PEERS[name]}")
    arguments = [x if x.ndim == 4 else x.transpose(1, 2).contiguous() for x in inputs]
    return lambda: chunked(*arguments, scale=1.0, output_final_state=True)[0]


def linear() -> Iterator[Problem]:
    """The work is the bytes of q, k, v and the output."""
    for batch, tokens in ((8, 4096), (1, 8192)):
        for name in PEERS:
            inputs = _make_inputs(name, batch, tokens)
            entries: Entries = {
                "attn": functools.partial(_ours, name, inputs),
                "fla": functools.partial(_peer, name, inputs),
            }
            work = 4.0 * inputs[0].nbytes
            yield Problem(f"{name}, {batch} x {tokens}", work, entries, unit="GB/s", inputs=inputs)
