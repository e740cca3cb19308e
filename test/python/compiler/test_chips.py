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
# The bytes that any one kernel may spill. Those that are slow get a warning too.
SPILLS = 512
WIDE_SPILLS = {}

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
    native.use_packaged_tools()
    listing = subprocess.run(
        [native.find_tool("nvdisasm"), "-c", cubin], capture_output=True, text=True, check=True
    )
    assert not listing.stderr
