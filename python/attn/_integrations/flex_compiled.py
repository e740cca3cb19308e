"""flex_attention under torch.compile, whose tracer cannot run ours.

It makes the two functions a graph, with the tensors and sizes that they capture as its inputs. The
backend then calls our operator with that graph, and sees only the launch that comes of tracing it.
"""

import contextlib
from typing import Any

import torch
from torch._dynamo.variables import higher_order_ops

from .._core.errors import Error
from .._core.tensors import ALIGNMENT, padded_strides
from . import flex_source
from .flex_trace import Trace, subscript


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _make_arguments(q: torch.Tensor, is_learning: bool) -> tuple[torch.Tensor, ...]:
    """Marks where the graph takes a score and its indices. Only fake tensors get here."""
    score = q.new_zeros((), dtype=torch.float32, requires_grad=is_learning).clone()
    return score, *[q.new_zeros((), dtype=torch.int64) for _ in range(4)]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _launch(
    score: Any, visible: Any, q: Any, k: Any, v: Any, scale: Any, table: Any, sizes: Any, peak: bool
) -> tuple[torch.Tensor, ...]:
    """Marks where the graph ends. Its results have the layouts of the real ones."""
    shape = [*q.shape[:3], v.shape[3]]
    o = q.new_empty_strided(shape, padded_strides(shape, ALIGNMENT // q.itemsize, q.stride()))
    outputs = [o, *[q.new_empty(shape[:3], dtype=torch.float32) for _ in range(1 + peak)]]
    # That makes them need a gradient if the real ones do.
    cause = sum([x.sum() for x in (q, k, v, score) if isinstance(x, torch.Tensor)])
    return tuple([x.copy_(cause) for x in outputs])


class _Replay(torch.fx.Interpreter):
    def __init__(self, graph: torch.fx.GraphModule) -> None:
        super().__init__(graph)
        # The first marker makes the trace.
        self._trace: Any = contextlib.nullcontext()

    def call_method(self, *node: Any) -> Any:
        with self._trace:
            return super().call_method(*node)

    def call_function(self, target: Any, inputs: Any, named: Any) -> Any:
        if target is _make_arguments:
            if not isinstance(self._trace, Trace):
                self._trace = Trace(inputs[0].device, inputs[1])
            return self._trace.make_arguments()
        if target is _launch:
            return self._finish(*inputs)
        with self._trace:
            return target(*inputs, **named)

    def _finish(self, score: Any, visible: Any, *rest: Any) -> list[torch.Tensor]:
        trace, (q, k, v, scale, table, sizes, has_peak) = self._trace, rest
        score = trace.take("score_mod", score, float)
        visible = None if visible is None else trace.take("mask_mod", visible, bool)
        blocks = flex_source.find_blocks(table, sizes, q, v)
        written = flex_source.write(trace, score, visible, blocks, has_peak)
        return flex_source.launch(written, q, k, v, scale)


class _Operator(torch._ops.HigherOrderOperator):
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, body: Any, *operands: Any) -> Any:
        return _Replay(body).run(*operands) if isinstance(body, torch.fx.GraphModule) else body()


class _Indexing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, inputs: Any = (), named: Any = None) -> Any:
        function = subscript if function is torch.Tensor.__getitem__ else function
        return function(*inputs, **(named or {}))


class _Variable(higher_order_ops.WrapHigherOrderVariable):
    """How torch.compile traces the operator."""

    _HOP_NAME = "attn.flex_attention"
    # Queries, keys and values are often views of one tensor.
    supports_aliasing = True

    def create_wrapped_node(self, *inputs: Any, **named: Any) -> Any:
        with _Indexing():
            return super().create_wrapped_node(*inputs, **named)


_operator = _Operator("attn_flex")
higher_order_ops._hop_name_to_variable_class["attn_flex"] = _Variable


def attend(
    q: Any, k: Any, v: Any, scale: Any, table: Any, sizes: Any, has_peak: bool, *functions: Any
) -> list[Any]:
    is_learning, (score_mod, mask_mod) = flex_source.is_learning(q, k), functions

    def body() -> Any:
        # After a graph break, this runs as it stands.
        if not torch.compiler.is_dynamo_compiling():
            return flex_source.attend(q, k, v, scale, table, sizes, has_peak, *functions)
        arguments, visible = _make_arguments(q, is_learning), None
        score = arguments[0] if score_mod is None else score_mod(*arguments)
        if mask_mod is not None:
            visible = mask_mod(*_make_arguments(q, False)[1:])
            if visible is None:
                raise Error("'mask_mod' must return one value for each score")
        return _launch(score, visible, q, k, v, scale, table, sizes, has_peak)

    return list(_operator(body))
