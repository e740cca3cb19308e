"""Generated programs. `--programs N` runs more."""

import random
import re

import attn
import pytest
import torch
from generator import Program
from harness import emulating, on_blocks
from support import differentiate, normal

MASKS = [
    "cols.T <= rows + a",
    "rows - cols.T < b",
    "cols.T < a",
    "cols.T >= b",
    "rows // b == cols.T // b",
    "cols.T % 300 < b",
    "abs(rows - cols.T) > b",
    "(rows + cols.T) % 3 != 0",
    "ids[cols].T == ids[rows]",
    "ids[cols].T > 1",
    "rows > a",
    "2 * cols.T < rows",
]
EDITS = [
    "scores",
    "tanh(scores / 4) * 4",
    "scores + f32(cols.T - rows) * 0.01",
    "scores * scores * 0.1",
    "scores + ids[cols].T",
    "-scores",
]
LEARNED_EDITS = [
    "scores * w[h, 0]",
    "scores + w[h, cols].T",
    "scores * sigmoid(w[h, rows]) - w[0, cols].T",
    "scores + w[h, abs(rows - cols.T) // 16]",
    "scores + w[h, ids[cols].T] * sum(q[h, rows, :], axis=1) * 0.1",
]
WEIGHTS = [
    "weights, acc = softmax.step(where(visible, scores, -inf), acc)",
    "weights, acc = softmax.step(where(~visible, -inf, scores), acc)",
    "weights = where(visible, sigmoid(scores), 0) * 0.01",
]


def make_mask(draw, depth=2):
    if depth == 0 or draw.random() < 0.3:
        return draw.choice(["({})", "({})", "~({})"]).format(draw.choice(MASKS))
    return f"({make_mask(draw, depth - 1)} {draw.choice('&&|^')} {make_mask(draw, depth - 1)})"


def make_source(draw, d, edits=EDITS):
    weights = draw.choice(WEIGHTS)
    return f"""
kernel generated[T, D](q: T[H, M, D], k: T[H, N, D], v: T[H, N, D], ids: i32[L], a: i32, b: i32) -> (o: T[H, M, D]):
    for h, rows in parallel(H, tiles(M)):
        acc, softmax = zeros(rows, D), online_softmax(rows)
        for cols in {draw.choice(["tiles(N)", "reversed(tiles(N))", "tiles(b, N - 7)", "reversed(tiles(minimum(rows.stop, N)))"])}:
            scores = dot(q[h, rows, :], k[h, cols, :].T) * {draw.choice([1, 5]) * d**-0.5}
            scores, visible = {draw.choice(edits)}, {make_mask(draw)}
            {weights}
            acc += dot(T(weights), v[h, cols, :])
        o[h, rows, :] = T({"softmax.normalize(acc)" if "step" in weights else "acc"})
"""


def test_any_program(device, program_seed):
    torch.manual_seed(program_seed)
    program = Program(program_seed)
    inputs, outputs = program.make_arguments()
    exact = program.compute(inputs, outputs, program.dtype)
    kernel = attn.compile(program.source, T=program.dtype)
    given = {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}
    written = {name: pad_rows(x, device) for name, x in outputs.items()}
    kernel(**given, **written)
    for ours, (truth, _) in zip(written.values(), exact, strict=True):
        assert_near(ours.cpu(), truth, program)


def assert_near(ours, truth, program):
    tolerance = max(6 * torch.finfo(program.dtype).eps, 1e-4)
    error = (ours.double() - truth).abs()
    assert truth.numel() == 0 or error.max() <= tolerance * (truth.abs().max() + 1), program.source


def find_gradients(results, tensors, weights):
    pairs = [(y, w.to(y)) for y, w in zip(results, weights, strict=True) if y.requires_grad]
    if not pairs:
        return [torch.zeros(x.shape, dtype=torch.double) for x in tensors]
    results, weights = zip(*pairs, strict=True)
    gradients = torch.autograd.grad(results, tensors, weights, materialize_grads=True)
    return [x.cpu().double() for x in gradients]


def compare_gradients(program, kernel, device, inputs, outputs, wanted):
    """Checks the outputs, and gives the inputs whose gradients are off."""
    weights = [torch.randn(y.shape).to(y.dtype) for y in outputs.values()]

    def differentiate_reference(dtype):
        leaves = {name: inputs[name].double().requires_grad_() for name in wanted}
        results = program.compute(inputs | leaves, outputs, dtype)
        return results, find_gradients([y for y, _ in results], [*leaves.values()], weights)

    def call(arguments):
        results = kernel(**arguments)
        return [results] if torch.is_tensor(results) else results

    exact, truths = differentiate_reference(program.dtype)
    given = {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}
    leaves = {name: given[name].detach().requires_grad_() for name in wanted}
    results = call(given | leaves)
    for name, ours, plain, (truth, is_set) in zip(
        outputs, results, call(given), exact, strict=True
    ):
        ours, plain = ours.detach().cpu()[is_set], plain.cpu()[is_set]
        assert_near(ours, truth.detach()[is_set], program)
        has_one_order = not program.repeats and not re.search(rf"{name}\[.*\] \+=", program.body)
        assert torch.equal(ours, plain) or not has_one_order, program.source

    gradients = find_gradients(results, [*leaves.values()], weights)
    unrounded = differentiate_reference(torch.double)[1]
    step, off = max(4 * torch.finfo(program.dtype).eps, 1e-4), {}
    for name, ours, truth, other in zip(wanted, gradients, truths, unrounded, strict=True):
        # What is left where terms cancel, as all do for a softmax of one key.
        rest = (0.1 if truth.norm() > 1e-9 else 1) * truth.numel() ** 0.5
        allowed = 3 * (truth - other).norm() + step * (truth.norm() + rest)
        if not (error := (ours - truth).norm()) <= allowed:
            off[name] = f"{error:.3g} of {truth.norm():.3g}, where {allowed:.3g} is allowed"
    return off


def test_any_gradient(device, program_seed):
    """Against autograd of the reference."""
    torch.manual_seed(program_seed)
    program = Program(program_seed, is_wide=True)
    draw = program.draw
    inputs, outputs = program.make_arguments()
    floats = [name for name, (dtype, _) in program.inputs.items() if dtype in ("T", "f32")]
    wanted = [name for name in floats if draw.random() < 0.8] or floats
    kernel = attn.compile(program.source, T=program.dtype, deterministic=draw.random() < 0.25)
    # Rounding can decide a near tie, or a sum may cancel. A fault shows on other floats too.
    for _ in range(3):
        if not (off := compare_gradients(program, kernel, device, inputs, outputs, wanted)):
            return
        inputs |= {name: program.make_tensor(name, *program.inputs[name]) for name in floats}
    pytest.fail(f"{off}\n{program.source}")


def pad_rows(x, device):
    """An output that TMA can write."""
    return x.new_zeros(*x.shape[:-1], -(-x.shape[-1] // 8) * 8).to(device)[..., : x.shape[-1]]


@pytest.mark.emulator
def test_generated_program(program_seed):
    draw = random.Random(program_seed)
    d = draw.choice([16, 40, 64, 128])
    source = make_source(draw, d)
    schedule = {
        # Three consumers may lack the registers for the widest heads.
        "consumers": min(draw.randint(1, 3), 2 if d == 128 else 3),
        "block": draw.choice([16, 32, 48, 64]),
        "stages": draw.randint(1, 4),
    }
    schedule |= {
        name: int(draw.random() < 0.7) for name in ("skip", "rotate", "ping_pong", "guard")
    }
    schedule["overlap"] = int(d < 128 and draw.random() < 0.5)
    m, n = draw.randint(1, 500), draw.choice([draw.randint(1, 400), draw.randint(1100, 2500)])
    dtype = draw.choice([torch.half, torch.bfloat16])
    ids = torch.randint(0, 4, (max(m, n),), dtype=torch.int32).sort().values
    arguments = [normal(2, length, d, dtype=dtype) for length in (m, n, n)] + [
        ids,
        draw.randint(-200, 900),
        draw.randint(1, 300),
    ]

    kernel = attn.compile(source, schedule=schedule)
    expected = kernel(*arguments)
    with emulating(program_seed), on_blocks(draw.randint(1, 3)):
        emulated = kernel(*arguments)
    tolerance = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(
        emulated,
        expected,
        atol=tolerance,
        rtol=tolerance,
        msg=lambda text: f"{text}\n{source}{schedule}",
    )


@pytest.mark.emulator
def test_generated_gradient(program_seed):
    """In f32 against finite differences, and then in f16 on the emulator against the f32 result."""
    draw = random.Random(program_seed)
    d = draw.choice([16, 40, 64, 128])
    source = make_source(draw, d, EDITS + LEARNED_EDITS).replace("b: i32", "b: i32, w: f32[H, X]")
    kernel = attn.compile(source, deterministic=draw.random() < 0.5)
    m, n = draw.randint(1, 400), draw.randint(1, 400)
    ids = torch.randint(0, 4, (max(m, n),), dtype=torch.int32).sort().values
    a, b = draw.randint(-50, 400), draw.randint(1, 200)
    inputs = [*(normal(2, length, d).float() for length in (m, n, n)), torch.randn(2, 400)]
    weights = [normal(2, m, d).float()]

    def run(q, k, v, w):
        return kernel(q, k, v, ids, a, b, w)

    def move(i, step):
        moved = run(*inputs[:i], inputs[i] + step, *inputs[i + 1 :])
        return (moved.double() * weights[0]).sum()

    gradients = differentiate(run, inputs, weights)
    for i, gradient in enumerate(gradients):
        step = 1e-3 * torch.randn_like(gradient)
        measured, expected = (move(i, step) - move(i, -step)) / 2, (gradient * step).sum()
        assert abs(measured - expected) <= 1e-5 * gradient.norm() + 1e-4, source
    halves = [*(x.half() for x in inputs[:3]), inputs[3]]
    with emulating(program_seed), on_blocks(draw.randint(1, 3)):
        emulated = differentiate(run, halves, weights)
    if "rows.stop" in source:
        # The result depends on the height of the tiles, which can differ between the two types.
        consumers = re.search(r"consumers=(\d)", kernel.explain(*halves[:3], ids, a, b, halves[3]))
        kernel = attn.compile(
            source.replace("tiles(M)", f"tiles(M, size={64 * int(consumers[1])})")
        )
        gradients = differentiate(run, inputs, weights)
    for ours, truth in zip(emulated, gradients, strict=True):
        assert (ours - truth).norm() <= 0.01 * truth.norm() + 0.1, source
