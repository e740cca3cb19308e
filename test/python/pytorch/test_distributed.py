"""Context parallelism and DTensors, on gloo ranks that each run this file."""

import json
import os

import attn
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import EXAMPLES, ROOT, assert_close, dense, distances, normal, run_python
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import _attention as ring
from torch.distributed.tensor.experimental import context_parallel


def measure_peak(run):
    """The most bytes that `run` holds at once."""
    with torch.profiler.profile(profile_memory=True) as profile:
        result = run()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    changes = [x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())]
    return result, int(torch.tensor(changes).cumsum(0).max())


def run_ring(mesh, causal):
    (q, d_o), (k, v) = normal(2, 1, 4, 768, 32), normal(2, 1, 2, 768, 32)
    exact = [x.double().requires_grad_() for x in (q, k, v)]
    expected = dense(*exact, distances(q, k) >= 0 if causal else None)[0]
    truth = [expected, *torch.autograd.grad(expected, exact, d_o.double())]

    def step():
        inputs = [x.detach().requires_grad_() for x in buffers[:3]]
        o = F.scaled_dot_product_attention(*inputs, is_causal=causal, enable_gqa=True)
        return [o, *torch.autograd.grad(o, inputs, buffers[3])]

    ring._cp_options.enable_load_balance = causal
    buffers = [x.clone() for x in (q, k, v, d_o)]
    with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[2] * 4):
        results, peak = measure_peak(step)
        assert_close(ring.context_parallel_unshard(mesh, results, [2] * 4), truth, steps=0.5)
        with pytest.raises(attn.Error, match="no dropout"):
            F.scaled_dot_product_attention(*buffers[:3], dropout_p=0.1, enable_gqa=True)
    return peak


def compare_sharded(mesh, placements, function, *tensors):
    """The first three are sharded, unless they have one head, and the others are plain."""
    results = []
    for is_sharded in (False, True):
        inputs = [x.clone().requires_grad_() for x in tensors]
        for i in range(3 * is_sharded):
            own = [Replicate() if tensors[i].shape[x.dim] == 1 else x for x in placements]
            inputs[i] = distribute_tensor(tensors[i], mesh, own).requires_grad_()
        o = function(*inputs)
        assert not is_sharded or [*o.placements] == placements
        found = [o, *torch.autograd.grad(o.float().square().sum(), inputs)]
        results.append([x.full_tensor() if hasattr(x, "placements") else x for x in found])
    assert_close(results[1], [x.double() for x in results[0]], steps=0.5)


def run_shards(mesh):
    (q, k, v), sinks, bias = normal(3, 4, 4, 40, 32), torch.randn(4), normal(4, 1, 40, 40)

    def attend(q, k, v, sinks, bias):
        return attn.attention(q, k, v, causal=True, sinks=sinks, bias=bias, alibi=sinks.detach())

    def decode(q, k, v, sinks):
        return attn.decode(q, k, v, sinks=sinks, lengths=torch.tensor([40, 3, 9, 30]))

    meshes = [(mesh, [Shard(0)]), (mesh, [Shard(1)])]
    if mesh.size() == 4:
        meshes = [(init_device_mesh("cpu", (2, 2)), [Shard(0), Shard(1)])]
    for own, placements in meshes:
        compare_sharded(own, placements, attend, q, k, v, sinks, bias)
        compare_sharded(own, placements, attend, q, k[:, :1], v[:, :1], sinks, bias)
        compare_sharded(own, placements, F.scaled_dot_product_attention, q, k, v, bias)
        for groups in (1, 4):
            compare_sharded(
                own, placements, decode, q[:, :, :2], k[:, :groups], v[:, :groups], sinks
            )
    compiled = torch.compile(attn.attention, fullgraph=True, backend="aot_eager")
    compare_sharded(mesh, [Shard(1)], compiled, q, k, v)
    compare_sharded(
        mesh, [Shard(2)], attn.flash.flash_attn_func, *[x.transpose(1, 2) for x in (q, k, v)]
    )

    ones = distribute_tensor(torch.ones(1, 4, 40, 32), mesh, [Shard(1)])
    dropped = F.scaled_dot_product_attention(ones, ones, ones, dropout_p=0.5).full_tensor()
    assert len(dropped[0].flatten(1).unique(dim=0)) == 4
    for x, placement, message in (
        (q, Shard(2), "by batch or by head"),
        (q[:, :3], Shard(1), "evenly"),
        (q[:1], Shard(0), "evenly"),
    ):
        with pytest.raises(attn.Error, match=message):
            attn.attention(*[distribute_tensor(x.contiguous(), mesh, [placement])] * 3)
    with pytest.raises(attn.Error, match="local_map"):
        attn.load(EXAMPLES / "attention.attn")(ones, ones, ones)


def launch(ranks, script):
    options = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
    environment = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    process = run_python("-m", "torch.distributed.run", *options, script, **environment)
    said = process.communicate(timeout=400)[0]
    assert process.returncode == 0
    return said


def test_two_and_four_ranks(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "test" / "python"), prepend=os.pathsep)
    two, four = [json.loads(launch(ranks, __file__)) for ranks in (2, 4)]
    assert all(more < 0.6 * fewer for fewer, more in zip(two, four, strict=True))


def test_the_example():
    assert launch(2, EXAMPLES / "distributed" / "context_parallel.py").count("agrees") == 2


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    world = init_device_mesh("cpu", (dist.get_world_size(),))
    attn.register_torch(cpu=True)
    ring.set_rotate_method("alltoall")
    peaks = [run_ring(world, causal) for causal in (True, False)]
    run_shards(world)
    if dist.get_rank() == 0:
        print(json.dumps(peaks))
    dist.destroy_process_group()
