"""Dense attention in PyTorch, which shares no code with the compiler, and the accuracy rule."""

import math
import os
import subprocess
import sys
from pathlib import Path

import torch
from attn._core import native

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"
ATTENTION = EXAMPLES / "attention.attn"
AWKWARD_LENGTHS = [
    (1, 1),
    (1, 239),
    (239, 1),
    (3, 799),
    (799, 3),
    (113, 203),
    (128, 217),
    (250, 250),
    (640, 128),
    (1023, 1024),
    (1024, 1023),
    (4097, 4097),
]


def normal(*shape, dtype=torch.half, device="cpu"):
    return torch.randn(shape).to(dtype).to(device)


def distances(q, k):
    """How far each key lies before each query, whose last one sits at the last key."""
    m, n = q.shape[-2], k.shape[-2]
    return torch.arange(m, device=q.device)[:, None] + (n - m) - torch.arange(n, device=q.device)


def scores_of(q, k, scale=None):
    k = k.repeat_interleave(q.shape[-3] // k.shape[-3], -3)
    product = (q.double() @ k.double().mT).to(q.dtype)
    return product * (q.shape[-1] ** -0.5 if scale is None else scale)


def softmax(scores, visible=None):
    if visible is not None:
        scores = scores.masked_fill(~visible, -math.inf)
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    return scores.softmax(-1).masked_fill(is_empty, 0), scores.logsumexp(-1)


def weigh(weights, v):
    v = v.repeat_interleave(weights.shape[-3] // v.shape[-3], -3)
    return (weights.to(v.dtype).double() @ v.double()).to(v.dtype)


def dense(q, k, v, visible=None, scale=None, edit=lambda scores: scores):
    """Rounds to the inputs' type after every step, so in float64 it is the truth."""
    weights, lse = softmax(edit(scores_of(q, k, scale)), visible)
    return weigh(weights, v), lse


def dense_fp8(q, k, v, visible=None):
    """The baseline for FP8: weights of e4m3, and exact sums."""
    weights = softmax(scores_of(q.double(), k.double()), visible)[0]
    peak = torch.nn.functional.pad(weights, (0, 1), value=1e-30).amax(-1, keepdim=True) / 256
    return weigh((weights / peak).to(torch.float8_e4m3fn).double() * peak, v.double()).bfloat16()


def assert_accurate(actual, exact, baseline):
    """At most twice the error of dense attention in the input type, plus one rounding step."""
    assert actual.shape == exact.shape
    if exact.numel() == 0:
        return
    if actual.dtype == torch.float32:
        torch.testing.assert_close(actual.double(), exact, atol=1e-3, rtol=0)
        return
    step = torch.finfo(actual.dtype).eps
    error, allowed = actual.double() - exact, (baseline.double() - exact).nan_to_num(0, 0, 0)
    largest_step = step * 2 ** torch.floor(torch.log2(exact.abs().max()))
    assert error.abs().max() <= 2 * allowed.abs().max() + largest_step
    size = exact.norm(dim=-1).clamp_min(1e-30)
    assert (error.norm(dim=-1) / size).max() <= 2 * (allowed.norm(dim=-1) / size).max() + step


def assert_close(actual, exact, steps=2):
    """Within so many rounding steps of bf16, in the mean and of the largest."""
    for ours, truth in zip(actual, exact, strict=True):
        error = ours.double() - truth
        assert error.norm() <= steps * 2**-8 * truth.norm() + 1e-6
        assert error.abs().max() <= 2 * steps * 2**-8 * truth.abs().max() + 1e-6


def assert_attention(result, q, k, v, **options):
    o, lse = result if isinstance(result, tuple) else (result, None)
    exact, exact_lse = dense(q.double(), k.double(), v.double(), **options)
    assert_accurate(o, exact, dense(q, k, v, **options)[0])
    if lse is not None:
        torch.testing.assert_close(lse.double(), exact_lse, atol=1e-3, rtol=1e-5)


def differentiate(function, tensors, weights):
    """The gradients of a weighted sum of the outputs. `weights` is filled if it is empty."""
    tensors = [x.detach().requires_grad_() for x in tensors]
    outputs = function(*tensors)
    outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
    if not weights:
        weights += [normal(*y.shape, dtype=y.dtype, device=y.device) for y in outputs]
    given = [weight.to(y.dtype) for weight, y in zip(weights, outputs, strict=True)]
    return torch.autograd.grad(outputs, tensors, given, materialize_grads=True)


def measure_gradients(function, formula, tensors):
    """For each input, on one draw of weights: our errors, dense attention's, and a rounding step.

    Each is a pair, for the largest element and the worst row. It also gives, for each row of any
    gradient, the squared sizes of ours, of the truth, and of dense attention's error.
    """
    weights = []
    actual = differentiate(function, tensors, weights)
    exact = differentiate(formula, [x.double() for x in tensors], weights)
    widened = [x.bfloat16() if x.itemsize == 1 else x for x in tensors]
    baseline = differentiate(formula, widened, weights)
    measures = torch.zeros(len(tensors), 3, 2, dtype=torch.double)
    rows = [torch.zeros(3, 0)]
    for i, (x, ours, truth, dense) in enumerate(zip(tensors, actual, exact, baseline, strict=True)):
        assert (ours.dtype, ours.shape) == (x.dtype, x.shape)
        if x.numel() == 0:
            continue
        # Where terms cancel, as for a query with one key, what is left of them is no yardstick.
        least = 0.1 if truth.abs().max() > 1e-9 else 4
        size = truth.norm(dim=-1)
        size = size.clamp_min(size.mean()).clamp_min(least if size.numel() >= 8 else 4)
        errors = ours.double() - truth, (dense.to(x.dtype).double() - truth).nan_to_num(0, 0, 0)
        step = 1e-4 if x.dtype == torch.float32 else torch.finfo(x.dtype).eps
        pairs = [[error.abs().max(), (error.norm(dim=-1) / size).max()] for error in errors]
        measures[i] = torch.tensor([*pairs, [step * truth.abs().max().clamp_min(least), step]])
        sizes = torch.stack(torch.atleast_1d(ours.double(), truth, errors[1])).square().sum(-1)
        rows.append(sizes.reshape(3, -1).cpu())
    return measures, torch.cat(rows, 1)


def assert_gradients(function, formula, *tensors):
    """The accuracy rule for each gradient.

    With few rows the largest error is luck, so both sides get further draws where it fails.
    The rule measures a small row against larger ones, so no row may go missing either.
    """
    draws, rows, is_within = [], 0, False
    for _ in range(6):
        measures, sizes = measure_gradients(function, formula, tensors)
        draws.append(measures)
        ours, dense, step = torch.stack(draws).amax(0).unbind(1)
        is_within |= bool((ours <= 2 * dense + step).all())
        rows = rows + sizes
        is_missing = (rows[0] < rows[1] / 16) & (rows[1] > 1e-18)
        if is_within and not is_missing.any():
            return
    is_missing &= rows[2] < rows[1] / 16
    assert not is_missing.any(), f"the rows {is_missing.nonzero().flatten()} are missing"
    # One unlucky draw stays the worst, whereas a fault shows in the mean too.
    ours, dense, step = torch.stack(draws).mean(0).unbind(1)
    assert is_within or (ours <= 2 * dense + step).all(), f"mean errors of {ours}, against {dense}"


def tool(name, *arguments, fails=False, with_messages=False, **options):
    """What a tool prints: its output, or with `fails` its error."""
    result = subprocess.run(
        [native.NATIVE / "bin" / f"attn-{name}", *map(str, arguments)],
        capture_output=True,
        text=True,
        errors="replace",
        timeout=300,
        check=False,
        **options,
    )
    assert result.returncode == (1 if fails else 0), result.stderr
    return result.stderr if fails else result.stderr * with_messages + result.stdout


def run_python(*arguments, **environment):
    path = os.pathsep.join([str(native.PACKAGE.parent), os.environ.get("PYTHONPATH", "")])
    return subprocess.Popen(
        [sys.executable, *arguments],
        env={**os.environ, "PYTHONPATH": path, **environment},
        stdout=subprocess.PIPE,
        text=True,
    )


def rotated(x, cos, sin, interleaved):
    """Rotary embedding as a product of complex numbers. Positions are the last axis but one."""
    pairs = cos.shape[-1]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if interleaved
        else (slice(pairs), slice(pairs, 2 * pairs))
    )
    result = x.double()
    turned = (result[..., first] + 1j * result[..., second]) * (cos.double() + 1j * sin.double())
    result[..., first], result[..., second] = turned.real, turned.imag
    return result.to(x.dtype)
