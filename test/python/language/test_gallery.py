"""Every example, on every device and after every sequential pass."""

import re

import attn
import pytest
import torch
from gallery import NAMES, make_cases
from harness import describe, emulating
from support import AWKWARD_LENGTHS, EXAMPLES, normal, tool


def source(name):
    return EXAMPLES / f"{name.partition(':')[0]}.attn"


def test_every_example_has_a_case():
    files = {path for path in EXAMPLES.rglob("*.attn") if "\nkernel " in path.read_text()}
    # test_stores.py, test_recurrences.py and test_updates.py have these.
    others = ["backward", "scalar_decay", "delta_rule", "delta_step"]
    assert files == {source(name) for name in [*NAMES, *others]}


@pytest.mark.parametrize("name", NAMES)
def test_example(device, name):
    lengths = AWKWARD_LENGTHS if device == "cuda" else AWKWARD_LENGTHS[:-1]
    for m, n in {max(pair): pair for pair in lengths}.values():
        case = make_cases(m, n, device, heads=2 if max(m, n) < 600 else 1)[name]
        case.check(attn.load(source(name))(**case.arguments))


@pytest.mark.parametrize("name", NAMES)
def test_gradients_of_example(device, name):
    lengths = AWKWARD_LENGTHS if device == "cuda" else AWKWARD_LENGTHS[:-3]
    if name != "attention":
        lengths = {max(x): x for x in lengths if device == "cuda" or max(x) < 700}.values()
    for m, n in lengths:
        case = make_cases(m, n, device, heads=2 if max(m, n) < 600 else 1)[name]
        case.check_gradients(attn.load(source(name)))
        if device == "cuda" or m == 250:
            case.check_gradients(attn.load(source(name), deterministic=True))


def test_gradients_that_cancel_keep_only_the_outputs_rounding(device):
    q, k, v, d_o = (normal(1, 8, 1, 128, device=device) for _ in range(4))
    o = attn.load(source("dropout"))(q.requires_grad_(), k, v, 0.25, 1)
    rounding = v.double() / 0.75 * o.any(-1, keepdim=True) - o.double()
    assert rounding.any()
    left = (rounding * d_o).sum(-1, keepdim=True) * k * 128**-0.5
    torch.testing.assert_close(torch.autograd.grad(o, q, d_o)[0].double(), left, atol=2e-5, rtol=0)


# A small call leaves the table of a mask's summary empty.
@pytest.mark.filterwarnings("ignore:.*is outside 'attn_cells")
@pytest.mark.parametrize("name", NAMES)
def test_example_after_each_pass(name, tmp_path):
    case = make_cases(300, 420, "cpu")[name]
    kernel = attn.load(source(name))
    path = tmp_path / "program.mlir"
    path.write_text(describe(kernel, case.arguments)["program"])
    flags = ["after-all", "after-change", "module-scope", f"tree-dir={tmp_path / 'dumps'}"]
    flags = [f"--mlir-print-ir-{flag}" for flag in flags]
    tool("opt", path, "--attn-pipeline", "--mlir-disable-threading", *flags)
    dumps = {path: path.read_text() for path in (tmp_path / "dumps").rglob("*.mlir")}
    sequential = [path for path, text in dumps.items() if not re.search(r"stage\(roles|llvm", text)]
    assert any("hopper.mma" in dumps[path] for path in sequential)
    for path in sequential:
        case.check(attn.load(path)(**case.arguments))


@pytest.mark.gpu
@pytest.mark.emulator
@pytest.mark.parametrize("name", NAMES)
def test_emulator_agrees_with_the_gpu(name):
    arguments = make_cases(300, 420, "cpu")[name].arguments
    kernel = attn.load(source(name))
    on_gpu = kernel(
        **{
            key: value.cuda() if torch.is_tensor(value) else value
            for key, value in arguments.items()
        }
    )
    with emulating(2):
        emulated = kernel(**arguments)
    torch.testing.assert_close(
        on_gpu,
        emulated,
        atol=0.03 if name == "fp8" else 1e-3,
        rtol=2**-10,
        check_device=False,
    )
