"""attn behind PyTorch's own scaled_dot_product_attention."""

import math

import attn
import pytest
import torch
import torch.nn.attention as registry
import torch.nn.functional as F
from attn._core import plan
from support import assert_attention, assert_close, assert_gradients, dense, distances, normal
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("error:(?s).*Overriding")


@pytest.fixture
def registered(place):
    with attn.register_torch(cpu=place == "cpu") as registration:
        yield registration


def test_it_switches_on_and_back(place):
    q, k, v = normal(3, 1, 2, 70, 64, device=place)
    before = F.scaled_dot_product_attention(q, k, v), torch.backends.cuda.cudnn_sdp_enabled()
    for switch_back in ("remove", "restore"):
        registration = attn.register_torch(cpu=place == "cpu")
        assert registry.current_flash_attention_impl() == "attn"
        assert torch.equal(F.scaled_dot_product_attention(q, k, v), attn.attention(q, k, v))
        if switch_back == "restore":
            registry.restore_flash_attention_impl()
        else:
            registration.remove()
        assert registry.current_flash_attention_impl() is None
        assert torch.equal(F.scaled_dot_product_attention(q, k, v), before[0])
        assert torch.backends.cuda.cudnn_sdp_enabled() == before[1]
        assert registration.calls == {"attn": 1}


def test_an_inner_registration_gives_way_to_the_outer():
    q = normal(1, 1, 9, 16)
    with attn.register_torch(cpu=True) as outer:
        with attn.register_torch(cpu=True) as inner:
            F.scaled_dot_product_attention(q, q, q)
        F.scaled_dot_product_attention(q, q, q)
    assert outer.calls == inner.calls == {"attn": 1}
    assert registry.current_flash_attention_impl() is None


def test_cpu_tensors_stay_with_pytorch():
    with attn.register_torch() as registration:
        F.scaled_dot_product_attention(*normal(3, 1, 1, 9, 16))
    assert not registration.calls


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_calls_that_other_backends_would_take(place, registered, mode):
    with mode():
        q, (k, v) = normal(2, 4, 50, 64, device=place), normal(2, 2, 2, 90, 64, device=place)
        mask = torch.rand(50, 90, device=place) < 0.8
        order = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
        with sdpa_kernel(order, set_priority=True):
            masked = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        causal = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.2, enable_gqa=True)
        wide = F.scaled_dot_product_attention(k[0].float(), k[0].float(), v[0].float())
    assert registered.calls == {"attn": 3}
    assert_attention(masked, q, k, v, visible=mask)
    assert_attention(causal, q, k, v, visible=distances(q, k) >= 40, scale=0.2)
    assert_attention(wide, k[0].float(), k[0].float(), v[0].float())


def test_it_says_what_it_left_to_pytorch(place, registered):
    q, wide = normal(1, 1, 9, 16, device=place), normal(1, 1, 9, 1024, device=place)
    with sdpa_kernel(SDPBackend.MATH):
        F.scaled_dot_product_attention(q, q, q)
    exact = F.scaled_dot_product_attention(*[q.double()] * 3)
    torch.testing.assert_close(exact, dense(*[q.double()] * 3)[0], atol=1e-12, rtol=0)
    F.scaled_dot_product_attention(wide, wide, wide)
    assert [*registered.calls] == [
        "PyTorch, since sdpa_kernel leaves out FLASH_ATTENTION",
        "PyTorch, since the tensors hold torch.float64",
        "PyTorch, since heads have more than 1024 bytes",
    ]


def test_gradients_and_transforms(place, registered):
    q, k, v = normal(3, 2, 2, 70, 64, device=place)
    bias = normal(70, 70, device=place)
    assert_gradients(
        F.scaled_dot_product_attention,
        lambda q, k, v, bias: dense(q, k, v, edit=lambda s: s + bias)[0],
        *(q, k, v, bias),
    )
    lower = F.scaled_dot_product_attention(q[:, :, :9], k, v, causal_lower_right(9, 70))
    assert_attention(lower, q[:, :, :9], k, v, visible=distances(q[:, :, :9], k) >= 0)
    assert_attention(torch.vmap(F.scaled_dot_product_attention)(q, k, v), q, k, v)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_module_trains(place, registered, backend, monkeypatch):
    layer = torch.nn.MultiheadAttention(64, 2, batch_first=True, device=place)
    x = torch.randn(2, 40, 64, device=place)

    def run(module):
        return torch.autograd.grad(
            module(x, x, x, need_weights=False)[0].square().sum(), [*layer.parameters()]
        )

    with sdpa_kernel(SDPBackend.MATH):
        expected = run(layer)
    launched, launch = [], plan.Plan.__call__
    monkeypatch.setattr(plan.Plan, "__call__", lambda *x: launched.append(x[0]) or launch(*x))
    torch._dynamo.reset()
    gradients = run(torch.compile(layer, fullgraph=True, backend=backend))
    torch.testing.assert_close(gradients, expected, atol=1e-3, rtol=1e-3)
    assert len(launched) == 2


@pytest.mark.parametrize("p", [0.0, 0.3])
def test_the_operators_of_flash_attention(place, registered, p):
    q, k, v = [normal(1, 2, n, 64, device=place).requires_grad_() for n in (50, 90, 90)]
    gradient = normal(1, 2, 50, 64, device=place)
    results = []
    for attend in (
        lambda: aten._scaled_dot_product_flash_attention(q, k, v, p, True, scale=0.2)[0],
        lambda: attn.scaled_dot_product_attention(
            q, k, v, causal_lower_right(50, 90), p, scale=0.2
        ),
    ):
        torch.manual_seed(1)
        results.append([o := attend(), *torch.autograd.grad(o, (q, k, v), gradient)])
    assert_close(results[0], [x.double() for x in results[1]], steps=1)


@pytest.mark.parametrize("options", [{}, {"softcap": 3.0, "scale": 0.2}])
def test_a_backward_pass_for_a_share_of_the_keys(device, options):
    """The first queries see no key at all, and the next ones none of the second share."""
    (q, d_o), (k, v) = (
        normal(2, 1, 4, 150, 64, device=device),
        normal(2, 1, 2, 130, 64, device=device),
    )
    visible = distances(q, k) >= 0
    o, lse = attn.attention(q, k, v, causal=True, return_lse=True, **options)
    first = attn.attention_backward(
        d_o, q, k[:, :, :60], v[:, :, :60], o, lse, mask=visible[:, :60], **options
    )
    second = attn.attention_backward(
        d_o, q, k[:, :, 60:], v[:, :, 60:], o, lse, causal=True, **options
    )
    joined = (
        first[0] + second[0],
        *[torch.cat(x, 2) for x in zip(first[1:], second[1:], strict=True)],
    )
    exact = [x.double().requires_grad_() for x in (q, k, v)]
    cap = options.get("softcap", math.inf)
    edit = (lambda s: cap * (s / cap).tanh()) if options else (lambda s: s)
    truth = dense(
        *[x[:, :, 20:] if x is exact[0] else x for x in exact],
        visible[20:],
        options.get("scale"),
        edit,
    )[0]
    assert_close(joined, torch.autograd.grad(truth, exact, d_o[:, :, 20:].double()), steps=0.5)
