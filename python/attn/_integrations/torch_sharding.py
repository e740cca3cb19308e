"""Calls on DTensors, whose shards each rank computes by itself."""

import math
import sys
from typing import Any

import torch

from .._core.errors import Error
from .._core.gradient import find_gradient
from .._core.native import Stage
from .._core.program import Call, find_program
from .._functions import shipped

_NO_SIZES = frozenset[str]()


def is_distributed(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def _list_sizes(key: str) -> dict[str, list[str]]:
    """The names in each argument's shape. A gradient has the shape of its value."""
    program = find_program(key)
    arguments = program.get_binary({}, Stage.DESCRIPTION).arguments
    sizes = {name: [*map(str, about["shape"])] for name, about in arguments.items()}
    sizes |= {name: extents for name, _, *extents in program.signature.inputs}
    return sizes | {f"d_{name}": extents for name, extents in sizes.items()}


# torch.compile must call this, and not trace it.
vars(_list_sizes)["_dynamo_marked_constant"] = True


def _choose_sizes(call: Call, q: Any, sizes: dict[str, list[str]]) -> list[frozenset[str]]:
    """For each axis of the mesh, the sizes that it divides. The queries' placements decide."""
    has_shared_cache = "page_table" in call.names or "batch_indices" in call.names
    batch = shipped.BATCH_SIZES - {"P"} if has_shared_cache else shipped.BATCH_SIZES
    heads, rows = shipped.HEAD_SIZES, shipped.ROW_SIZES
    by_name = {"B": batch, "H": heads, "G": heads, "R": rows, None: _NO_SIZES}
    chosen = []
    for placement in q.placements:
        name = sizes["q"][placement.dim] if placement.is_shard() else None
        if name not in by_name:
            raise Error(
                "a DTensor may be sharded by batch or by head; to shard sequences, call PyTorch's "
                "scaled_dot_product_attention under context_parallel, after attn.register_torch()"
            )
        chosen.append(by_name[name])
    return chosen


def _place(name: str, shape: Any, extents: list[str], chosen: Any, mesh: Any) -> list[Any]:
    """An axis of size 1 is broadcast to that of the queries, so each rank gets all of it."""
    from torch.distributed.tensor import Replicate, Shard

    placements, parts = [], [1] * len(shape)
    for i, own in enumerate(chosen):
        axes = [axis for axis, x in enumerate(extents[: len(shape)]) if x in own]
        axes = [axis for axis in axes if shape[axis] > 1 or name == "q"]
        placements.append(Shard(axes[0]) if axes else Replicate())
        for axis in axes[:1]:
            parts[axis] *= mesh.size(i)
            if shape[axis] % parts[axis]:
                raise Error(
                    f"'{name}' has the shape {list(shape)}, whose axis {axis} does not divide "
                    f"evenly among {parts[axis]} ranks"
                )
    return placements


def call_sharded(call: Call) -> list[torch.Tensor]:
    """A plain tensor counts as one that every rank holds in full."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    given = dict(zip(call.names, call.values, strict=True))
    if call.program.key not in shipped.SEPARABLE or not is_distributed(q := given["q"]):
        raise Error(
            "only the attention functions take DTensors, and only with one as their queries; "
            "wrap other calls in torch.distributed.tensor.experimental.local_map"
        )
    mesh, sizes = q.device_mesh, _list_sizes(call.program.key)
    chosen, values = _choose_sizes(call, q, sizes), []
    for name, value in given.items():
        if isinstance(value, torch.Tensor):
            wanted = _place(name, value.shape, sizes[name], chosen, mesh)
            if name in call.written and [*getattr(value, "placements", ())] != wanted:
                raise Error(f"'{name}' must be a DTensor with the placements {wanted}")
            if not is_distributed(value):
                value = DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim, run_check=False)
            if value.device_mesh != mesh:
                raise Error(f"'{name}' lies on another mesh than the queries")
            # Each rank has a term of the gradient of what it shares with the others.
            terms = [
                Partial() if own and x.is_replicate() else x
                for own, x in zip(chosen, wanted, strict=True)
            ]
            value = value if [*value.placements] == wanted else value.redistribute(mesh, wanted)
            value = value.to_local(grad_placements=terms)
        values.append(value)
    if "seed" in given:
        # Each rank counts its heads from 0, and must not drop the same weights as the others.
        steps = [
            math.prod(mesh.shape[:i]) * mesh.get_local_rank(i)
            for i, own in enumerate(chosen)
            if own
        ]
        values[call.names.index("seed")] = values[call.names.index("seed")] + sum(steps)
    outputs = Call(call.program, call.names, values, call.settings, call.written).dispatch()
    names = ["d_q", "d_k", "d_v"] if find_gradient(call.settings) else ["o", "lse"]
    results = []
    for name, output in zip(names, outputs, strict=False):
        placements = []
        for own in chosen:
            axes = [axis for axis, x in enumerate(sizes[name]) if x in own]
            is_term = name.startswith("d_") and axes and given[name[2:]].shape[axes[0]] == 1
            placements.append(Partial() if is_term else Shard(axes[0]) if axes else Replicate())
        results.append(
            given[name]
            if name in given
            else DTensor.from_local(output, mesh, placements, run_check=False)
        )
    return results
