"""attn-translate and attn-run, as a user calls them."""

import itertools
import json
import os
import pty
import re
import shutil
import subprocess

import attn
import numpy
import pytest
import torch
from attn._core import native
from harness import runs_hopper
from support import ATTENTION, EXAMPLES, ROOT, assert_attention, dense, distances, normal, tool

FORMATS = ROOT / "test" / "Formats"
CUBIN = FORMATS / "attention.v1.cubin"
SHAPE = "--shape=B=1,H=2,G=1,M=70,N=90"
ON_CPU = "--device=interpreter"


def test_every_stage_compiles_on(tmp_path):
    small = ["-DD=16", "--schedule=consumers=1,block=16,rotate=0"]
    for stage in ("mlir", "nvvm"):
        path = tmp_path / f"{stage}.mlir"
        tool("translate", ATTENTION, *small, f"--emit={stage}", "-o", path)
        assert "wgmma.mma_async" in tool("translate", path, "--emit=ptx")
    assert "llvm.nvvm.cp.async.bulk" in tool("translate", ATTENTION, *small, "--emit=llvm")
    assert "llvm.func @attention_kernel" in tool("opt", tmp_path / "mlir.mlir", "--attn-pipeline")


@pytest.mark.parametrize(("seconds", "is_said"), [(0, False), (3, True)])
def test_a_long_compile_says_so_on_a_terminal(seconds, is_said, tmp_path):
    (ptxas := tmp_path / "ptxas").write_text(f"#!/bin/sh\nsleep {seconds}\n")
    ptxas.chmod(0o755)
    (source := tmp_path / "copy.attn").write_text(
        "kernel k(x: f32[N]) -> (y: f32[N]):\n    for i in parallel(N):\n        y[i] = x[i]\n"
    )
    screen, terminal = pty.openpty()
    subprocess.run(
        [native.NATIVE / "bin" / "attn-translate", source, "--emit=ptx", "-o", os.devnull],
        stderr=terminal,
        env=os.environ | {"ATTN_PTXAS": str(ptxas)},
        check=True,
    )
    os.write(terminal, b"end")
    assert (b"attn: still compiling" in os.read(screen, 1000)) == is_said


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("    ", "\t"),
        lambda text: text.replace("\n", "  \n"),
        lambda text: text.replace("Fused", "Σ naïve 注意"),
        str.rstrip,
    ],
)
def test_editors_change_nothing(resave, tmp_path):
    path = tmp_path / "saved.attn"
    path.write_bytes(resave(ATTENTION.read_text()).encode())
    assert tool("translate", path) == tool("translate", ATTENTION)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 300000, "larger than 256 KiB"),
        ("x = " + "(" * 5000 + "1" + ")" * 5000, "nested more than 100 deep"),
        ("", "has no kernel"),
    ],
    ids=["long", "deep", "empty"],
)
def test_refused_source(text, message, tmp_path):
    (tmp_path / "bad.attn").write_text(text)
    assert message in tool("translate", tmp_path / "bad.attn", fails=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-DQ=1"], "has no parameter 'Q'; it has T, D, CAUSAL"),
        (["-DT=3"], "'T' takes a type"),
        (["--kernel=other"], "has no kernel 'other'"),
        (["--schedule=blocks=1"], "unknown schedule option 'blocks'"),
        (["--schedule=block=17"], "in steps of 16"),
        (["--schedule=stages=8,block=128,consumers=2", "--emit=ptx"], "'k' takes 262144 bytes"),
        (
            ["--schedule=consumers=3,block=128,rotate=1", "--emit=ptx"],
            "this tile of 192 x 128 f32 takes 64",
        ),
        (["--tuning", ATTENTION], "attention.attn:1:1: this is not JSON"),
        (["-o", "/nonexistent/folder/out.mlir"], "cannot write"),
    ],
)
def test_translate_errors(arguments, message):
    assert message in tool("translate", ATTENTION, *arguments, fails=True)


def test_a_failure_loses_nothing(tmp_path):
    source, output = tmp_path / "kernel.attn", tmp_path / "kernel.cubin"
    source.write_text("kernel")
    output.write_text("old")
    tool("translate", source, "-o", output, fails=True)
    shutil.copy(ATTENTION, source)
    assert "will not overwrite" in tool("translate", source, "-o", source, fails=True)
    assert (
        output.read_text() == "old"
        and source.read_text() == ATTENTION.read_text()
        and len(os.listdir(tmp_path)) == 2
    )


def test_a_missing_ptxas_is_named():
    assert "/nowhere/ptxas" in tool(
        "translate",
        ATTENTION,
        "--emit=ptx",
        fails=True,
        env={**os.environ, "ATTN_PTXAS": "/nowhere/ptxas"},
    )


def test_files_in_and_out(tmp_path):
    q, k, v = normal(1, 2, 70, 64), normal(1, 1, 90, 64), normal(1, 1, 90, 64)
    expected = dense(q.double(), k.double(), v.double(), distances(q, k) >= 0, scale=0.2)[0]
    for name, tensor in {
        "q": q,
        "k": k.float(),
        "v": v,
        "right": expected,
        "wrong": expected + 0.1,
    }.items():
        numpy.save(tmp_path / name, tensor.numpy())
    common = [CUBIN, ON_CPU, "--arg=q=q.npy", "--arg=k=k.npy", "--arg=v=v.npy", "--arg=scale=0.2"]
    assert "check passed against right.npy" in tool(
        "run", *common, "--save=o=o.npy", "--expect=o=right.npy", cwd=tmp_path
    )
    assert_attention(
        torch.from_numpy(numpy.load(tmp_path / "o.npy")),
        q,
        k,
        v,
        visible=distances(q, k) >= 0,
        scale=0.2,
    )
    assert "check failed: o[0, 0, 0, 0]" in tool(
        "run", *common, "--expect=o=wrong.npy", cwd=tmp_path, fails=True
    )
    (tmp_path / "q.npy").write_bytes((tmp_path / "q.npy").read_bytes()[:-9])
    assert "q.npy" in tool("run", *common, cwd=tmp_path, fails=True)


@pytest.mark.parametrize(
    ("arguments", "flops"),
    [
        ([ATTENTION, SHAPE], 4 * 2 * 128 * (70 * 71 // 2 + 70 * 20)),
        ([ATTENTION, SHAPE, "-DCAUSAL=False"], 4 * 2 * 128 * 70 * 90),
        ([EXAMPLES / "window.attn", "--shape=B=1,H=1,N=500", "--arg=window=1"], 4 * 128 * 500),
        (
            [EXAMPLES / "decode.attn", "--shape=B=2,G=1,R=4,N=500", "--arg=lengths=300"],
            4 * 2 * 4 * 128 * 300,
        ),
        ([EXAMPLES / "matmul.attn", "--shape=M=100,K=200,N=304"], 2 * 100 * 200 * 304),
        ([ATTENTION, SHAPE, "--flops=7"], 7),
    ],
)
def test_flops_count_visible_positions(arguments, flops):
    assert json.loads(tool("run", *arguments, ON_CPU, "--json"))["flops"] == pytest.approx(flops)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape=B=1"], "nothing gives the size M"),
        (["--shape=B=1,H=3,G=2,M=1,N=1"], "query heads must be a multiple of key heads"),
        ([SHAPE, "--shape=D=64"], "a compile-time parameter is set with -D"),
        (["--shape=B=-1"], "between 0 and 2^31 - 1"),
        ([SHAPE, "--arg=scale=big"], "'scale' takes a value of type f32"),
        ([SHAPE, "--save=q=q.npy"], "has no output 'q'"),
        ([SHAPE, "-DD=64"], "a cubin is compiled already"),
    ],
)
def test_run_errors(arguments, message):
    assert message in tool("run", CUBIN, ON_CPU, *arguments, fails=True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda cubin: cubin[: len(cubin) // 2], "truncated"),
        (lambda cubin: b"text", "not a cubin"),
        (
            lambda cubin: cubin.replace(b"attn_description", b"attn_descriptiom"),
            "attn did not make it",
        ),
        (lambda cubin: cubin.replace(b'"version":1', b'"version":9'), "has version 9"),
        (lambda cubin: cubin.replace(b'"sizes":', b'"sizes";'), "damaged"),
    ],
)
def test_bad_cubin(damage, message, tmp_path):
    path = tmp_path / "bad.cubin"
    path.write_bytes(damage(CUBIN.read_bytes()))
    assert message in tool("run", path, SHAPE, fails=True)
    with pytest.raises(attn.Error, match=message):
        attn.load(path)


def mock_driver(version, major, tmp_path):
    """An environment with a driver whose kernels do nothing."""
    header = (ROOT / "include" / "attn" / "Runtime" / "Driver.h").read_text()
    special = {
        "cuDriverGetVersion": f"(int *version) {{ *version = {version}; return 0; }}",
        "cuMemAlloc_v2": "(long *at) { static long last; *at = last += 1 << 30; return 0; }",
        "cuPointerGetAttribute": "(int *device) { *device = 0; return 0; }",
        "cuDeviceGetName": '(char *name) { __builtin_strcpy(name, "Mock"); return 0; }',
        "cuDeviceGetAttribute": f"(int *value, int which) {{ *value = which == 75 ? {major} : 0; return 0; }}",
    }
    names = {*header.split('"')[1::2], "cuInit", *special}
    code = "".join(
        f"int {name}{special.get(name, '() { return 0; }')}\n"
        for name in names
        if name.startswith("cu")
    )
    library = tmp_path / "libcuda.so.1"
    if version:
        subprocess.run(
            [shutil.which("clang") or "cc", "-shared", "-fPIC", "-xc", "-", "-o", library],
            input=code,
            text=True,
            check=True,
        )
    else:
        library.write_text("")
    return {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}


@pytest.mark.parametrize(
    ("version", "major", "message"),
    [
        (12040, 9, "supports CUDA 12.4, but a kernel needs CUDA 13.0"),
        (13000, 8, "compiled for sm_90a, but GPU 0 (Mock) is sm_80"),
        (13000, 7, "sm_70 is too old"),
        (None, 0, "found no NVIDIA driver"),
    ],
)
def test_wrong_driver_or_gpu(version, major, message, tmp_path):
    env = mock_driver(version, major, tmp_path)
    assert message in tool("run", CUBIN, SHAPE, fails=True, env=env)


def test_tuning_compiles_only_what_can_differ(tmp_path):
    fixed = "consumers=1,block=32,width=128,stages=1,tile_stages=1,side_by_side=0,paired=0"
    run = ["run", ATTENTION, "--grad", "--shape=B=1,H=1,G=1,M=64,N=64", f"--schedule={fixed}"]
    said = tool(*run, "--tune", fails=True, env=mock_driver(13000, 8, tmp_path), cwd=tmp_path)
    assert "no schedule gave the right result" in said
    assert "attention_again" in tool("translate", *run[1:3], run[4], "--arch=sm_80")
    # One round for `d_k` and `d_v`, one for `kept`, and none for `again`, which is not launched.
    counts = [int(line.split("/")[-1]) for line in said.splitlines() if "compiling" in line]
    assert len(counts) == 2 and max(counts) <= 5


@pytest.mark.gpu
@pytest.mark.parametrize(
    "arguments",
    [
        [ATTENTION, "--shape=B=2,H=16,G=16,M=4096,N=4096"],
        [EXAMPLES / "decode.attn", "--shape=B=2,G=2,R=4,N=20000", "--arg=lengths=19000"],
        [
            EXAMPLES / "latent.attn",
            "--shape=B=2,H=16,P=3,L=40",
            "--arg=lengths=2500",
            "--arg=table=2",
        ],
        [EXAMPLES / "fp8.attn", "--shape=B=1,H=2,N=1000"],
    ],
    ids=lambda arguments: arguments[0].stem,
)
def test_check_and_time_on_the_gpu(arguments):
    report = json.loads(tool("run", *arguments, "--check", "--json"))
    assert "parallel iterations" in report["checked"]
    assert (
        report["tflops"] == pytest.approx(report["flops"] / report["milliseconds"] / 1e9)
        and report["gbps"] > 0
    )


@pytest.mark.gpu
def test_tuning(tmp_path):
    path = tmp_path / "tuned.json"
    said = tool(
        "run",
        ATTENTION,
        "--shape=B=1,H=8,G=8,M=1024,N=1024",
        "--schedule=stages=2,overlap=0",
        "--tune",
        "-o",
        path,
    )
    assert "each checked on" in said and "stages=2" in json.loads(path.read_text())["schedule"]
    assert "check passed" in tool("run", ATTENTION, SHAPE, "--tuning", path, "--check")


def test_a_gradient_at_every_stage(tmp_path):
    small = [ATTENTION, "-DD=16", "--grad=k", "--grad-of=o"]
    text = tool("translate", *small)
    assert '"d_o"]) -> (["d_k"])' in text and "%d_q" not in text
    (tmp_path / "backward.mlir").write_text(text)
    tool("translate", tmp_path / "backward.mlir", "-o", tmp_path / "backward.cubin")
    run = ["run", tmp_path / "backward.cubin", SHAPE, "--device=emulator", "--check"]
    assert "check passed" in tool(*run)
    assert "need the source" in tool(*run, "--grad", fails=True)
    assert "attention.attn:12: a dot" in tool("translate", *small, "--explain")
    assert "'scale' is no input" in tool("translate", ATTENTION, "--grad=scale", fails=True)
    assert "need --grad" in tool("translate", ATTENTION, "--deterministic", fails=True)


@pytest.mark.gpu
def test_checking_and_tuning_a_gradient(tmp_path):
    run = ["run", ATTENTION, "--grad", "--shape=B=2,H=16,G=16,M=2048,N=2048"]
    consumers = 2 if runs_hopper(on_gpu=True) else 1
    fixed = f"--schedule=d_v.stages=2,d_v.consumers={consumers},d_v.block=64"
    said = tool(*run, fixed, "--tune", "-o", tmp_path / "tuned.json")
    assert "at B=2,H=16,M=512,G=16,N=512" in said and "workspace units" not in said
    said = tool(*run, "--tuning", tmp_path / "tuned.json", "--check")
    assert "check passed" in said and "TFLOP/s" in said
    q = normal(1, 1, 200, 128, device="cuda").requires_grad_()
    attn.load(ATTENTION, tuning=tmp_path / "tuned.json")(q, q, q)[0].sum().backward()
    assert q.grad.isfinite().all()


def test_tuning_needs_a_gpu(tmp_path):
    assert "runs on the GPU" in tool(
        "run", ATTENTION, SHAPE, ON_CPU, "--tune", fails=True, cwd=tmp_path
    )
    said = tool("run", ATTENTION, SHAPE, "--tune", fails=True, cwd=tmp_path)
    assert "needs a working GPU" in said and "compiling" not in said
    assert not os.listdir(tmp_path)


def test_output_goes_through_a_symbolic_link(tmp_path):
    (tmp_path / "link").symlink_to("target.mlir")
    tool("translate", ATTENTION, "-o", tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and "attn.kernel" in (
        tmp_path / "target.mlir"
    ).read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 1,\n "kernel": }', "bad.json:2:"),
        ("[]", "object"),
        ('{"kernel": "attention", "schedule": ""}', "version"),
        ('{"version": 1, "kernel": "attention", "schedule": 3}', "schedule"),
        ('{"version": 1, "kernel": "attention", "schedule": "blok=3"}', "blok"),
    ],
)
def test_a_malformed_tuning_file(text, message, tmp_path):
    (tmp_path / "bad.json").write_text(text)
    error = tool("translate", ATTENTION, "--tuning", tmp_path / "bad.json", fails=True)
    assert "bad.json" in error and message in error


def test_each_pass_takes_any_stage_without_aborting():
    passes = re.findall(r"--((?:convert-)?(?:attn|hopper)-[a-z0-9-]+)", tool("opt", "--help"))
    stages = [tool("translate", ATTENTION, "-DD=16", "--schedule=consumers=2,block=16")]
    for group in [
        "--attn-size-tiles",
        "--attn-fuse-tiles --attn-skip-blocks",
        "--attn-number-streams --attn-make-persistent",
        "--attn-rotate-loops --attn-split-masked --canonicalize",
        "--convert-attn-to-hopper",
        "--hopper-schedule-async --hopper-split-roles",
    ]:
        stages.append(tool("opt", *group.split(), input=stages[-1]))
    assert len(passes) > 20
    for name, text in itertools.product(passes, [*stages, "module {}"]):
        command = [native.NATIVE / "bin" / "attn-opt", f"--{name}"]
        result = subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)
        assert result.returncode == (1 if "error: " in result.stderr else 0), (name, result.stderr)


def test_the_reference_is_current():
    generated = sorted((native.NATIVE / "include" / "attn" / "docs").glob("*.md"))
    if not generated:
        pytest.skip("only a build from source generates it")
    kept = {path.name: path.read_text() for path in (ROOT / "docs" / "reference").iterdir()}
    assert kept == {path.name: path.read_text() for path in generated}, "run make docs"
