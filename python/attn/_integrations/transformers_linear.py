"""Runs the linear layers of Transformers' hybrid models on attn.linear.

Such a layer calls a function of its own module, and passes its keywords on. That function is
replaced by one that looks for our keyword, which only the layers of our models are given.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from .. import linear

_MARK = "attn_linear"
_OURS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": linear.chunk_gated_delta_rule,
    "torch_recurrent_gated_delta_rule": linear.fused_recurrent_gated_delta_rule,
    "chunk_kimi_delta_attention": linear.chunk_kda,
    "recurrent_kimi_delta_attention": linear.fused_recurrent_kda,
}
# What the models' own functions read. The other keywords are meant for other layers.
_READ = (
    "g",
    "beta",
    "initial_state",
    "output_final_state",
    "use_qk_l2norm_in_kernel",
    "cu_seqlens",
)


def _make_switch(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    def switch(*inputs: Any, **named: Any) -> Any:
        if not named.pop(_MARK, False):
            return theirs(*inputs, **named)
        return ours(*inputs, **{name: named[name] for name in _READ if name in named})

    switch.__wrapped__ = theirs  # type: ignore[attr-defined]
    return switch


def _mark(config: Any, name: str, layer: Any, inputs: Any, named: Any) -> Any:
    return (inputs, named | {_MARK: True}) if config._attn_implementation == name else None


def adopt_layers(model: Any, name: str) -> None:
    for layer in model.modules():
        forward = inspect.unwrap(type(layer).forward)
        code = getattr(forward, "__code__", None)
        called = [each for each in code.co_names if each in _OURS] if code else []
        is_marked = any(
            getattr(x, "func", None) is _mark for x in layer._forward_pre_hooks.values()
        )
        if not called or not inspect.getfullargspec(forward).varkw or is_marked:
            continue
        module = sys.modules[forward.__module__]
        for each in called:
            if (theirs := getattr(module, each)).__module__ != __name__:
                setattr(module, each, _make_switch(_OURS[each], theirs))
        hook = functools.partial(_mark, model.config, name)
        layer.register_forward_pre_hook(hook, with_kwargs=True)
