import contextlib
import gc
import os

import pytest
import torch
from harness import emulating, runs_hopper

# Each of pytest's workers has a core to itself.
torch.set_num_threads(1)
HAS_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)


def pytest_addoption(parser):
    parser.addoption(
        "--programs", type=int, default=12, help="how many programs the property test generates"
    )

    parser.addoption("--all-models", action="store_true", help="sweep all of Transformers")
    parser.addoption("--all-chips", action="store_true", help="assemble all examples for all chips")


def pytest_generate_tests(metafunc):
    if "program_seed" in metafunc.fixturenames:
        # In these two, the planner polls for long while copies are under way: that is no deadlock.
        seeds = {65, 91, *range(metafunc.config.getoption("programs"))}
        if metafunc.function.__name__ == "test_any_program":
            # Many barriers, a transposed mask, an add-store after a split loop, too few predicates.
            seeds |= {289, 405, 1081, 2921}
            # Staged tiles whose last readers come in the other order, a phi of several results.
            seeds |= {3496, 2125}
        if metafunc.function.__name__ == "test_any_gradient":
            # An empty loop within another, a branch that uses a transpose from outside.
            seeds |= {63, 184, 1176}
            # A left operand that ptxas overwrote, a maximum three loops deep.
            seeds |= {182, 2707}
        metafunc.parametrize("program_seed", sorted(seeds))


def pytest_collection_finish():
    # Each collection would otherwise go through all that the imports have made.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("hopper") and not runs_hopper(item.get_closest_marker("gpu")):
        pytest.skip("needs Hopper's code")


@pytest.fixture(autouse=True)
def own_chip(request, monkeypatch):
    """The tools would otherwise compile for this machine's GPU."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """The workers of one run share it, so that each kernel compiles once."""
    own = tmp_path_factory.getbasetemp()
    run = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    os.environ["ATTN_CACHE_DIR"] = str(run / "cache")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(
    params=[
        "interpreter",
        pytest.param("emulator", marks=pytest.mark.emulator),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def device(request):
    """Where to put tensors, so that one test checks all three ways to run a kernel."""
    with emulating() if request.param == "emulator" else contextlib.nullcontext():
        yield "cuda" if request.param == "gpu" else "cpu"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """The same without the emulator, for tests that are not about the generated code."""
    return request.param
