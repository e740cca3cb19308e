"""Causal attention over a sequence that is split among ranks, on PyTorch's context parallelism.

    torchrun --nproc-per-node 2 context_parallel.py

Each rank holds a slice of q, k and v. PyTorch passes the keys and values round a ring, and attn
computes each step of it. CUDA tensors use NCCL, and with too few GPUs CPU tensors use gloo.
"""

import os

import attn
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import (
    context_parallel_unshard,
    set_rotate_method,
)


def main() -> None:
    ranks = int(os.environ["WORLD_SIZE"])
    device = "cuda" if torch.cuda.device_count() >= ranks else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (ranks,))

    torch.manual_seed(0)
    q, k, v, d_o = torch.randn(4, 1, 2, 1024, 64).bfloat16().to(device)
    exact = [x.double().requires_grad_() for x in (q, k, v)]
    expected = F.scaled_dot_product_attention(*exact, is_causal=True)
    expected.backward(d_o.double())

    attn.register_torch(cpu=device == "cpu")
    # By default, every rank would gather all keys and values.
    set_rotate_method("alltoall")
    q, k, v, d_o = buffers = [x.clone() for x in (q, k, v, d_o)]
    with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[2] * 4):
        # In here, each of the buffers is this rank's slice.
        inputs = [x.detach().requires_grad_() for x in (q, k, v)]
        o = F.scaled_dot_product_attention(*inputs, is_causal=True)
        o.backward(d_o)
        whole = context_parallel_unshard(mesh, [o, *[x.grad for x in inputs]], [2] * 4)

    for ours, truth in zip(whole, [expected, *[x.grad for x in exact]], strict=True):
        torch.testing.assert_close(ours.double(), truth, atol=3e-2, rtol=2e-2)
    print(f"rank {dist.get_rank()} agrees with attention over the whole sequence")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
