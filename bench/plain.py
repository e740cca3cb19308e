"""Problems of plain attention, and the peers that solve them."""

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attn
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from .race import Entries, Problem, Runner

HEADLINE_SHAPES = [(4, 32, 4096, 64), (2, 16, 8192, 128), (1, 8, 16384, 256)]


def pytorch(backend: Any, q: Any, k: Any, v: Any, causal: bool, **options: Any) -> Runner:
    def run() -> Any:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1], **options
            )

    return run


def flex(
    q: Any, k: Any, v: Any, mask: Callable[..., Any] | None, edit: Callable[..., Any] | None = None
) -> Runner:
    """Compiled, with its block mask built beforehand and not timed."""
    torch._dynamo.reset()
    blocks = mask and create_block_mask(mask, None, None, q.shape[2], k.shape[2])
    return functools.partial(
        torch.compile(flex_attention, dynamic=False), q, k, v, score_mod=edit, block_mask=blocks
    )


def unfused(q: Any, k: Any, v: Any, causal: bool) -> Runner:
    hidden = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1) & causal
    return lambda: (q * q.shape[3] ** -0.5 @ k.mT).masked_fill_(hidden, -torch.inf).softmax(-1) @ v


def triton(q: Any, k: Any, v: Any, causal: bool) -> Runner:
    from .triton_attention import attention

    return functools.partial(attention, q, k, v, causal)


def flash_attention_3(q: Any, k: Any, v: Any, causal: bool) -> Runner:
    function = importlib.import_module("flash_attn_interface").flash_attn_func
    views = [x.transpose(1, 2) for x in (q, k, v)]
    return lambda: function(*views, causal=causal).transpose(1, 2)


PEERS: dict[str, Callable[..., Runner]] = {
    "attn": lambda q, k, v, causal: functools.partial(attn.attention, q, k, v, causal=causal),
    "cuDNN": functools.partial(pytorch, SDPBackend.CUDNN_ATTENTION),
    "PyTorch flash": functools.partial(pytorch, SDPBackend.FLASH_ATTENTION),
    "FlashAttention-3": flash_attention_3,
    "FlexAttention": lambda q, k, v, causal: flex(
        q, k, v, (lambda b, h, i, j: j <= i) if causal else None
    ),
    "Triton": triton,
    "unfused": unfused,
}


def random_inputs(shape: Sequence[int], dtype: Any = torch.half) -> list[Any]:
    return [torch.randn(shape, dtype=dtype, device="cuda") for _ in range(3)]


def _problem(name: str, inputs: Sequence[Any], causal: bool, peers: Sequence[str]) -> Problem:
    flops = 4 * inputs[0].numel() * inputs[1].shape[2] / (2 if causal else 1)
    entries: Entries = {peer: functools.partial(PEERS[peer], *inputs, causal) for peer in peers}
    return Problem(name, flops, entries, inputs=inputs)


def headline() -> Iterator[Problem]:
    for shape in HEADLINE_SHAPES:
        yield _problem(str(shape), random_inputs(shape), True, list(PEERS))


def long() -> Iterator[Problem]:
    for n in (8000, 80000):
        yield _problem(f"N={n}", random_inputs((1, 16, n, 128)), True, ["attn", "cuDNN"])


def sharp() -> Iterator[Problem]:
    for shape, factor in itertools.product(HEADLINE_SHAPES, (3, 5, 8)):
        q, k, v = random_inputs(shape)
        yield _problem(f"{shape} q*{factor}", (q * factor, k, v), True, ["attn", "cuDNN"])


def sweep() -> Iterator[Problem]:
    """16k tokens of 2048 channels."""
    lengths = [512 << i for i in range(6)]
    for dtype, d, causal, n in itertools.product(
        (torch.half, torch.bfloat16), (64, 128, 256), (True, False), lengths
    ):
        name = f"{dtype} D={d} {'causal' if causal else 'full'} N={n}".removeprefix("torch.")
        yield _problem(
            name, random_inputs((16384 // n, 2048 // d, n, d), dtype), causal, ["attn", "cuDNN"]
        )


def layouts() -> Iterator[Problem]:
    for shape in HEADLINE_SHAPES:
        inputs = q, k, v = random_inputs(shape)
        others = {
            "37 tokens fewer": [x[:, :, :-37].contiguous() for x in inputs],
            "grouped by 4": [q, k[:, ::4].contiguous(), v[:, ::4].contiguous()],
            "length before heads": [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs],
        }
        problem = _problem(str(shape), inputs, True, ["attn"])
        problem.entries |= {
            name: functools.partial(PEERS["attn"], *other, True) for name, other in others.items()
        }
        q, k, v = (x.transpose(1, 2).flatten(0, 1).contiguous() for x in inputs)
        offsets = torch.arange(shape[0] + 1, dtype=torch.int32, device="cuda") * shape[2]
        run = functools.partial(attn.attention_varlen, q, k, v, offsets, offsets, causal=True)
        problem.entries["packed"] = functools.partial(functools.partial, run)
        problem.unchecked = ("37 tokens fewer", "grouped by 4", "packed")
        yield problem
