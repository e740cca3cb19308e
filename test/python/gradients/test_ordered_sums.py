"""Thread blocks that add to one gradient in turn: the bits repeat, and nobody waits for ever."""

import re

import attn
import pytest
import torch
from gallery import make_cases
from harness import emulating, on_blocks
from support import ATTENTION, EXAMPLES, differentiate, normal, tool

# Between them, tiles skip their first blocks, their last ones, some in between, and all.
MASKS = ["attention", "window", "window_sinks", "chunked", "documents"]


def prepare(name, device, length):
    case = make_cases(length, length, device, heads=2 if device == "cuda" else 1)[name]
    kernel, weights = attn.load(EXAMPLES / f"{name}.attn", deterministic=True), []
    floats = case.get_floats()

    def run(*tensors):
        return kernel(**case.arguments | dict(zip(floats, tensors, strict=True)))

    return lambda: differentiate(run, floats.values(), weights)


@pytest.mark.hopper
def test_the_explanation_names_the_choice():
    def explain(*flags):
        return tool("translate", ATTENTION, "--grad=q,k,v", "--explain", *flags)

    assert "to memory, in a fixed order" in explain("--deterministic")
    assert "to memory, in a fixed order" in explain("--deterministic", "-DD=64")
    assert "a loop of its own, since" in explain("--deterministic", "-DD=512")


@pytest.mark.emulator
@pytest.mark.parametrize("name", MASKS)
def test_any_order_of_events(name):
    run, results = prepare(name, "cpu", 500), []
    for seed in range(3):
        with emulating(seed), on_blocks(1 + 3 * seed // 2):
            results.append(run())
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


@pytest.mark.parametrize("where", [pytest.param("gpu", marks=pytest.mark.gpu), "emulator"])
@pytest.mark.hopper
def test_a_loader_signals_where_no_warp_is_spare(where):
    """The copier of 8-bit tiles takes two of the helper warps."""
    flags = [EXAMPLES / "fp8.attn", "-DD=64", "--grad=q,k,v", "--deterministic"]
    assert "in a fixed order" in tool("translate", *flags, "--explain")
    call = ["--shape=B=1,H=2,N=400", "--blocks=3", f"--device={where}", "--check"]
    assert "check passed" in tool("run", *flags, *call)


@pytest.mark.emulator
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"(ld.acquire.*), i1 [^)]*\)", r"\1, i1 false)", "adds to a place out of turn"),
        (r".*call void @llvm.nvvm.cp.async.bulk.wait.group\(.*", "", "adds to a place out of turn"),
        (
            r"(st.release.*), i1 [^)]*\)",
            r"\1, i1 false)",
            "deadlock(.|\n)*waits for an earlier tile",
        ),
    ],
    ids=["no wait", "told before it has landed", "never told"],
)
def test_a_planted_wrong_order(pattern, replacement, message):
    run = prepare("attention", "cpu", 600)
    with pytest.raises(attn.Error, match=message):
        for seed in range(6):
            with emulating(seed, lambda text: re.sub(pattern, replacement, text)), on_blocks(4):
                run()


@pytest.mark.gpu
@pytest.mark.parametrize("name", MASKS)
def test_a_thousand_repeats(name):
    """Some are on one SM, and some beside another stream's kernels."""
    run, other = prepare(name, "cuda", 3000), torch.cuda.Stream()
    first, x = run(), normal(4096, 4096, device="cuda")
    torch.cuda.synchronize()
    for i in range(1000):
        if i % 3 == 0:
            with torch.cuda.stream(other):
                torch.mm(x, x)
        with on_blocks({0: 1, 1: 5}.get(i % 100, 0)):
            assert all(map(torch.equal, run(), first))
