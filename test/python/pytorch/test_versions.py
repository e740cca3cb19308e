"""A library that attn cannot work with still imports, and the call that needs it says why."""

import textwrap

import pytest
from support import run_python

PRELUDE = """
def refusal(function, *inputs):
    try:
        function(*inputs)
    except attn.Error as error:
        return str(error)
    raise AssertionError(f"{function} was not refused")
"""
# Enough of a library to be imported, and too little for an integration.
STAND_IN = """
__version__ = {version!r}
class Tensor:
    def __dlpack__(self): ...
    def __dlpack_device__(self): return 1, 0
"""


def run(script, **environment):
    process = run_python(
        "-W", "error::UserWarning", "-c", PRELUDE + textwrap.dedent(script), **environment
    )
    said = process.communicate()[0]
    assert process.returncode == 0
    return said.splitlines()


@pytest.mark.parametrize("imports", ["attn, torch", "torch, attn"])
@pytest.mark.parametrize(
    "version, cause",
    [
        ("2.4.1+cu121", "attn needs PyTorch 2.11 or newer, but found 2.4.1+cu121"),
        ("1.13.1", "attn needs PyTorch 2.11 or newer, but found 1.13.1"),
        ("3.0.0a0+git1", "attn cannot work with PyTorch 3.0.0a0+git1: ModuleNotFoundError"),
    ],
)
def test_an_unfit_pytorch(tmp_path, imports, version, cause):
    (tmp_path / "torch.py").write_text(STAND_IN.format(version=version))
    script = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import {imports}, numpy
        x = type("Parameter", (torch.Tensor,), {{}})()
        for function in (attn.attention, attn.decode, attn.flash.flash_attn_func):
            print(refusal(function, x, x, x))
        print(refusal(attn.register_transformers))
        ones = numpy.ones((1, 1, 2, 16), "float32")
        assert numpy.allclose(attn.attention(ones, ones, ones), ones)
    """
    said = run(script)
    assert len(said) == 4 and all(cause in line for line in said)


@pytest.mark.parametrize("imports", ["attn, numpy", "numpy, attn"])
def test_an_unfit_numpy(tmp_path, imports):
    (tmp_path / "numpy.py").write_text(STAND_IN.format(version="9.0"))
    script = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import {imports}
        print(refusal(attn.attention, *[numpy.Tensor()] * 3))
    """
    assert "attn cannot work with NumPy 9.0: AttributeError" in run(script)[0]


def test_an_unfit_transformers():
    script = """
        import sys, types, attn
        sys.modules["transformers"] = None
        print(refusal(attn.register_transformers))
        for version in ("4.57.6", "5.9.0", "6.0.0.dev0"):
            sys.modules["transformers"] = types.ModuleType("transformers")
            sys.modules["transformers"].__version__ = version
            print(refusal(attn.register_transformers))
    """
    missing, old, older_by_number, changed = run(script)
    assert "needs Transformers, which cannot be imported" in missing
    assert old == "attn needs Transformers 5.17 or newer, but found 4.57.6"
    assert older_by_number == "attn needs Transformers 5.17 or newer, but found 5.9.0"
    assert changed.startswith("attn cannot work with Transformers 6.0.0.dev0: ")


def test_a_librarys_own_failure_is_left_alone(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('no libcuda')")
    script = f"""
        import sys, attn
        sys.path.insert(0, {str(tmp_path)!r})
        try:
            import torch
        except OSError as error:
            print(error)
    """
    assert run(script) == ["no libcuda"]
