"""The chips other than Hopper. ATTN_ARCH runs the other tests on their code too."""

import re
import subprocess
import warnings

import attn
import pytest
import torch
from attn._core import native
from gallery import make_cases
from harness import emulating, is_emulating
from support import ATTENTION, EXAMPLES, assert_attention, assert_gradients, dense, normal, tool

# The shared memory of a thread block, in KiB.
CHIPS = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_120": 99}
SOURCES = [path for path in sorted(EXAMPLES.rglob("*.attn")) if "\nkernel " in path.read_text()]
SAMPLE = {
    ("sm_80", "attention", True),
    ("sm_80", "fp8", False),
    ("sm_86", "decode", False),
    ("sm_86", "delta_rule", False),
    ("sm_89", "fp8", False),
    ("sm_120", "attention", True),
}
# The bytes that one kernel of an example, or of its gradient, may spill on any chip.
SPILLS = 1024
WIDE_SPILLS = {
    ("indexer", True): 1400,
    ("latent", True): 11000,
    ("sparse_rows", True): 11500,
    ("stick_breaking", True): 2200,
}

pytestmark = pytest.mark.usefixtures("own_arch")


@pytest.fixture
def own_arch(monkeypatch):
    monkeypatch.delenv("ATTN_ARCH", raising=False)


def load(name, arch, device):
    kernel = attn.load(EXAMPLES / f"{name}.attn", arch=arch)
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        own = "sm_{}{}".format(*torch.cuda.get_device_capability())
        if arch != own:
            pytest.skip(f"this GPU is {own}")
    if device == "cpu" and not is_emulating():
        pytest.skip("the interpreter runs no chip's code")
    return kernel


@pytest.mark.parametrize("arch", CHIPS)
def test_attention_and_its_gradients(device, arch):
    kernel = load("attention", arch, device)
    width = {"sm_80": 128, "sm_86": 256}.get(arch, 64)
    q, (k, v) = normal(1, 2, 150, width, device=device), normal(2, 1, 1, 210, width, device=device)
    visible = torch.ones(150, 210, dtype=torch.bool, device=device).tril(60)
    assert_attention(kernel(q, k, v), q, k, v, visible=visible)
    assert_gradients(lambda *x: kernel(*x)[0], lambda *x: dense(*x, visible)[0], q, k, v)


@pytest.mark.parametrize(
    ("arch", "name"),
    [("sm_80", "fp8"), ("sm_89", "fp8"), ("sm_86", "decode"), ("sm_120", "boolean_mask")],
)
def test_an_example(device, arch, name):
    kernel, case = load(name, arch, device), make_cases(130, 200, device)[name]
    case.check(kernel(**case.arguments))


@pytest.mark.emulator
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_conversions_of_8_bits_where_the_chip_has_none(dtype):
    kernel = attn.compile(
        """
kernel convert[T](x: T[N, 16], y: f32[M, 16]) -> (wide: f32[N, 16], narrow: T[M, 16]):
    for r in parallel(tiles(maximum(M, N))):
        wide[r, :], narrow[r, :] = f32(x[r, :]), T(y[r, :])
""",
        arch="sm_80",
    )
    x = torch.arange(256, dtype=torch.uint8).view(dtype).view(16, 16)
    exact = x.float().nan_to_num(0, 1e5, -1e5).flatten().sort().values
    ties = (exact[1:] + exact[:-1]) / 2
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf])
    y = torch.cat([exact, ties, ties.nextafter(odd[1]), ties.nextafter(odd[2]), odd]).view(-1, 16)
    with warnings.catch_warnings(action="ignore"):
        expected = kernel(x, y)[1]
    with emulating():
        wide, narrow = kernel(x, y)
    torch.testing.assert_close(wide, x.float(), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(narrow.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.emulator
def test_the_emulator_refuses_what_a_chip_lacks():
    kernel, x = attn.load(ATTENTION, arch="sm_86"), normal(1, 1, 40, 64)
    with (
        emulating(edit=lambda code: code.replace("test_wait", "try_wait")),
        pytest.raises(attn.Error, match=r"sm_86 does not have .*try_wait"),
    ):
        kernel(x, x, x)


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.stem)
@pytest.mark.parametrize("arch", CHIPS)
def test_machine_code(arch, path, gradient, request, tmp_path):
    if (arch, path.stem, gradient) not in SAMPLE and not request.config.getoption("all_chips"):
        pytest.skip("needs --all-chips")
    if gradient and path.stem == "delta_step":
        pytest.skip("it has no gradient")
    cubin, flags = tmp_path / "kernel.cubin", ["--grad"] * gradient
    tool("translate", path, f"--arch={arch}", *flags, "-o", cubin)
    launches = attn.load(cubin)._program.get_binary({}, native.Stage.CUBIN).description["launches"]
    assert max(launch["shared_bytes"] for launch in launches) <= CHIPS[arch] << 10

    listing = subprocess.run(["nvdisasm", "-c", cubin], capture_output=True, text=True, check=True)
    assert not listing.stderr
    assert re.search(rf"\.target\s+{arch}", listing.stdout)
    # ptxas turns a kernel whose checks cannot pass into a trap, and succeeds.
    kernels = re.split(r"^\.text\..*:$", listing.stdout, flags=re.MULTILINE)[1:]
    assert len(kernels) == len(launches)
    for code in kernels:
        assert re.search(r"\b(STG|RED|ATOMG|UTMASTG|UTMAREDG)", code)
        assert "illegal" not in code.lower()
        spilled = sum(int(bits or 32) // 8 for bits in re.findall(r"\bSTL(?:\.(\d+))?", code))
        assert spilled <= WIDE_SPILLS.get((path.stem, gradient), SPILLS)


@pytest.mark.parametrize(
    ("arch", "message"),
    [
        ("ampere", r"there is no chip 'ampere'; .* sm_80 \(A100\)"),
        ("sm_86 ", "there is no chip 'sm_86 '"),
        ("sm_75", "sm_75 is too old; a kernel needs sm_80 or newer"),
        ("sm_85", "ptxas knows no chip sm_85"),
        (86, "'arch' must be a chip's name"),
    ],
)
def test_a_bad_chip(arch, message):
    with pytest.raises(attn.Error, match=message):
        attn.load(ATTENTION, arch=arch).compile()


@pytest.mark.parametrize(("arch", "nearest"), [("sm_100", "sm_120"), ("sm_87", "sm_86")])
def test_a_chip_that_is_not_in_the_table(arch, nearest):
    with warnings.catch_warnings(record=True, action="always") as caught:
        cubins = [attn.load(ATTENTION, arch=arch).compile(D=width) for width in (16, 32)]
    remarks = [str(each.message) for each in caught if "of its own" in str(each.message)]
    assert len(remarks) == 1
    assert re.search(f"no code of its own for {arch}a?, .* portable code for {nearest}", remarks[0])
    assert all(f'"target":"{arch}'.encode() in cubin for cubin in cubins)


def test_ir_keeps_its_chip(tmp_path):
    tool("translate", ATTENTION, "--arch=sm_86", "-o", saved := tmp_path / "saved.mlir")
    assert ".target sm_86" in tool("translate", saved, "--emit=ptx")
    assert "for sm_86, and not for sm_80" in tool("translate", saved, "--arch=sm_80", fails=True)


def test_saved_ir_compiles_though_its_default_schedule_spills(tmp_path):
    tool("translate", EXAMPLES / "latent.attn", "--arch=sm_86", "-o", saved := tmp_path / "x.mlir")
    assert ".target sm_86" in tool("translate", saved, "--emit=ptx")


def test_a_large_spill_gets_a_warning_wherever_it_lies(tmp_path):
    flags = [EXAMPLES / "indexer.attn", "--arch=sm_86", "--grad", "-o", tmp_path / "x.cubin"]
    assert re.search("warning: .* spills", tool("translate", *flags, with_messages=True))


def test_a_refused_schedule_names_the_chip():
    schedule = "--schedule=block=128,stages=3,consumers=2"
    assert "the chip is sm_86" in tool(
        "translate", ATTENTION, "--arch=sm_86", schedule, "--emit=nvvm", fails=True
    )


def test_the_variable_names_the_chip(monkeypatch):
    for arch in ("sm_86", "sm_80"):
        monkeypatch.setenv("ATTN_ARCH", arch)
        assert f'"architecture":"{arch}"'.encode() in attn.load(ATTENTION).compile(D=16)


def test_a_bad_chip_names_its_origin(monkeypatch):
    with pytest.raises(attn.Error, match=r"^arch: there is no chip 'a100'"):
        attn.load(ATTENTION, arch="a100")
    monkeypatch.setenv("ATTN_ARCH", "a100")
    with pytest.raises(attn.Error, match=r"^ATTN_ARCH: there is no chip 'a100'"):
        attn.load(ATTENTION).compile()
    assert "ATTN_ARCH: there is no chip 'a100'" in tool("translate", ATTENTION, fails=True)


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("arch", "d", "e"), [("sm_86", 128, 128), ("sm_86", 192, 256), ("sm_120", 256, 256)]
)
def test_the_gradient_of_a_state_that_crowds_the_chip(arch, d, e):
    flags = [EXAMPLES / "delta_rule.attn", f"--arch={arch}", f"-DD={d}", f"-DE={e}"]
    flags += ["--device=emulator", "--grad", "--check", "--shape=B=1,H=1,N=70"]
    flags += ["--arg=k=uniform(-0.1,0.1)", "--arg=a=uniform(-0.1,0)", "--arg=beta=uniform(0,1)"]
    assert "check passed" in tool("run", *flags)


@pytest.mark.emulator
def test_a_computed_operand_that_is_larger_than_shared_memory(tmp_path):
    (path := tmp_path / "f.attn").write_text("""
kernel f(x: f32[N, 256], w: f32[256, 256]) -> (y: f32[N, 256], z: f32[N, 256]):
    for r in parallel(tiles(N, size=16)):
        y[r, :], z[r, :] = dot(x[r, :], w[:, :]), dot(x[r, :], w[:, :].T)
""")
    flags = ["--arch=sm_86", "--device=emulator", "--check", "--shape=N=20"]
    assert "check passed" in tool("run", path, *flags)


def test_ir_for_hopper_moves_only_while_it_is_open(tmp_path):
    tool("translate", ATTENTION, "-o", saved := tmp_path / "saved.mlir")
    assert "mma.sync" in tool("translate", saved, "--arch=sm_86", "--emit=ptx")
    tool("opt", saved, "--attn-size-tiles", "-o", sized := tmp_path / "sized.mlir")
    assert "for sm_90a, and not for sm_86" in tool("translate", sized, "--arch=sm_86", fails=True)


@pytest.mark.gpu
def test_a_cubin_for_another_chip(tmp_path):
    own = "sm_{}{}".format(*torch.cuda.get_device_capability())
    other = "sm_86" if own == "sm_80" else "sm_80"
    tool("translate", ATTENTION, f"--arch={other}", "-o", cubin := tmp_path / "other.cubin")
    x = normal(1, 1, 8, 128, device="cuda")
    with pytest.raises(attn.Error, match=f"compiled for {other}, but GPU 0 .* is {own}"):
        attn.load(cubin)(x, x, x)
