"""Causal attention over a sequence that is split among ranks.

    torchrun --nproc-per-node 2 split_sequence.py

Each rank holds a slice of q, k and v. The keys and values go round, and attn.merge combines
what a rank's queries see of each slice. CPU tensors use gloo, and CUDA tensors NCCL.
"""

import os

import attn
import torch
import torch.distributed as dist


def attend_across_ranks(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    rank = dist.get_rank()
    parts = []
    for owner in range(dist.get_world_size()):
        shared = torch.stack([k, v])
        dist.broadcast(shared, owner)
        if owner <= rank:
            parts.append(attn.attention(q, *shared, causal=owner == rank, return_lse=True))
    outputs, lses = zip(*parts, strict=True)
    return attn.merge(outputs, lses)[0]


def main() -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"])
    device = f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu"
    dist.init_process_group("nccl" if has_gpus else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    whole = torch.randn(3, 1, 2, 200 * ranks, 64).half().to(device)
    o = attend_across_ranks(*whole.chunk(ranks, -2)[rank])
    expected = torch.nn.functional.scaled_dot_product_attention(*whole.double(), is_causal=True)
    torch.testing.assert_close(o.double(), expected.chunk(ranks, -2)[rank], atol=2e-3, rtol=2e-3)
    print(f"rank {rank} agrees with attention over the whole sequence")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
