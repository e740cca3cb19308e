"""What torch.compile recomputes, and what it keeps on disk."""

import math
import shutil

import attn
import pytest
import torch
import torch._functorch.config
from attn import flash
from attn._core import native
from support import normal, run_python
from torch.utils.checkpoint import checkpoint

LENGTH = 32


def by_flash(q, k, v):
    return flash.flash_attn_func(*[x.transpose(1, 2) for x in (q, k, v)], 0.5).transpose(1, 2)


def by_sdpa(q, k, v):
    return attn.scaled_dot_product_attention(q, k, v, dropout_p=0.5)


def checkpointed(q, k, v):
    return checkpoint(by_sdpa, q, k, v, use_reentrant=False)


def compile_whole(function):
    torch._dynamo.reset()
    return torch.compile(function, fullgraph=True)


def make_inputs(place):
    """With these values the output is the weights, so it shows the mask."""
    q, k = normal(2, 1, 2, LENGTH, LENGTH, dtype=torch.float32, device=place) / 2
    return q, k, torch.eye(LENGTH, device=place).expand_as(q).clone()


@pytest.mark.parametrize(
    ("function", "budget"),
    [
        *[(by_sdpa, x) for x in (0, 0.01, 0.5, 1)],
        (by_flash, 0.5),
        (checkpointed, 0),
        (checkpointed, 0.5),
    ],
)
def test_dropout_uses_its_masks_again(place, function, budget):
    q, k, v = make_inputs(place)
    model = compile_whole(lambda q, k, v: (function(q, k, v).sin(), function(q, k, v).sin()))
    masks = []
    with torch._functorch.config.patch(activation_memory_budget=budget):
        for _ in range(2):
            outputs = model(q, k, v.requires_grad_())
            (d_v,) = torch.autograd.grad(sum(o.sum() for o in outputs), v)
            masks += [o != 0 for o in outputs]
            weights = (q @ k.mT / math.sqrt(LENGTH)).softmax(-1)
            exact = sum((weights * kept * 2 @ v).sin().sum() for kept in masks[-2:])
            torch.testing.assert_close(d_v, torch.autograd.grad(exact, v)[0], atol=1e-3, rtol=0)
    assert len({str(kept.tolist()) for kept in masks}) == 4


@pytest.mark.parametrize("budget", [0, 0.5])
def test_dropout_in_a_frozen_layer(place, budget):
    """It has no backward pass, but the next layer's may run it again."""
    q, k, v = make_inputs(place)
    factor = torch.ones_like(v, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        o = compile_whole(lambda factor: by_sdpa(q, k, v) * factor)(factor)
        assert torch.equal(torch.autograd.grad(o.sum(), factor)[0], o)


def test_an_exported_graph_draws_its_seed_as_a_call_does(place):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return by_sdpa(q, k, v)

    inputs, results = make_inputs(place), []
    program = torch.export.export(Model(), inputs)
    for function in (by_sdpa, program.module(), program.run_decompositions().module()):
        torch.manual_seed(1)
        results.append(torch.stack([function(*inputs), function(*inputs)]))
    assert all(torch.equal(each, results[0]) for each in results) and not torch.equal(*results[0])


def test_the_disk_cache_ends_with_an_upgrade(tmp_path):
    """Each run prints its hits, for a model and for its stored graph."""
    script = f"""import attn, os, torch
from torch._dynamo.utils import counters
class Model(torch.nn.Module):
    def forward(self, q):
        return attn.attention(q, q, q)
q, path = torch.ones(1, 1, 8, 16, requires_grad=True), "{tmp_path}/model.pt2"
if not os.path.exists(path):
    torch.export.save(torch.export.export(Model(), (q,)), path)
for model, x in ((torch.export.load(path).module(), q), (Model(), q[:, :, 1:])):
    counters.clear()
    torch.compile(model, dynamic=False)(x).sum().backward()
    print(counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"])
"""
    upgraded = tmp_path / "upgraded"
    shutil.copytree(native.PACKAGE, upgraded / "attn", ignore=shutil.ignore_patterns("lib", "bin"))
    (library := upgraded / "attn" / "lib" / native.LIBRARY.name).parent.mkdir()
    script = f"import sys; sys.path.insert(0, '{upgraded}')\n{script}"

    def count_hits():
        process = run_python("-c", script, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))
        return [int(hits) for hits in process.communicate()[0].split()]

    shutil.copyfile(native.LIBRARY, library)
    assert count_hits() == [0] * 4 and min(count_hits()[1::2]) > 0
    with library.open("ab") as file:
        file.write(b"\0")
    assert count_hits() == [0] * 4


def test_a_process_may_start_with_a_compiled_call():
    script = """import attn, torch
def model(q, cache, lengths):
    attn.append(cache, q.detach(), lengths)
    return attn.attention(q, q, q)
q, cache = torch.ones(1, 1, 8, 16, requires_grad=True), torch.zeros(1, 1, 8, 16)
o = torch.compile(model, fullgraph=True, backend="aot_eager")(q, cache, torch.tensor([8]).int())
print(torch.allclose(o, q) and torch.equal(cache, q))"""
    assert run_python("-c", script).communicate()[0] == "True\n"
