"""Ways to run a kernel that only the tests need."""

import contextlib
import os
from unittest import mock

import torch
from attn._core import devices, native, program
from attn._integrations import torch_shortcut


def _forget_plans():
    for each in program.programs.values():
        each.plans.clear()
    torch_shortcut.forms.clear()


@contextlib.contextmanager
def emulating(seed=1, edit=lambda llvm_ir: llvm_ir):
    """Runs tensors in host memory on the emulator, not the interpreter."""

    def run(_, binary, packed, count):
        emulate = native.library().attnEmulateKernel
        native.check(
            emulate(binary.handle, packed, count, edit(binary.text.decode()).encode(), seed)
        )

    with mock.patch.multiple(devices.Interpreter, stage=native.Stage.LLVM, run=run):
        _forget_plans()
        try:
            yield
        finally:
            _forget_plans()


def get_capability(on_gpu):
    """That of the chip whose code the tests run, as 86 for sm_86."""
    if arch := os.environ.get("ATTN_ARCH"):
        return int(arch.strip("sm_a"))
    return int("{}{}".format(*torch.cuda.get_device_capability())) if on_gpu else 90


def runs_hopper(on_gpu):
    return get_capability(on_gpu) == 90


def has_fp8(device):
    return get_capability(device == "cuda") >= 89


def is_emulating():
    return devices.Interpreter.stage == native.Stage.LLVM


@contextlib.contextmanager
def on_blocks(blocks):
    """Launches on at most so many thread blocks."""

    def limit(run):
        def limited(device, binary, *arguments):
            native.library().attn_kernel_limit_blocks(binary.handle, blocks)
            try:
                run(device, binary, *arguments)
            finally:
                native.library().attn_kernel_limit_blocks(binary.handle, 0)

        return limited

    with (
        mock.patch.object(devices.Interpreter, "run", limit(devices.Interpreter.run)),
        mock.patch.object(devices.Gpu, "run", limit(devices.Gpu.run)),
        mock.patch.object(torch_shortcut, "repeat", lambda f, _, x, named, *__: f(*x, **named)),
    ):
        yield


def describe(kernel, arguments, stage=native.Stage.DESCRIPTION):
    """The description of the variant that these arguments pick."""
    defines = kernel._program.infer_defines(arguments, {})
    return kernel._program.get_binary(defines, stage).description
