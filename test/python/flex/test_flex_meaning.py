"""A score function means in attn.flex_attention what it means under torch.vmap."""

import math
import random

import attn
import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.filterwarnings("ignore")
B, H, N = 2, 2, 16
TYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32"]


def make_tensors(device):
    """Multiples of 1/4, so that sums and products are exact in any order."""
    generator = torch.Generator().manual_seed(1)

    def draw(*shape):
        return torch.randint(-8, 9, shape, generator=generator)

    tensors = {"V": draw(N) / 4, "T": draw(N, 4) / 4, "S": draw(N + 1, N + 1) / 4}
    tensors |= {"C": draw(N, 3, N) / 4, "I": draw(N, 3) % 4, "W": draw(4, 4) / 4}
    tensors |= {"float64": draw(N).double() / 3, "huge": draw(N).int() * 2**27}
    for name in TYPES:
        dtype = getattr(torch, name)
        tensors[name] = (draw(N) / 4 if dtype.is_floating_point else draw(N) * 15).to(dtype)
    return {name: x.to(device) for name, x in tensors.items()}


def define(body, device):
    """Statements and a last expression, parted by semicolons."""
    *statements, result = body.split("; ")
    lines = "".join(f"\n    {line}" for line in [*statements, f"return {result}"])
    space = {"torch": torch, "F": F, "math": math, **make_tensors(device)}
    exec(f"def score_mod(s, b, h, i, j):{lines}", space)
    return space["score_mod"]


def make_inputs():
    generator = torch.Generator().manual_seed(2)
    q, k = torch.randint(-1, 2, (2, B, H, N, 16), generator=generator).float()
    return q, k, torch.eye(N).expand(B, H, N, N)


def expect(function, q, k):
    # Each call gets indices of its own, to write to.
    def on_copies(s, *indices):
        zero = sum(indices) * 0
        return function(s + 0, *[x + zero for x in indices])

    mapped = on_copies
    for axis in (3, 2, 1, 0):
        mapped = torch.vmap(mapped, (0, *[0 if axis == i else None for i in range(4)]))
    return mapped(q @ k.mT / 4, *map(torch.arange, (B, H, N, N))).float()


def check(body, device):
    """With these values, the output is the softmax itself."""
    q, k, v = make_inputs()
    scores = expect(define(body, "cpu"), q, k)
    given = [x.to(device) for x in (q, k, v)]
    o, lse = attn.flex_attention(*given, define(body, device), return_lse=True)
    options = {"atol": 2e-4, "rtol": 2e-4, "msg": lambda text: f"{body}\n{text}"}
    torch.testing.assert_close(lse.cpu(), scores.logsumexp(-1), **options)
    torch.testing.assert_close(o.cpu(), scores.softmax(-1), **options)


PROBES = {
    "truth values": [
        "torch.where(~((i > j) * (j < 5)), s, -3.0)",
        "s + ((i > j) + (j < 5))",
        "s + ~torch.maximum(i > j, j < 5) + ~torch.minimum(i > j, j < 5)",
        "s + torch.add(i > j, j < 5, alpha=False) + (i > j) * True + ((i > j) + 1)",
        "s + ((i > j) < (j < 5)) + (i > j).sign() + torch.logical_xor(s, j)",
        "s + (T[j] > 0).sum() + ~(T[j] > 0).amax() + (T[j] > 0).cumsum(0)[2]",
        "s + torch.full_like(i > j, 2) + s.bool() + ~bool[j]",
    ],
    "keywords": [
        "torch.where(i >= j, other=s * 0 - 5, input=s)",
        "s.where(other=-s, condition=i >= j)",
        "torch.sub(other=s, input=i, alpha=2) / 4 + torch.rsub(s, j, alpha=2) / 4",
        "torch.pow(exponent=2, input=s) + torch.div(other=3, input=j - i, rounding_mode='floor')",
        "s.clamp(max=1, min=-0.5) + torch.lt(other=i, input=j) + s.masked_fill(value=1, mask=i > j)",
        "torch.round(s * 0.3 + 0.01, decimals=1) + torch.remainder(other=3, input=i - j)",
    ],
    "axes": [
        "s + T[j].max(-1)[0] + T[i].min(0).values",
        "s + T[j].max(0).indices + T[i].argmin() + T[j].max() + T[j].mean()",
        "s + C[j, :, :4].sum(0)[1] + C[i, :, :4].amax(1, keepdim=True)[2, 0]",
        "s + T[j].sum(dtype=torch.int64) + T[i].prod() / 8 + T[j].logsumexp(0)",
        "s + T[j].softmax(-1)[h] + (T[i] - T[j]).norm() + T[j].flip(0)[b] + T[j].roll(1)[0]",
        "s + T[i] @ W @ T[j] / 8 + torch.einsum('a,a->', T[i], T[j]) / 4",
        "s + torch.dot(T[j], T[i]) / 4 + torch.inner(T[i], T[j]) / 4 + T[i] @ T[i] / 4",
        "torch.stack([s, i / 4, -s])[j % 3] + torch.cat([T[j], s[None]]).sum()",
        "s + T[j].unsqueeze(0).squeeze()[1] + T[j].view(2, 2).T[0, 1] + sum(T[i])",
    ],
    "indices": [
        "s * V[int64[0] % 16] + S[int64[1] % 16, j]",
        "s * S[i, i] + S[j, j] + S[j, i]",
        "s + S[i + 1, i] + S[i, i + 1] + S[i + 1, j] + S[j + 1, j]",
        "s + C[i, h, i] + C[i + 0, -1, j] + C[j, b][i] + C[..., j][i, 0]",
        "s + V[i - j] + V[-1 - j] + S[1:, j][i] + S[i, 2::2][j % 7 - 3] + S[i].T[j]",
        "s + T[j][I[i]].sum() + W[I[j], I[i]].sum() + T[j].gather(0, I[i]).sum()",
        "s + S.T[i, j] + V.cumsum(0)[j] / 4 + V.atan()[i] + V[3] * V.shape[0] / 16",
        "s + F.embedding(j, T).sum() + T.index_select(0, i[None]).sum() + V[int32[j] % 16]",
        "s + torch.tensor([0.5, 2.0], device=s.device)[h] + (V * torch.tensor(2.0))[j]",
    ],
    "narrow integers": [
        "s + (uint8[i] + uint8[j]) / 64 + (uint8[i] - uint8[j]) / 64",
        "s + (int8[i] * int8[j]) / 64 + (-uint8[j]) / 64 + (~uint8[i]) / 64",
        "s + (huge[i] * 3 + huge[j]) % 7 + (int16[i] * int16[j] * 9) % 5",
        "s + (j * 40).to(torch.int8) / 64 + (i - j).byte() / 64 + (j << 29).int() % 5",
        "s + (uint8[j] << 3) / 64 + (uint8[j] > -1) + (int8[j] + 100 > 0) + (int8[j] - 8).abs() / 64",
        "s + (j + 3) ** 15 % 7 + 3 ** (j + i) % 5 + (i - 2) ** (j - 3) % 3",
    ],
    "narrow floats": [
        "s + ((bfloat16[i] + 100) * bfloat16[j]) % 4",
        "s + ((j + 2048).half() + float16[i]) % 4 + (bfloat16[j] * (i * 37)) % 4",
        "s + ((j / 10).half() == 0.1) + torch.where(i > j, bfloat16[j], 0.3)",
    ],
    "float64": [
        "s + float64[h] * (j - i) / 4",
        "(s.double() / 3).tanh() * float64[j]",
        "torch.where(s.double() > 0.5, s + float64[i].float(), float64[j])",
    ],
    "in place": [
        "x = s; x += 1; s * x",
        "s.mul_(2); s.clamp_(min=-1); s.masked_fill_(i > j, 2); s",
        "x = i; x //= 2; x <<= 1; x &= 6; s + i / 4",
        "x = uint8[j].clone(); x += i * 40; s + x / 64",
        "x = T[j] * 2; y = x[1:3]; y -= s; x[0] = i / 4; x.sum()",
        "x = T[j]; x += s; x.max()",
        "x = s.clone(); F.relu(x, inplace=True); x.new_zeros(2).add_(s).sum() + x",
        "x = s.float(); x.neg_(); y = s.clone(); y.fill_(3); y.copy_(i / 4); s + y",
    ],
    "edges": [
        "s + (s / s).relu().isnan() + (s % (j - 3).float()).isnan() + (s // (j - 3.0)).isinf()",
        "s + torch.fmod(s, -0.75) + torch.div(s, 0.75, rounding_mode='trunc') + (s * 3).long()",
        "(1 / s).nan_to_num(0, 1, -1).clamp(-2, 2) + s.frac() + torch.lerp(s, V[j], 0.25)",
        "F.elu(s) + F.hardtanh(s) + F.hardswish(s) + F.mish(s) + s.expm1().clamp(max=3)",
        "torch.logaddexp(s, V[j]) + torch.heaviside(s, V[i]) + s.square().sqrt() + s.detach()",
        "torch.where(j > i, torch.tensor(-math.inf), s * torch.log(torch.tensor(3.0)))",
    ],
}


@pytest.mark.parametrize(
    "body",
    [pytest.param(x, id=f"{kind} {i}") for kind in PROBES for i, x in enumerate(PROBES[kind])],
)
def test_a_probe(place, body):
    check(body, place)


# These are exact, or rounded alike everywhere, so they may feed a comparison.
STEPS = [
    *[
        f"{{x}} {op} {{y}}"
        for op in ["+", "-", "*", "+", "-", "*", "&", "|", "^", "<", "<=", "==", "!=", ">"]
    ],
    *[f"{{x}} {op} {{n}}" for op in ["+", "-", "*", "//", "%", "&", ">=", "=="]],
    *[f"{op}{{x}}" for op in ("-", "~", "{n} - ", "{n} * ")],
    *[
        f"{{x}}.{name}()"
        for name in ["abs", "sign", "floor", "ceil", "trunc", "round", "relu", "logical_not"]
    ],
    *[
        f"torch.{name}(other={{y}}, input={{x}})"
        for name in ["maximum", "minimum", "sub", "ge", "mul"]
    ],
    "{x} / 4",
    "{x} ** 2",
    "{x} << 3",
    "{x} >> ({y} & 3)",
    "{x}.long().to(torch.{type})",
    "({x} > 0).to(torch.{type})",
    "{x}.fmod({n})",
    "torch.div({x}, {n}, rounding_mode='trunc')",
    "torch.logical_or({x}, {y})",
    "torch.where({z} > 1, other={x}, input={y})",
    "torch.where({z} != 0, {x}, {n})",
    "{x}.clamp(max={n})",
    "{x}.masked_fill({y} > 0, 1)",
    "({x} + s.bool() * False).add_({y})",
    "({x} + s.bool() * False).mul_({y})",
    "torch.stack([{x}, {y}, {z}]).max(0)[{bit}]",
    "torch.stack([{x}, {y}]).sum(-1)",
    "torch.stack([{x}, {y}])[j % 2]",
    "{type}[{x}.long() % 16]",
    "{type}[{x}.long() % 16 - 16]",
    "S[{x}.long() % 16, {y}.long() % 16]",
]


def generate(seed):
    """Steps that PyTorch refuses, or whose floats outgrow exact arithmetic, are drawn again."""
    chance, (q, k, _) = random.Random(seed), make_inputs()
    names = ["s", "i", "j", "h", "(i - j)", "(i > j)"]
    names += [f"{chance.choice(TYPES)}[{index}]" for index in "ijij"]
    lines = []
    while len(lines) < 10:
        x, y, z = [chance.choice(names[-4:] if chance.random() < 0.5 else names) for _ in "xyz"]
        number, dtype = chance.choice([2, 3, -5, 100, 0.5, True]), chance.choice(TYPES)
        step = chance.choice(STEPS).format(x=x, y=y, z=z, n=number, type=dtype, bit=seed % 2)
        line = f"x{len(lines)} = {step}"
        try:
            values = expect(define("; ".join([*lines, line, f"x{len(lines)}"]), "cpu"), q, k)
        except (RuntimeError, TypeError, IndexError):
            continue
        if values.abs().max() < 2**15 and (values * 64 % 1 == 0).all():
            names.append(f"x{len(lines)}")
            lines.append(line)
    terms = [f"x{i}.float() % {1.75 + i / 4}" for i in range(len(lines))]
    return "; ".join([*lines, f"({' + '.join(terms)}) / 4"])


def test_a_random_function(place, program_seed):
    check(generate(program_seed), place)


@pytest.mark.parametrize(
    "body",
    [
        "s * s.detach() + V[j] * V[i].detach()",
        "F.softplus(s * 50) / 50 + F.elu(s * 50) / 50 + F.logsigmoid(s) + s.relu()",
        "s * T[j].max(0)[0] + torch.dot(T[i], T[j]) / 4 + (V * 2).tanh()[j]",
        "x = T[j] * s; x[1] = V[i]; x *= 2; x.sum() / 4",
    ],
)
def test_gradients(place, body):
    def run(attend, device):
        function = define(body, device)
        q, k, v = [x.to(device) for x in make_inputs()]
        learned = [x.requires_grad_() for x in (q, k, *map(function.__globals__.get, "VT"))]
        loss = (attend(q, k, v, function) * torch.arange(N, device=device)).sum()
        return [x.cpu() for x in torch.autograd.grad(loss, learned, materialize_grads=True)]

    truth = run(lambda q, k, v, function: expect(function, q, k).softmax(-1), "cpu")
    torch.testing.assert_close(run(attn.flex_attention, place), truth, atol=2e-3, rtol=2e-3)


def test_a_truth_value_may_be_subtracted_from_a_number():
    """Only some versions of vmap allow it."""
    q, k, v = make_inputs()
    o = attn.flex_attention(q, k, v, lambda s, b, h, i, j: s - (j > i))
    torch.testing.assert_close(o, (q @ k.mT / 4 - torch.ones(N, N).triu(1)).softmax(-1))


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_a_gradient_of_the_users_own_is_refused_only_if_it_is_needed():
    def rounded(s, b, h, i, j):
        return Rounded.apply(s)

    q, k, v = make_inputs()
    torch.testing.assert_close(
        attn.flex_attention(q, k, v, rounded), (q @ k.mT / 4).round().softmax(-1)
    )
    with pytest.raises(attn.Error, match="autograd.Function"):
        attn.flex_attention(q.requires_grad_(), k, v, rounded)


@pytest.mark.parametrize("kind", PROBES)
def test_the_probes_under_compile(kind):
    functions, qkv = [define(body, "cpu") for body in PROBES[kind]], make_inputs()

    def run(q, k, v):
        return [attn.flex_attention(q, k, v, function) for function in functions]

    torch._dynamo.reset()
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*qkv), run(*qkv))
