"""The linear layers of hybrid models run on attn.linear, and give eager's results."""

import attn
import pytest
import torch
from attn._functions import shipped

transformers = pytest.importorskip("transformers")
tiny_models = pytest.importorskip("tiny_models")
attn.register_transformers()
pytestmark = pytest.mark.filterwarnings("ignore")
LINEAR = {shipped.CHUNKED, shipped.STEPWISE}


def narrow(settings):
    sizes = {name: 16 for name in settings if name.startswith("linear") and "head_dim" in name}
    return settings | sizes | {name: 2 for name in settings if name.startswith("linear_num")}


@pytest.fixture(params=["qwen3_next", "qwen3_5_text", "kimi_linear"])
def pair(request, place):
    if request.param not in tiny_models.CAUSAL:
        pytest.skip("this version of Transformers lacks the model")
    return [model.to(place) for model in tiny_models.build_causal_pair(request.param, True, narrow)]


def test_logits_and_gradients(pair):
    def train(model):
        result = model(input_ids=tokens, labels=tokens, use_cache=False)
        result.loss.backward()
        return [result.logits, *(x.grad for x in model.parameters())]

    eager, ours = pair
    tokens = torch.randint(3, 200, (2, 70), device=eager.device)
    with tiny_models.watching() as kernels:
        actual = train(ours)
    assert kernels & LINEAR == {shipped.CHUNKED}
    torch.testing.assert_close(actual, train(eager), atol=1e-4, rtol=1e-3)


def test_generation_and_switching_back(pair):
    def generate(model):
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        return model.generate(tokens, min_new_tokens=3, max_new_tokens=3, **options).logits

    eager, ours = pair
    tokens = torch.randint(3, 200, (1, 20), device=eager.device)
    with tiny_models.watching() as kernels:
        actual = generate(ours)
    assert kernels >= LINEAR
    torch.testing.assert_close(actual, expected := generate(eager), atol=1e-4, rtol=1e-3)
    ours.set_attn_implementation("eager")
    torch.testing.assert_close(generate(ours), expected, atol=0, rtol=0)
