"""What people wrote or stored with a release keeps working. test/Formats has its files."""

import attn
import pytest
import torch
from harness import describe, is_emulating
from support import ATTENTION, EXAMPLES, ROOT, assert_attention, distances, normal, tool

FORMATS = ROOT / "test" / "Formats"
FIRST = FORMATS / "d18cf07"
SECOND = FORMATS / "86a05f7"
CUBIN = FORMATS / "attention.v1.cubin"
SHAPE = "--shape=B=1,H=2,G=1,M=70,N=90"


def test_stored_cubins_still_run(device):
    if is_emulating():
        assert "check passed" in tool("run", CUBIN, SHAPE, "--device=emulator", "--check")
        return
    q, k, v = (normal(1, 2, 300, 64, device=device) for _ in range(3))
    assert_attention(attn.load(CUBIN)(q, k, v), q, k, v, visible=distances(q, k) >= 0)
    lengths = torch.tensor([300], dtype=torch.int32, device=device)
    assert_attention(
        attn.load(FORMATS / "decode.v1.cubin")(q[:, :, :4], k, v, lengths), q[:, :, :4], k, v
    )


def test_a_stored_split_kernel_still_runs(place):
    q, k, v = (normal(1, 2, length, 64, device=place) for length in (4, 900, 900))
    lengths = torch.tensor([900], dtype=torch.int32, device=place)
    assert_attention(attn.load(SECOND / "decode.cubin")(q, k, v, lengths), q, k, v)


@pytest.mark.parametrize("name", ["gradient.cubin", "gradient.mlir"])
def test_a_stored_gradient_still_runs(place, name):
    *qkv, d_o = (normal(1, 2, 300, 64, device=place) for _ in range(4))
    ours = attn.load(SECOND / name)(*qkv, d_o=d_o)
    exact = [x.double().requires_grad_() for x in qkv]
    o = torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=True)
    for got, wanted in zip(ours, torch.autograd.grad(o, exact, d_o.double()), strict=True):
        torch.testing.assert_close(got.double(), wanted, atol=5e-3, rtol=2e-3)


def test_a_stored_graph_still_runs_and_trains():
    """PyTorch reads only the archives of its own and earlier versions."""
    pytest.importorskip("torch", minversion="2.16")
    model = torch.export.load(SECOND / "graph.pt2").module()
    q, k, v = (normal(1, 2, 40, 16) for _ in range(3))
    o, squares = model(q, k, v)
    assert_attention(o, q, k, v, visible=distances(q, k) >= 0)
    assert torch.equal(squares, q.flatten().float() ** 2)
    assert torch.equal(torch.autograd.grad(model(q.requires_grad_(), k, v)[1].sum(), q)[0], 2 * q)


def test_stored_tuning_still_applies(tmp_path):
    tuning = FORMATS / "attention.v1.tuning.json"
    assert "consumers=3,block=64" in tool("translate", ATTENTION, "--tuning", tuning)
    assert "consumers=3,block=32" in tool(
        "translate", ATTENTION, "--tuning", tuning, "--schedule=block=32"
    )
    assert "consumers=3,block=64" in describe(attn.load(ATTENTION, tuning=tuning), {})["schedule"]
    assert "schedule of another kernel" in tool(
        "translate", EXAMPLES / "window.attn", "--tuning", tuning, fails=True
    )
    (tmp_path / "new.json").write_text('{"version": 2}')
    assert "newer attn" in tool(
        "translate", ATTENTION, "--tuning", tmp_path / "new.json", fails=True
    )


@pytest.mark.hopper
def test_dialect_text_runs(device):
    q, k, v = (normal(1, 2, 300, 64, device=device) for _ in range(3))
    kernel = attn.load(FIRST / "attention.mlir")
    assert_attention(kernel(q, k, v), q, k, v, visible=distances(q, k) >= 0)
    offsets = torch.tensor([0, 300], dtype=torch.int32, device=device)
    o = attn.load(FIRST / "varlen.mlir")(*[x[0].transpose(0, 1) for x in (q, k, v)], offsets)
    assert_attention(o.transpose(0, 1)[None], q, k, v, visible=distances(q, k) >= 0)


@pytest.mark.hopper
def test_dialect_text_with_pages_and_side_by_side(device):
    q, pages = normal(1, 16, 576, device=device), normal(3, 64, 576, device=device)
    table = torch.tensor([[2, 0]], dtype=torch.int32, device=device)
    o = attn.load(FIRST / "latent.mlir")(q, pages, table, table[0, :1] * 50, 0.04)
    cache = pages[[2, 0]].flatten(0, 1)[None, :100]
    assert_attention(o, q, cache, cache[..., :512], scale=0.04)


@pytest.mark.hopper
@pytest.mark.parametrize("source", sorted(FORMATS.rglob("*.mlir")), ids=lambda path: path.name)
def test_stored_text_goes_through_the_pipeline(source):
    assert "wgmma.mma_async" in tool("opt", "--attn-pipeline", input=tool("translate", source))


def test_source_with_flags_for_its_optional_inputs(device):
    q, k, v = (normal(1, 2, 200, 64, device=device) for _ in range(3))
    kernel = attn.load(FIRST / "options.attn", kernel="batched", LEFT=True)
    distance = distances(q, k)
    assert_attention(kernel(q, k, v, left=9), q, k, v, visible=(distance >= 0) & (distance <= 9))


@pytest.mark.parametrize(
    "option",
    [
        "consumers=2",
        "block=32",
        "width=64",
        "stages=1",
        "tile_stages=1",
        "store_cols=0",
        "skip=0",
        "rotate=0",
        "ping_pong=0",
        "overlap=1",
        "guard=0",
        "side_by_side=1",
    ],
)
def test_schedule_options(option):
    assert option in tool("translate", EXAMPLES / "latent.attn", "--schedule", option)
