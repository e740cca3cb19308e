"""Puts attn behind PyTorch's own scaled_dot_product_attention, in its dispatcher.

The whole operator is replaced, so that no call goes to cuDNN before attn has seen it. So are the
two operators of FlashAttention, which context parallelism calls for each step of its ring.
"""

import collections
import contextlib
import importlib
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.attention as registry

from .._core.errors import Error
from .._core.program import LIKE
from .._core.tensors import Tensor
from .._functions import backward, shipped
from .._functions.options import Options
from . import torch_identity
from .sdpa import WIDEST_ROW, scaled_dot_product_attention
from .torch_sharding import is_distributed
from .torch_watching import is_transformed

NAME = "attn"
aten = torch.ops.aten


def _find_reason(
    query: Tensor, value: Tensor, mask: Tensor = None, p: float = 0.0, is_causal: bool = False
) -> str | None:
    """Why PyTorch's own kernels serve a call better."""
    if not torch.backends.cuda.flash_sdp_enabled():
        return "sdpa_kernel leaves out FLASH_ATTENTION"
    if query.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return f"the tensors hold {query.dtype}"
    if max((*query.shape[-1:], *value.shape[-1:], 0)) * query.itemsize > WIDEST_ROW:
        return f"heads have more than {WIDEST_ROW} bytes"
    # Some of PyTorch's kernels take both, and the others refuse.
    if is_causal and mask is not None:
        return "a call has both a mask and is_causal"
    if is_transformed():
        return "a transform of torch.func or forward-mode AD is active"
    return None


def _splits_sequences(query: Tensor) -> bool:
    placements = query.placements if is_distributed(query) else ()
    return any(each.is_shard(query.ndim - 2) for each in placements)


def _attend_in_ring(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    # The ring would give the backward pass of every step the seed of the first.
    if attn_mask is not None or dropout_p > 0:
        raise Error("sequences that are sharded over ranks take no 'attn_mask' and no dropout")
    if query.ndim != 4 or (is_causal and query.shape[2] != key.shape[2]):
        raise Error("sharded sequences need four axes, and if causal as many queries as keys")
    if query.shape[1] != key.shape[1] and not (enable_gqa or key.shape[1] == 1):
        raise Error("'key' has fewer heads than 'query', which needs 'enable_gqa'")
    return aten._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal, scale=scale)[
        0
    ]


def _open(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: Any) -> Options:
    options = Options(q, k, v, (4, 4), {}, torch.are_deterministic_algorithms_enabled())
    options.set_scores(is_causal, scale)
    return options


def _run_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    if return_debug_mask:
        raise Error("'return_debug_mask' cannot be honoured: attn stores no weights")
    options = _open(query, key, value, is_causal, scale)
    options.set_dropout(dropout_p)
    options.settings[f"o{LIKE}"] = "q"
    o, lse = options.run(shipped.ATTENTION)
    state = query.new_empty(2, dtype=torch.int64)
    if "seed" in options.arguments:
        state.copy_(options.arguments["seed"])
    state, unused = state.view(torch.uint64), query.new_empty((), dtype=torch.uint64)
    return o, lse, None, None, query.shape[2], key.shape[2], state, unused, query.new_empty(0)


def _run_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    *rest: Any,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    p, is_causal, state = rest[4:7]
    options = _open(query, key, value, is_causal, scale)
    if p > 0:
        options.set_dropout(p, state.view(torch.int64)[:1])
    return backward.run_backward(options, grad_out, out, logsumexp)


class Registration:
    """`calls` counts the calls that ran on attn, and for each reason those that did not."""

    def __init__(self, cpu: bool) -> None:
        self.calls = collections.Counter[str]()
        self._backends = ["CUDA", "CPU"] if cpu else ["CUDA"]
        self._undo = contextlib.ExitStack()
        # What was active before: another registration, another implementation, or nothing.
        self._before = _get_active()
        self._is_removed = False

    def __repr__(self) -> str:
        return f"<attn in PyTorch: {dict(self.calls)}>"

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any
    ) -> Tensor:
        if reason := _find_reason(query, value, *rest):
            self.calls[f"PyTorch, since {reason}"] += 1
            return aten.scaled_dot_product_attention.default.decompose(
                query, key, value, *rest, **named
            )
        self.calls[NAME] += 1
        attend = _attend_in_ring if _splits_sequences(query) else scaled_dot_product_attention
        return attend(query, key, value, *rest, **named)

    def _install(self) -> SimpleNamespace:
        """Gives PyTorch's handle."""
        library = torch.library.Library("aten", "IMPL")
        self._undo.callback(library._destroy)
        kernels: dict[str, Callable[..., Any]] = {
            "scaled_dot_product_attention": self._attend,
            "_scaled_dot_product_flash_attention": torch.no_grad()(_run_forward),
            "_scaled_dot_product_flash_attention_backward": torch.no_grad()(_run_backward),
        }
        with warnings.catch_warnings():
            # PyTorch warns of a kernel that is replaced, which here is the point.
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for backend in self._backends:
                library.impl("scaled_dot_product_attention", self._attend, f"Autograd{backend}")
                for name, kernel in kernels.items():
                    library.impl(name, kernel, backend)
        # A tensor subclass in inference mode takes the operator apart by itself.
        self._undo.callback(
            torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled()
        )
        torch.backends.cuda.enable_cudnn_sdp(False)
        # The graphs that torch.compile has cached name only the operator.
        importlib.import_module("torch._inductor.config")
        torch_identity.join_cache_key(__name__)
        self._undo.callback(torch_identity.leave_cache_key, __name__)
        return SimpleNamespace(remove=self._undo.close)

    def _activate(self) -> None:
        _registered[:] = [self]
        registry.register_flash_attention_impl(NAME, register_fn=self._install)
        registry.activate_flash_attention_impl(NAME)

    def remove(self) -> None:
        """Switches back to what was active before."""
        self._is_removed = True
        if _get_active() is not self:
            return
        registry.restore_flash_attention_impl()
        before = self._before
        while isinstance(before, Registration) and before._is_removed:
            before = before._before
        if isinstance(before, Registration):
            before._activate()
        elif before:
            registry.activate_flash_attention_impl(before)

    def __enter__(self) -> "Registration":
        return self

    def __exit__(self, *details: object) -> None:
        self.remove()


# The one that has attn's name in PyTorch's registry.
_registered: list[Registration] = []


def _get_active() -> Registration | str | None:
    name: str | None = registry.current_flash_attention_impl()
    return _registered[0] if name == NAME else name


def register(cpu: bool) -> Registration:
    registration = Registration(cpu)
    registration._activate()
    return registration
