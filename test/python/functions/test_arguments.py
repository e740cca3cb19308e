"""A bad argument raises attn.Error, under the name that the caller used."""

import inspect

import attn
import numpy
import pytest
import torch
from support import ATTENTION, normal

X = normal(2, 2, 4, 16)
X8 = X.to(torch.float8_e4m3fn)
OFFSETS = torch.tensor([0, 2], dtype=torch.int32)
CALLS = {
    attn.attention: {"q": X8, "k": X8, "v": X8},
    attn.attention_varlen: dict.fromkeys("qkv", X8[0])
    | {"cu_seqlens_q": OFFSETS, "cu_seqlens_k": OFFSETS},
    attn.decode: {"q": X8, "k_cache": X8, "v_cache": X8},
    attn.custom_attention_forward: {"q": X, "k": X, "v": X},
    attn.scaled_dot_product_attention: {"query": X, "key": X, "value": X},
    attn.merge: {"outputs": [X], "lses": [X[..., 0].float()]},
    attn.quantize: {"tensor": X},
    attn.append: {"cache": X8.clone(), "new": X, "lengths": OFFSETS},
    attn.rotate: {"x": X, "lengths": OFFSETS + 4, "rotary": (X[0, 0].T, X[0, 1].T)},
    attn.flex_attention: {"query": X, "key": X, "value": X},
}
NONSENSE = ["3", [1.5, 2, 3], {"a": 1}, torch.ones(3, 1, 1, 1, 5, dtype=torch.complex64)]


@pytest.mark.parametrize(
    ("function", "name"),
    [(f, name) for f in CALLS for name in inspect.signature(f).parameters],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_nonsense_in_any_argument(function, name):
    function(**CALLS[function])
    for value in NONSENSE + [None] * (name in CALLS[function]):
        with pytest.raises(attn.Error, match=f"'{name}'"):
            function(**CALLS[function] | {name: value})


@pytest.mark.parametrize(
    ("function", "change", "message"),
    [
        (attn.attention, {"softcap": 1e39}, "'softcap' must be finite in f32"),
        (attn.attention, {"softcap": 1e-60}, "'softcap' must be positive"),
        (attn.attention, {"scale": 10**400}, "'scale' must be finite in f32"),
        (attn.attention, {"window": (1.5, None)}, "'window' takes whole numbers"),
        (attn.attention, {"alibi": torch.ones(3)}, "'alibi' needs one value for each head"),
        (attn.attention, {"alibi": torch.ones(2).half()}, "'alibi' holds torch.float16"),
        (attn.attention, {"k": X}, "'k' holds torch.float16"),
        (attn.attention, {"lengths": OFFSETS[:1]}, "'lengths' has the shape"),
        (attn.attention_varlen, {"cu_seqlens_k": OFFSETS[:1]}, "'cu_seqlens_k' has the shape"),
        (attn.decode, {"v_cache": X8[:, :, :3]}, "'v_cache' has the shape"),
        (attn.custom_attention_forward, {"sm_scale": float("nan")}, "'sm_scale' must be finite"),
        (attn.scaled_dot_product_attention, {"attn_mask": OFFSETS[:1]}, "'attn_mask' must hold"),
        (attn.scaled_dot_product_attention, {"key": X.to("meta")}, "'key' is on meta"),
    ],
)
def test_a_near_miss(function, change, message):
    with pytest.raises(attn.Error, match=message):
        function(**CALLS[function] | change)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attn.load(None), "'path' must be the name of a file"),
        (lambda: attn.load("a\0b"), "cannot read"),
        (lambda: attn.load(ATTENTION, kernel=1), "'kernel' must be"),
        (lambda: attn.load(ATTENTION, schedule={"block": "64"}), "'schedule' takes"),
        (lambda: attn.load(ATTENTION, tuning=1), "'tuning' must be"),
        (lambda: attn.compile(b"kernel"), "'text' must be"),
        (lambda: attn.load(ATTENTION)(X, X, X, 1e39), "'scale' is 1e.39, which does not fit f32"),
        (lambda: attn.load(ATTENTION)(X, X, X, q=X), "'q' is given twice"),
        (lambda: attn.load(ATTENTION)(X, X, X, D=[1]), "-D D"),
    ],
)
def test_own_kernels(call, message):
    with pytest.raises(attn.Error, match=message):
        call()


def test_numpy_numbers_are_numbers():
    two, half = numpy.int64(2), numpy.float32(0.5)
    ours = attn.decode(X, X, X, window=(two, two), split_size=two, scale=half, causal=numpy.True_)
    assert torch.equal(ours, attn.decode(X, X, X, window=(2, 2), split_size=2, scale=0.5))
    kernel = attn.load(ATTENTION, schedule={"stages": two}, D=numpy.int32(16))
    assert torch.equal(kernel(X, X, X, half)[0], attn.attention(X, X, X, scale=0.5, causal=True))
