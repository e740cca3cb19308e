"""Causal attention over a sequence that is split among ranks.

    torchrun --nproc-per-node 2 split_sequence.py

Each rank holds a slice of q, k and v. The keys and values go round, and attn.merge combines
what a rank's queries see of each slice. Gradients flow back through the outputs and the
log-sum-exps. CPU tensors use gloo, and CUDA tensors NCCL.
"""

import os
from typing import Any

import attn
import torch
import torch.distributed as dist


class Gather(torch.autograd.Function):
    """Every rank gets every slice, and a slice's owner gets the sum of its gradients."""

    @staticmethod
    def forward(ctx: Any, own: torch.Tensor) -> torch.Tensor:
        slices = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(slices, own)
        return torch.stack(slices)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> torch.Tensor:
        total = gradients[0].float().contiguous()
        dist.all_reduce(total)
        return total[dist.get_rank()]


def attend_across_ranks(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    rank = dist.get_rank()
    slices = Gather.apply(torch.stack([k, v]))  # type: ignore[no-untyped-call]
    parts = [
        attn.attention(q, *slices[owner], causal=owner == rank, return_lse=True)
        for owner in range(rank + 1)
    ]
    outputs, lses = zip(*parts, strict=True)
    return attn.merge(outputs, lses, transposed=False)[0]


def main() -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"])
    device = f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu"
    dist.init_process_group("nccl" if has_gpus else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    whole = torch.randn(3, 1, 2, 200 * ranks, 64).half().to(device)
    own = whole.chunk(ranks, -2)[rank].clone().requires_grad_()
    exact = whole.double().requires_grad_()
    # A few steps of gradient descent, on the slices and on the whole sequence.
    for _ in range(3):
        o = attend_across_ranks(*own)
        expected = torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=True)
        for inputs, output in ((own, o), (exact, expected)):
            (gradient,) = torch.autograd.grad(output.square().sum(), inputs)
            inputs.data -= 0.05 * gradient
        for part, truth in ((o, expected), (own, exact)):
            torch.testing.assert_close(
                part.double(), truth.chunk(ranks, -2)[rank], atol=4e-3, rtol=4e-3
            )
    print(f"rank {rank} agrees with attention over the whole sequence, and learns alike")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
