"""The package among other things: PyTorch's machinery, other processes, Transformers and C."""

import concurrent.futures
import math
import os
import pickle
import shutil
import subprocess

import attn
import numpy
import pytest
import torch
from attn._core import cache, native
from harness import describe, runs_hopper
from support import ATTENTION, EXAMPLES, ROOT, assert_attention, normal, run_python, tool

DOUBLE = """
kernel double[T](x: T[N], by: f32 = 2) -> (y: f32[N]):
    for rows in parallel(tiles(N)):
        y[rows] = x[rows] * by
"""


def test_a_compile_error_shows_its_line():
    with pytest.raises(
        attn.CompileError,
        match=r"<string>:4:19: error: 'z' is not defined(.|\n)*y\[rows\] = z\[rows\]",
    ):
        attn.compile(DOUBLE.replace("x[rows]", "z[rows]"))(torch.ones(3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"k": normal(1, 1, 9, 32)},
            r"'k' has the shape \[1, 1, 9, 32\] but must be \[B, G, N, 64\]",
        ),
        ({"v": normal(1, 1, 8, 64)}, "'v' has the shape .* where N is 9"),
        ({"k": normal(1, 1, 9, 64).float()}, "'k' must hold f16, not f32"),
        ({"k": normal(1, 1, 9, 64).double()}, "'k' holds torch.float64"),
        ({"k": normal(1, 1, 9, 64).to("meta")}, "'k' is on meta"),
        ({"v": None}, "needs the argument 'v'"),
        ({"scale": "big"}, "'scale' must be a tensor or a number"),
        ({"other": 1}, "has no argument 'other'"),
        ({"o": normal(1, 1, 64, 9).mT}, "'o' must be dense along its last axis"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises(attn.Error, match=message):
        attn.load(ATTENTION)(**{name: normal(1, 1, 9, 64) for name in "qkv"} | change)


def test_numpy_arrays_and_other_frameworks():
    class Foreign:
        def __dlpack__(self, **options):
            return x.__dlpack__(**options)

        def __dlpack_device__(self):
            return x.__dlpack_device__()

    x = numpy.arange(10, dtype="float16")
    kernel = attn.compile(DOUBLE)
    assert (kernel(x[::-2], 3) == 3 * x[::-2]).all() and (kernel(Foreign()) == 2 * x).all()


def test_an_unread_optional_input_is_no_argument():
    kernel = attn.compile("""
kernel shift[ADD = False](x: f32[N], by: f32[K] = None) -> (y: f32[N]):
    for rows in parallel(tiles(N)):
        y[rows] = x[rows] + by[K - 1] if ADD else x[rows]
""")
    x = torch.ones(3)
    assert torch.equal(kernel(x), x) and torch.equal(kernel(x, x, ADD=True), 2 * x)
    with pytest.raises(attn.Error, match="needs the argument 'by'"):
        kernel(x, ADD=True)


def test_one_shape_transposed_and_then_contiguous(place):
    q, k, v = (normal(1, 40, 40, 64, device=place) for _ in range(3))
    for views in ([x.transpose(1, 2) for x in (q, k, v)], (q, k, v)):
        assert_attention(attn.attention(*views), *views)


def test_torch_compile(place):
    kernel = attn.compile(DOUBLE)

    def model(q, k, v, lengths):
        o = attn.attention(q + 1, k, v, causal=True, scale=0.2) + attn.attention(
            q, k, v, window=(9, 0), softcap=3.0
        )
        o = (
            o
            + attn.scaled_dot_product_attention(q, k, v, is_causal=True)
            + attn.custom_attention_forward(q, k, v)
        )
        return kernel(o.flatten(), 3.0), attn.decode(q[:, :, :2], k, v, lengths=lengths)

    torch._dynamo.reset()
    compiled = torch.compile(
        model, fullgraph=True, backend="inductor" if place == "cuda" else "aot_eager"
    )
    for n in (30, 50, 70):
        arguments = (
            *(normal(1, 2, n, 64, device=place) for _ in range(3)),
            torch.tensor([n - 3], dtype=torch.int32, device=place),
        )
        torch.testing.assert_close(compiled(*arguments), model(*arguments), atol=2e-2, rtol=2e-3)


@pytest.mark.gpu
def test_new_threads_and_two_streams():
    inputs = [[normal(2, 8, 1000, 64, device="cuda") for _ in range(3)] for _ in range(2)]
    torch.cuda.synchronize()
    kernel = attn.load(ATTENTION, schedule="stages=2")

    def work(tensors):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            results = [kernel(*tensors)[0] for _ in range(100)]
        stream.synchronize()
        return results

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for tensors, results in zip(inputs, list(pool.map(work, inputs)), strict=True):
            serial = kernel(*tensors)[0]
            assert all(torch.equal(each, serial) for each in results)


@pytest.mark.gpu
def test_cuda_graph_and_triton():
    pytest.importorskip("triton")
    q, k, v = (normal(1, 2, 500, 64, device="cuda") for _ in range(3))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = attn.attention(q, k, v)
    for _ in range(2):
        q.copy_(torch.compile(torch.sin)(q * 9))
        o.fill_(math.nan)
        graph.replay()
        assert_attention(o, q, k, v)


@pytest.mark.gpu
def test_the_c_interface_refuses_what_python_copies():
    q, k, v = (normal(1, 1, 9, 72, device="cuda") for _ in range(3))
    kernel, narrow = attn.load(ATTENTION), [x[..., :64] for x in (q, k, v)]
    odd = q.clone()[..., 1:65]
    # The other chips store from registers, which needs no alignment.
    if runs_hopper(on_gpu=True):
        with pytest.raises(attn.Error, match="'o' must start at a multiple of 16 bytes"):
            kernel(*narrow, o=odd)
    else:
        assert torch.equal(kernel(*narrow, o=odd)[0], kernel(*narrow)[0])
    with pytest.raises(attn.Error, match="'k' is on cpu"):
        attn.attention(q, k.cpu(), v)


@pytest.mark.parametrize(("arch", "gpu"), [("", "sm_90"), ("sm_90a", "sm_90"), ("sm_86", "sm_86")])
def test_a_gpu_finds_what_was_compiled_without_one(arch, gpu, monkeypatch):
    kernel = attn.compile(DOUBLE)
    monkeypatch.setenv("ATTN_ARCH", arch)
    cubin = kernel.compile(T="f16")
    monkeypatch.delenv("ATTN_ARCH")
    monkeypatch.delattr(native, "run_compiler")
    assert kernel._program.get_binary({"T": "f16"}, native.Stage.CUBIN, gpu).text == cubin


def test_eight_processes_fill_one_cache_entry(tmp_path):
    script = "from attn._core import cache; print(cache.get('key', lambda: (b'x' * 3000000, b'said')) == (b'x' * 3000000, b'said'))"
    processes = [run_python("-c", script, ATTN_CACHE_DIR=str(tmp_path)) for _ in range(8)]
    assert [process.communicate()[0] for process in processes] == ["True\n"] * 8
    assert len(os.listdir(tmp_path)) == 1


def test_a_bad_cache_entry_is_a_miss(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTN_CACHE_DIR", str(tmp_path))
    assert (
        cache.get("key", lambda: (b"first", b""))
        == cache.get("key", lambda: (b"second", b""))
        == (b"first", b"")
    )
    (entry,) = tmp_path.iterdir()
    for damage in (lambda data: data[:-1], lambda data: b"", lambda data: data[:-1] + b"?"):
        entry.write_bytes(damage(entry.read_bytes()))
        assert cache.get("key", lambda: (b"again", b"")) == (b"again", b"")
    # Nothing can be written under a file, not even by root.
    monkeypatch.setenv("ATTN_CACHE_DIR", str(entry / "folder"))
    assert cache.get("key", lambda: (b"fresh", b"")) == (b"fresh", b"")


def test_the_cache_knows_ptxas_by_its_contents(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTN_CACHE_DIR", str(tmp_path / "cache"))
    for name, version, expected in [("a", b"1", b"a1"), ("b", b"1", b"a1"), ("a", b"10", b"a10")]:
        (tmp_path / name).write_bytes(version)
        monkeypatch.setenv("ATTN_PTXAS", str(tmp_path / name))
        built = name.encode() + version, b""
        assert cache.get("key", lambda built=built: built)[0] == expected


def test_the_cache_follows_imports_and_options(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTN_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "main.attn").write_text(
        "from factor import FACTOR\n" + DOUBLE.replace("* by", "* FACTOR")
    )
    for factor, schedule, entries in [
        (2, None, 1),
        (2, None, 1),
        (3, None, 2),
        (3, "consumers=1", 3),
    ]:
        (tmp_path / "factor.attn").write_text(f"FACTOR = {factor}")
        kernel = attn.load(tmp_path / "main.attn", schedule=schedule)
        describe(kernel, {"x": torch.ones(1)}, native.Stage.CUBIN)
        assert (
            kernel(torch.ones(1)).item() == factor
            and len(os.listdir(tmp_path / "cache")) == entries
        )


def build_with_cmake(source, folder, *options):
    subprocess.run(["cmake", "-S", source, "-B", folder, *options], check=True, capture_output=True)
    subprocess.run(["cmake", "--build", folder, "-j4"], check=True, capture_output=True)


@pytest.fixture
def installed_runtime(tmp_path):
    if (native.NATIVE / "cmake_install.cmake").exists():
        subprocess.run(
            [
                "cmake",
                "--install",
                native.NATIVE,
                "--component",
                "runtime",
                "--prefix",
                tmp_path / "prefix",
            ],
            check=True,
            capture_output=True,
        )
    else:
        # A wheel holds the package ready.
        for folder in ("include", "lib"):
            shutil.copytree(native.NATIVE / folder, tmp_path / "prefix" / folder)
    return tmp_path / "prefix"


def test_the_runtime_serves_c_with_no_llvm(installed_runtime, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(user C)\nfind_package(attn REQUIRED)\n"
        "add_executable(user user.c)\ntarget_link_libraries(user attn::runtime)\n"
    )
    (tmp_path / "user.c").write_text("""
#include <attn/attn.h>
#include <stdio.h>
int main(void) {
  static char cubin[1 << 20];
  attn_kernel *kernel;
  if (attn_kernel_load(cubin, fread(cubin, 1, sizeof cubin, stdin), &kernel)) return 1;
  attn_argument q = {"q", ATTN_F16, 4, cubin, {2, 3, 5, 64}, {960, 320, 64, 1}}, lse = {"lse"};
  if (attn_kernel_describe_output(kernel, &q, 1, &lse) || !attn_kernel_launch(kernel, &q, 1, 0)) return 1;
  printf("%d %d: %s", lse.rank, (int)lse.shape[2], attn_last_error());
}""")
    build_with_cmake(tmp_path, tmp_path / "build", f"-DCMAKE_PREFIX_PATH={installed_runtime}")
    cubin = (ROOT / "test" / "Formats" / "attention.v1.cubin").read_bytes()
    assert (
        subprocess.check_output([tmp_path / "build" / "user"], input=cubin)
        == b"3 5: 'attention' needs the argument 'k'"
    )
    library = installed_runtime / "lib" / "libattn-runtime.so"
    assert (
        b"llvm" not in library.read_bytes().lower().replace(b"/usr/lib/llvm", b"")
        and library.stat().st_size < 4 << 20
    )


@pytest.mark.gpu
def test_the_c_example(installed_runtime, tmp_path):
    shutil.copytree(EXAMPLES / "c", tmp_path / "c")
    build_with_cmake(tmp_path / "c", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={installed_runtime}")
    tool("translate", ATTENTION, "-o", tmp_path / "attention.cubin")
    tool("translate", ATTENTION, "--grad", "--grad-of=o", "-o", tmp_path / "gradient.cubin")
    said = subprocess.check_output(
        [tmp_path / "build" / "launch", tmp_path / "attention.cubin", tmp_path / "gradient.cubin"]
    )
    assert b"outputs are right" in said and b"gradient is right" in said
    attn.warm_up(8, 2, 128, page_size=16, folder=tmp_path / "cubins")
    said = subprocess.check_output([tmp_path / "build" / "serve", tmp_path / "cubins"])
    assert b"step is right" in said


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float8_e4m3fn", "int8"])
def test_jax_arrays_on_the_cpu(dtype):
    jax = pytest.importorskip("jax")
    x = normal(1, 2, 9, 32).to(getattr(torch, dtype))
    with jax.default_device(jax.devices("cpu")[0]):
        array = jax.numpy.asarray(x.float().numpy()).astype(dtype)
        if dtype == "int8":
            with pytest.raises(attn.Error, match="'q' holds int8"):
                attn.attention(array, array, array)
            return
        o = attn.attention(array, array, array)
        assert (o.astype("float32") == attn.attention(x, x, x).float().numpy()).all()
        with pytest.raises(attn.Error, match="'q' is being traced by JAX"):
            jax.jit(attn.attention)(array, array, array)


def test_a_kernel_shows_itself_and_compiles_with_no_gpu(tmp_path):
    kernel = pickle.loads(pickle.dumps(attn.load(ATTENTION)))
    assert kernel.source == ATTENTION.read_text()
    assert kernel.signature.startswith("attention[T = f16,")
    assert kernel.signature.endswith("lse: f32[B, H, M])") and kernel.signature in repr(kernel)
    x = torch.empty(1, 1, 9, 64, dtype=torch.bfloat16, device="meta")
    (tmp_path / "kernel.cubin").write_bytes(kernel.compile(x, x, x))
    assert kernel.compile(T="bf16", D=64) == kernel.compile(x, x, x)
    compiled = pickle.loads(pickle.dumps(attn.load(tmp_path / "kernel.cubin")))
    assert compiled.signature.startswith("attention(q: bf16[B, H, M, 64], k:")
    assert "attn.kernel" in compiled.source
    for text in (kernel.explain(x, x, x), compiled.explain()):
        assert "consumers=3" in text and "HGMMA" in text
    with pytest.raises(attn.Error, match="no argument or parameter 'F'"):
        kernel.compile(F=1)
