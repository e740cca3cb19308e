"""What ptxas makes of the examples. These guard speed without a GPU."""

import re
import subprocess

import pytest
from attn._core import native
from support import ATTENTION, EXAMPLES, tool

KERNELS = native.PACKAGE / "kernels"
SOURCES = [path for path in sorted(EXAMPLES.rglob("*.attn")) if "\nkernel " in path.read_text()]
VARIANTS = [
    *([str(path.relative_to(EXAMPLES))] for path in SOURCES),
    *(
        [f"{KERNELS}/{name}.attn", f"--kernel={name}", "-DCAUSAL=True"]
        for name in ("attention", "varlen", "decode")
    ),
    [
        f"{KERNELS}/varlen.attn",
        "--kernel=cached",
        "-DCAUSAL=True",
        "-DPAGE=16",
        "-Dpage_table=True",
    ],
    [f"{KERNELS}/decode.attn", "--kernel=few", "-DPAGE=16", "-Dpage_table=True"],
    [
        f"{KERNELS}/decode.attn",
        "--kernel=few",
        "-Dmost=True",
        "-DCAUSAL=True",
        "-DD=64",
        "-DE=512",
        "-Dqv=True",
        "-DPAGE=16",
        "-Dpage_table=True",
    ],
    [f"{KERNELS}/append.attn", "--kernel=append", "-Dcos=True", "-Dsin=True", "-DROWS=1"],
    [f"{KERNELS}/attention.attn", "-DCAUSAL=True", "-Dmask=True", "-DMASK_SHARED=6"],
    [
        f"{KERNELS}/decode.attn",
        "--kernel=decode",
        "-DPAGE=16",
        "-Dpage_table=True",
        "-DC=e4m3",
        "-Dlengths=True",
    ],
    [f"{KERNELS}/attention.attn", "-Dmask=True"],
    *(
        [f"{KERNELS}/attention.attn", "-DCAUSAL=True", "-DT=e4m3", f"-DD={d}", f"-DFAST={is_fast}"]
        for d, is_fast in [(64, False), (128, False), (128, True), (256, True)]
    ),
    [f"{KERNELS}/merge.attn"],
    [f"{KERNELS}/varlen.attn", "--kernel=varlen", "-Dcu_seqlens_k=True"],
    *(["attention.attn", f"-DD={d}", "-DCAUSAL=False", "-DT=bf16"] for d in (64, 128, 256)),
    ["wide_heads.attn", "-DD=512", "-DE=512"],
    *(["fp8.attn", f"-DD={d}"] for d in (16, 64, 256)),
]


# The bytes that a variant may spill, all kernels and roles together. Any other spills none.
SPILLS = {
    "alibi.attn": 16,
    "backward.attn": 48,
    "fp8.attn": 8,
    "fp8.attn -DD=256": 8,
    "spelled_out.attn": 76,
    "steps/normalize_inside.attn": 44,
    "stick_breaking.attn": 8,
    "kernels/decode.attn --kernel=decode -DPAGE=16 -Dpage_table=True -DC=e4m3 -Dlengths=True": 8,
    "kernels/attention.attn -DCAUSAL=True -DT=e4m3 -DD=64 -DFAST=False": 12,
    "kernels/attention.attn -DCAUSAL=True -DT=e4m3 -DD=128 -DFAST=False": 20,
    "kernels/attention.attn -DCAUSAL=True -DT=e4m3 -DD=256 -DFAST=True": 44,
}


@pytest.mark.parametrize("variant", VARIANTS, ids=" ".join)
def test_spills_and_no_serialised_dot(variant):
    command = [native.NATIVE / "bin" / "attn-translate", *variant, "--explain"]
    result = subprocess.run(command, cwd=EXAMPLES, capture_output=True, text=True, check=True)
    assert "warning" not in result.stderr
    spills = [*map(int, re.findall(r"^spills: (\d+) bytes", result.stdout, re.MULTILINE))]
    assert spills
    assert sum(spills) <= SPILLS.get(" ".join(variant).replace(f"{KERNELS}/", "kernels/"), 0)


@pytest.mark.parametrize(
    ("d", "tiling", "budget"),
    [
        (64, "consumers=3,block=128", 325),
        (128, "consumers=2,block=128", 355),
        (256, "consumers=2,block=64", 265),
    ],
)
def test_inner_loop_budget(d, tiling, budget):
    result = subprocess.run(
        [native.NATIVE / "bin" / "attn-translate", ATTENTION, f"-DD={d}", "--explain"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert result.stderr == ""
    assert tiling in result.stdout and "guard=1" in result.stdout and "rotate=1" in result.stdout
    assert int(re.search(r"inner loop: (\d+) instructions", result.stdout)[1]) <= budget
    # A move to uniform registers means that ptxas takes the loop to be divergent.
    assert "R2UR" not in result.stdout


@pytest.mark.parametrize(("name", "budget"), [("dilated", 650), ("long_net", 900)])
def test_partial_blocks_have_a_budget_too(name, budget):
    said = tool("translate", EXAMPLES.parent / "bench" / "programs" / f"{name}.attn", "--explain")
    assert int(re.search(r"with the mask: (\d+) instructions", said)[1]) <= budget


@pytest.mark.parametrize(
    ("flags", "block"), [(["-DD=64"], 64), (["-DD=128"], 32), (["-DC=e4m3"], 96)]
)
def test_a_split_loop_sizes_its_blocks_by_their_bytes(flags, block):
    kernel = KERNELS / "decode.attn", "--kernel=decode", "-DROWS=8"
    said = tool("translate", *kernel, *flags, "--explain")
    assert f"block={block}," in said and "residents=2" in said


@pytest.mark.parametrize("pinned", ["residents=1", "consumers=2"])
def test_a_lone_thread_block_keeps_large_blocks(pinned):
    said = tool("translate", EXAMPLES / "decode.attn", f"--schedule={pinned}", "--explain")
    assert "block=128," in said and "residents=1" in said


@pytest.mark.parametrize("page", [16, 32, 64])
def test_a_page_is_appended_by_tma(page):
    flags = "--kernel=append", "-Dpage_table=True", f"-DPAGE={page}", f"-DROWS={page}", "--emit=ptx"
    said = tool("translate", KERNELS / "append.attn", *flags, with_messages=True)
    assert "remark" not in said and re.search(r"cp\.async\.bulk\.tensor\.\dd\.global", said)


def test_a_choice_of_halves_does_not_widen_them():
    said = tool("translate", EXAMPLES / "dropout.attn", "--explain")
    mix = re.search(r"inner loop: .*\n  mix: (.*)", said)[1]
    assert "MUFU 64" in mix and "F2FP 32" in mix and "R2P" in mix and "HADD2" not in mix


@pytest.mark.parametrize(
    ("example", "arch", "expected"),
    [
        # Its block is longer than the way around a tile without blocks.
        ("softcap", "sm_90a", {"HGMMA 16", "MUFU 192"}),
        # A branch leads around its softmax.
        ("attention", "sm_80", {"HMMA 256", "MUFU 64"}),
        ("matmul", "sm_120", {"HMMA 128"}),
    ],
)
def test_the_inner_loop_is_a_whole_block(example, arch, expected):
    said = tool("translate", EXAMPLES / f"{example}.attn", f"--arch={arch}", "--explain")
    assert expected <= set(re.search(r"inner loop: .*\n  mix: (.*)", said)[1].split(", "))


def test_the_buffer_of_stores_has_no_type():
    said = tool("translate", ATTENTION, "-DD=128", "-DT=bf16", "--explain")
    assert "'output' has 1 buffer(s) of 128 x 256 bytes" in said


@pytest.mark.parametrize("d", [64, 128])
def test_the_backward_pass_has_one_loop(d):
    command = [native.NATIVE / "bin" / "attn-translate", KERNELS / "attention.attn", f"-DD={d}"]
    flags = ["-DCAUSAL=True", "--grad=q,k,v", "--grad-of=o", "--explain"]
    result = subprocess.run(command + flags, capture_output=True, text=True, check=True)
    assert result.stderr == ""
    assert "one loop computes several sums" in result.stdout
    assert "a partner" in result.stdout
    assert "'attn_" not in result.stdout
    assert d > 64 or "LDL" not in result.stdout


@pytest.mark.parametrize(
    "flags",
    [["-DT=e4m3"], ["-DPAGE=1", "-Dpage_table=True"], ["-Dmask=True"], ["--grad=q,k,v"]],
    ids=" ".join,
)
def test_no_role_seems_to_diverge(flags):
    """Such a role loses its uniform registers, and a helper then spills."""
    code = tool("translate", KERNELS / "attention.attn", "-DCAUSAL=True", *flags, "--emit=sass")
    assert "HGMMA" in code
    assert "BRA.DIV" not in code


def test_a_carried_scan_leaves_the_gradient_its_own_tiles():
    said = tool("translate", EXAMPLES / "stick_breaking.attn", "--grad")
    assert "!attn.range<64, cols>" in said


def test_machine_code_names_source_lines():
    listing = tool("translate", ATTENTION, "-DD=64", "--emit=sass")
    assert (
        re.search(r'attention.attn", line 12\n(.*\n){0,8}.*HGMMA', listing) and "UTMALDG" in listing
    )


def test_a_spill_is_reported():
    result = subprocess.run(
        [
            native.NATIVE / "bin" / "attn-translate",
            EXAMPLES / "spelled_out.attn",
            "--schedule=consumers=3,block=128",
            "--explain",
        ],
        capture_output=True,
        text=True,
        check=True,
    )
    said = re.search(r"spelled_out.attn:\d+:\d+: warning: this kernel spills (\d+) ", result.stderr)
    assert f"spills: {said[1]} bytes" in result.stdout
