"""Dropout's seed, which a compiled backward pass must never draw anew."""

from typing import Any

import torch

from .torch_operator import library

library.define("seed(Device device) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))
# Inductor replaces the other overloads by operators of its own, which lose what is marked below.
_RANDINT = torch.ops.aten.randint.generator


def draw_seed(device: torch.device) -> torch.Tensor:
    if torch.compiler.is_compiling():
        return torch.ops.attn.seed(device)
    return torch.randint(2**32, (1,), device=device)


def _get_budget(node: Any) -> float:
    """How much of the forward pass may be saved. Newer versions let a region say so."""
    from torch._functorch import config

    read = getattr(torch.fx.traceback, "_get_memory_budget_annotation", lambda _: None)
    own = read(node)
    return float(config.activation_memory_budget if own is None else own)


def _draw_and_mark(device: torch.device) -> torch.Tensor:
    """Runs while PyTorch traces the graph that it then cuts into the two passes."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode
    from torch.utils.checkpoint import CheckpointPolicy

    seed = _RANDINT(2**32, [1], generator=None, device=device)
    if mode := get_proxy_mode():
        for node in mode.tracer.graph.find_nodes(op="call_function", target=_RANDINT)[-1:]:
            # A budget of 0 saves nothing but the generator's state, for a draw marked to be redone.
            is_saved = _get_budget(node) > 0
            policy = CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE
            node.meta["recompute"] = policy
            # A later checkpointed region would turn the mark into one that such a budget ignores.
            node.meta["ac_graph_id"] = node.meta.get("ac_graph_id", 0) if is_saved else 2**62
    return seed


library.impl("seed", _draw_and_mark, "CompositeImplicitAutograd")
