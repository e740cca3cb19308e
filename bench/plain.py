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

from .race import Entries, Problem, Runner, get_checked

HEADLINE_SHAPES = [(4, 32, 4096, 64), (2, 16, 8192, 128), (1, 8, 16384, 256)]
MODEL_SHAPES = [
    *[(b, h, h, n, d, d) for b, h, n, d in HEADLINE_SHAPES],
    (1, 16, 16, 8192, 192, 128),
    (3, 28, 4, 3000, 128, 128),
    (2, 32, 8, 8192, 128, 128),
    (2, 16, 2, 4096, 256, 256),
    (16, 12, 12, 1024, 64, 64),
    (16, 16, 16, 1024, 128, 128),
    (1, 4, 4, 65536, 256, 256),
    (2, 16, 16, 8192, 80, 80),
    (2, 16, 16, 8192, 96, 96),
]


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


def flex_on_both(prepare: Callable[..., Runner], *arguments: Any, **options: Any) -> Entries:
    """FlexAttention on Triton, and on FlashAttention-4."""
    on_triton = functools.partial(prepare, *arguments, **options)
    flash = {"BACKEND": "FLASH"}
    return {
        "FlexAttention": on_triton,
        "FlexAttention on FA4": lambda: functools.partial(on_triton(), kernel_options=flash),
    }


def unfused(q: Any, k: Any, v: Any, causal: bool) -> Runner:
    hidden = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1) & causal
    return lambda: (q * q.shape[3] ** -0.5 @ k.mT).masked_fill_(hidden, -torch.inf).softmax(-1) @ v


def triton(q: Any, k: Any, v: Any, causal: bool) -> Runner:
    from .triton_attention import attention

    return functools.partial(attention, q, k, v, causal)


def flash_attention(module: str, q: Any, k: Any, v: Any, causal: bool, **options: bool) -> Runner:
    function = importlib.import_module(module).flash_attn_func
    views = [x.transpose(1, 2) for x in (q, k, v)]
    return lambda: get_checked(function(*views, causal=causal, **options)).transpose(1, 2)


def flash_attention_packed(
    module: str, inputs: Sequence[Any], offsets: Any, **options: bool
) -> Runner:
    function = importlib.import_module(module).flash_attn_varlen_func
    longest = int(offsets.diff().max())
    sequences = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "causal": True, **options}
    return lambda: function(*inputs, max_seqlen_q=longest, max_seqlen_k=longest, **sequences)


FLASH = {"FlashAttention-3": "flash_attn_interface", "FlashAttention-4": "flash_attn.cute"}
PEERS: dict[str, Callable[..., Runner]] = {
    "attn": lambda q, k, v, causal: functools.partial(attn.attention, q, k, v, causal=causal),
    "cuDNN": functools.partial(pytorch, SDPBackend.CUDNN_ATTENTION),
    "PyTorch flash": functools.partial(pytorch, SDPBackend.FLASH_ATTENTION),
    **{name: functools.partial(flash_attention, module) for name, module in FLASH.items()},
    "FlexAttention": lambda q, k, v, causal: flex(
        q, k, v, (lambda b, h, i, j: j <= i) if causal else None
    ),
    "Triton": triton,
    "unfused": unfused,
}


def random_inputs(shape: Sequence[int], dtype: Any = torch.half) -> list[Any]:
    return [torch.randn(shape, dtype=dtype, device="cuda") for _ in range(3)]


def _problem(name: str, inputs: Sequence[Any], causal: bool, peers: Sequence[str]) -> Problem:
    q, k, v = inputs
    flops = 2 * q[..., 0].numel() * k.shape[2] * (q.shape[3] + v.shape[3]) / (2 if causal else 1)
    entries: Entries = {peer: functools.partial(PEERS[peer], *inputs, causal) for peer in peers}
    return Problem(name, flops, entries, inputs=inputs)


def headline() -> Iterator[Problem]:
    for shape in HEADLINE_SHAPES:
        yield _problem(str(shape), random_inputs(shape), True, list(PEERS))


def shapes() -> Iterator[Problem]:
    """The shapes that models have, in bf16: batch, heads, key heads, length, D and E."""
    fastest = ["attn", "cuDNN", *FLASH]
    for causal, (b, h, g, n, d, e) in [
        *[(True, shape) for shape in MODEL_SHAPES],
        *[(False, shape) for shape in MODEL_SHAPES[:3]],
    ]:
        sizes = (b, h, n, d), (b, g, n, d), (b, g, n, e)
        inputs = [torch.randn(each, dtype=torch.bfloat16, device="cuda") for each in sizes]
        heads, width = f"{h}/{g}" if g < h else h, f"{d}/{e}" if e != d else d
        name = f"({b}, {heads}, {n}, {width})" + ", not causal" * (not causal)
        yield _problem(name, inputs, causal, fastest)
    lengths = [700, 2200, 400, 1511, 8192, 2189, 1192]
    offsets = torch.tensor([0, *lengths], device="cuda").cumsum(0).int()
    for d in (64, 128, 256):
        q, k, v = packed = random_inputs((sum(lengths), 2048 // d, d), torch.bfloat16)
        run = functools.partial(attn.attention_varlen, q, k, v, offsets, offsets, causal=True)
        entries: Entries = {"attn": functools.partial(functools.partial, run)}
        for name, module in FLASH.items():
            entries[name] = functools.partial(flash_attention_packed, module, packed, offsets)
        flops = 2.0 * 2048 * sum(n * (n + 1) for n in lengths)
        yield Problem(f"packed, D={d}", flops, entries, inputs=packed)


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
