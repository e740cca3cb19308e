"""Plants one fault at a time in the lowered kernel, which the emulator must then report."""

import re

import attn
import pytest
import torch
from harness import emulating
from support import ATTENTION, EXAMPLES, assert_attention, distances, normal, tool

pytestmark = [pytest.mark.emulator, pytest.mark.hopper]
SCHEDULE = "consumers=2,block=128,stages=2,rotate=0"
SWIZZLE_128, SWIZZLE_64 = 1 << 62, 2 << 62


def reswizzle(match):
    descriptor = int(match[0])
    return str(descriptor - SWIZZLE_128 + SWIZZLE_64 - (1 << 64))


def plant(pattern, replacement):
    def edit(llvm_ir):
        planted, count = re.subn(pattern, replacement, llvm_ir)
        assert count > 0
        return planted

    return edit


FAULTS = {
    "wrong phase": (
        r'(try_wait.*"\(i32 \d+, i32) 1\)',
        r"\1 0)",
        r"deadlock(.|\n)*attention.attn:6: the planner waits for a buffer to be released(.|\n)*",
    ),
    "missing wait": (
        r".*call void @llvm.nvvm.wgmma.wait_group.*",
        "",
        r"attention.attn:\d+: consumer \d reads the result of a dot before its wait",
    ),
    "missing barrier": (
        r".*mbarrier.try_wait.*\(i32 %.*",
        "",
        r"never written|still writing|still reads|more often|deadlock",
    ),
    "wrong swizzle": (
        r"46116862933\d{8}",
        reswizzle,
        r"attention.attn:12: consumer \d uses a descriptor without the 128-byte swizzle",
    ),
    "too many bytes": (
        r"(expect.tx.*i32) 16384",
        r"\1 16400",
        r"deadlock(.|\n)*consumer 0 waits for",
    ),
    "too few bytes": (
        r"(expect.tx.*i32) 16384",
        r"\1 8192",
        r"loader \d copies more bytes than its mbarrier expects",
    ),
    "missing fence": (
        r".*call void @llvm.nvvm.fence.proxy.*",
        "",
        r"attention.attn:17: .* without a proxy fence",
    ),
    "counters reset too soon": (r".*fence.acquire.gpu.*", "", "resets a counter without a fence"),
    "stray store": (
        r"(st.global.u32.*\(i64) %\d+",
        r"\1 4096",
        r"attention.attn:18: consumer \d writes outside every output",
    ),
    "outside shared memory": (
        r"(stmatrix.*\(ptr addrspace\(3\)) (?:nonnull )?%\d+",
        r"\1 null",
        r"outside shared memory",
    ),
    "unknown instruction": (r"prefetch.tensormap", "multimem.st", r"does not model.*multimem"),
}


@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_planted_fault(fault):
    q, k, v = (normal(1, 1, 700, 64) for _ in range(3))
    kernel = attn.load(ATTENTION, schedule=SCHEDULE)
    if fault is None:
        with emulating(3):
            assert_attention(kernel(q, k, v), q, k, v, visible=distances(q, k) >= 0)
        return
    pattern, replacement, message = FAULTS[fault]
    with emulating(3, plant(pattern, replacement)), pytest.raises(attn.Error, match=message):
        kernel(q, k, v)


def test_a_read_needs_a_fence_before_the_next_copy():
    kernel = attn.compile(
        """
kernel sums(x: f16[N, 64]) -> (y: f32[64, 64]):
    for _ in parallel(1):
        total = zeros(64, 64)
        for i in range(N // 64):
            total += x[arange(64) + 64 * i, :]
        y[:, :] = total
""",
        schedule="stages=1",
    )
    with (
        emulating(1, plant(*FAULTS["missing fence"][:2])),
        pytest.raises(attn.Error, match="overwrite what a thread read"),
    ):
        kernel(normal(256, 64))


def test_a_copy_writes_whole_pieces():
    """Without its check for a ragged row, the store is the one that a GPU gets wrong."""
    x, w, wide = normal(64, 64), normal(64, 100), torch.zeros(64, 128, dtype=torch.half)
    edit = plant(r"(= and i64 %\d+), 7\b(.*\n.*icmp eq)", r"\1, 0\2")
    with emulating(1, edit), pytest.raises(attn.Error, match="outside every output"):
        attn.load(EXAMPLES / "matmul.attn")(x, w, torch.zeros(100), y=wide[:, :100])


def test_early_release(tmp_path):
    passes = "attn-size-tiles,attn-fuse-tiles,attn-skip-blocks,attn-number-streams,attn-make-persistent,attn-split-masked,canonicalize,convert-attn-to-hopper,hopper-split-roles"
    source = tool(
        "translate", ATTENTION, "-DD=64", "--schedule", SCHEDULE + ",stages=1,ping_pong=0"
    )
    roles = tool("opt", f"--pass-pipeline=builtin.module(attn.kernel({passes}))", input=source)
    planted, count = re.subn(r"(.*hopper.await.*\n)(.*hopper.release.*\n)", r"\2\1", roles)
    assert count > 0
    run = [tmp_path / "roles.mlir", "--device=emulator", "--shape=B=1,H=2,G=2,M=900,N=900"]
    run[0].write_text(roles)
    assert "ran on the emulator" in tool("run", *run)
    run[0].write_text(planted)
    assert "overwrites a slot while a dot or a store still reads it" in tool(
        "run", *run, fails=True
    )
