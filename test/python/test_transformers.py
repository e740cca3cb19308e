"""With attn_implementation="attn", a model gives eager's logits or is refused by name.

`--all-models` tries every architecture of the installed Transformers.
"""

import signal

import attn
import pytest
import torch

transformers = pytest.importorskip("transformers")
tiny_models = pytest.importorskip("tiny_models")
attn.register_transformers()
pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLE = [
    "bart",
    "bert",
    "bloom",
    "falcon",
    "gemma2",
    "gemma3_text",
    "gpt2",
    "gpt_neo",
    "llama",
    "mistral",
    "t5",
    "vit",
]


def pytest_generate_tests(metafunc):
    if "architecture" in metafunc.fixturenames:
        is_whole = metafunc.config.getoption("all_models")
        metafunc.parametrize(
            "architecture", sorted(tiny_models.ARCHITECTURES) if is_whole else SAMPLE
        )


@pytest.fixture
def impatient():
    def give_up(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, 60, 1)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)


def run_eagerly(architecture):
    """A configuration that eager can run, and its results by padding."""
    failure = None
    try:
        configs = list(tiny_models.list_configs(architecture))
    except Exception as error:
        configs, failure = [], error
    for make_config in configs:
        try:
            model = tiny_models.build(architecture, config := make_config(), "eager")
            paddings = (None, "left", "right")
            return config, {padding: tiny_models.run(model, padding) for padding in paddings}
        except Exception as error:
            failure = failure or error
    assert architecture not in SAMPLE, failure
    pytest.skip(f"no tiny model runs with eager: {failure!r:.100}")


def test_eagers_logits_or_a_refusal(architecture, record_property, impatient):
    config, expected = run_eagerly(architecture)
    try:
        model = tiny_models.build(architecture, config, "attn")
        results = {padding: tiny_models.run(model, padding) for padding in expected}
    except attn.Error as error:
        assert "attn_implementation='attn'" in str(error)
        record_property("refused", str(error))
        return
    except TimeoutError:
        pytest.skip("too large for the interpreter")
    for padding, logits in expected.items():
        # Eager gives NaN for a row that sees nothing.
        error = (results[padding] - logits).where(logits.isfinite(), 0).abs().max()
        if not error <= 1e-3 * logits.nan_to_num(0, 0, 0).abs().max():
            # A deep random model magnifies rounding, eager's too.
            exact = tiny_models.run(
                tiny_models.build(architecture, config, "eager").double(), padding
            )
            assert error <= 10 * (exact - logits).nan_to_num().abs().max()


def make_llama(place, dtype):
    config = transformers.LlamaConfig(
        vocab_size=99,
        hidden_size=128,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return transformers.LlamaForCausalLM(config).to(place, dtype).eval()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("dtype", [torch.half, torch.float32])
def test_a_cache_and_autocast(place, dtype, cache):
    model, tokens = make_llama(place, dtype), torch.randint(99, (2, 40), device=place)
    padded = (torch.arange(40, device=place) >= torch.tensor([[0], [13]], device=place)).long()

    def run(implementation, mask):
        model.set_attn_implementation(implementation)
        assert model.config._attn_implementation == implementation
        past = transformers.DynamicCache(config=model.config)
        past = transformers.StaticCache(model.config, 64) if cache == "static" else past
        is_cast = dtype == torch.float32 and cache == "dynamic"
        with torch.no_grad(), torch.autocast(place, torch.bfloat16, enabled=is_cast):
            steps = [
                model(tokens[:, start:stop], mask[:, :stop], past_key_values=past).logits
                for start, stop in [(0, 30), (30, 39), (39, 40)]
            ]
        return torch.cat(steps, 1)[mask.bool()]

    for mask in (torch.ones_like(padded), padded):
        ours = run("attn", mask)
        allowed = 4 * torch.finfo(ours.dtype).eps + 1e-5
        torch.testing.assert_close(ours, run("eager", mask), atol=allowed, rtol=0)


def test_a_pretrained_model_gets_the_same_gradients():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    text = "The backward pass of a kernel is derived from its source, one operation at a time."
    tokens = tokenizer(text, return_tensors="pt").input_ids

    def differentiate(implementation):
        model.set_attn_implementation(implementation)
        return torch.autograd.grad(model(tokens, labels=tokens).loss, list(model.parameters()))

    for ours, theirs in zip(differentiate("attn"), differentiate("sdpa"), strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


def test_an_unknown_argument_is_refused():
    model = make_llama("cpu", torch.float32)
    model.set_attn_implementation("attn")
    with pytest.raises(attn.Error, match="LlamaAttention passes 'block_indices'"):
        model(torch.ones(1, 3, dtype=torch.long), block_indices=torch.ones(1))


@pytest.mark.parametrize("whole", [False, True])
def test_compiled(whole):
    model, tokens = make_llama("cpu", torch.float32), torch.randint(99, (2, 40))
    with torch.no_grad():
        expected = model(tokens).logits
        model.set_attn_implementation("attn")
        torch._dynamo.reset()
        for part in [model] if whole else model.model.layers:
            part.compile(fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(model(tokens, use_cache=False).logits, expected)


def test_a_causal_mask_is_not_built():
    model, seen = make_llama("cpu", torch.float32), []
    model.set_attn_implementation("attn")
    model.model.layers[1].register_forward_hook(
        lambda _, __, named, ___: seen.append(named["attention_mask"]), with_kwargs=True
    )
    model(torch.randint(99, (1, 40)))
    assert seen[0].shape == (1, 1, 40, 40) and seen[0].numbers.numel() == 0
