"""With attn_implementation="attn", a model gives eager's logits or is refused by name.

`--all-models` tries every architecture of the installed Transformers.
"""

from unittest import mock

import attn
import pytest
import torch
from attn._core.gradient import DETERMINISTIC
from attn._functions import shipped
from attn._integrations import torch_shortcut

transformers = pytest.importorskip("transformers")
tiny_models = pytest.importorskip("tiny_models")
attn.register_transformers()
pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLE = [
    "bart",
    "bert",
    "bloom",
    "clip",
    "deepseek_v32",
    "falcon",
    "gemma2",
    "gemma3_text",
    "gpt2",
    "gpt_neo",
    "gpt_oss",
    "llama",
    "llama4_text",
    "mistral",
    "modernbert",
    "t5",
    "vit",
]


def pytest_generate_tests(metafunc):
    if metafunc.function is test_eagers_logits_or_a_refusal:
        is_whole = metafunc.config.getoption("all_models")
        metafunc.parametrize(
            "architecture", sorted(tiny_models.ARCHITECTURES) if is_whole else SAMPLE
        )


def run_eagerly(architecture):
    """A configuration that eager can run, and its results by padding."""

    def attempt(config):
        model = tiny_models.build(architecture, config, "eager")
        return {padding: tiny_models.run(model, padding) for padding in (None, "left", "right")}

    return tiny_models.find_config(architecture, attempt, architecture in SAMPLE)


@tiny_models.impatience()
def test_eagers_logits_or_a_refusal(architecture, record_property):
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
        padded = tiny_models.make_padding(40, "right")
        expected = [model(tokens, mask).logits for mask in (None, padded)]
        model.set_attn_implementation("attn")
        torch._dynamo.reset()
        for part in [model] if whole else model.model.layers:
            part.compile(fullgraph=True, backend="aot_eager")
        ours = [model(tokens, mask, use_cache=False).logits for mask in (None, padded)]
        torch.testing.assert_close(ours, expected)


def make_tiny(architecture, place):
    config = next(tiny_models.list_configs(architecture))()
    config.decoder_start_token_id = 0
    return tiny_models.build(architecture, config, "attn").to(place)


@pytest.mark.parametrize("layout", ["left", "right", "packed"])
@pytest.mark.parametrize("architecture", ["mistral", "gemma2", "gpt_oss", "llama4_text", "t5"])
def test_training_builds_no_mask(place, architecture, layout):
    model, tokens = make_tiny(architecture, place), torch.randint(3, 99, (2, 40), device=place)
    inputs, lengths = {"use_cache": False, "labels": tokens.clone()}, (13, 1, 26)
    if layout != "packed":
        inputs["attention_mask"] = mask = tiny_models.make_padding(40, layout).to(place)
        inputs["labels"][mask * mask.roll(1, 1) == 0] = -100
    elif architecture != "t5":
        inputs["position_ids"] = torch.cat([torch.arange(n) for n in lengths])[None].to(place)

    def find_loss_apart(model):
        """In some versions and models, eager lets packed documents see each other."""
        logits = torch.cat([model(part).logits for part in tokens.split(lengths, 1)], 1)
        return torch.nn.functional.cross_entropy(logits[:, :-1].mT, tokens[:, 1:])

    def differentiate(model, is_apart=False):
        loss = find_loss_apart(model) if is_apart else model(tokens, **inputs).loss
        gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        return torch.cat([each.flatten() for each in gradients])

    with tiny_models.watching() as kernels:
        ours = differentiate(model)
    eager = tiny_models.build(architecture, model.config, "eager").to(place)
    theirs = differentiate(eager, "position_ids" in inputs)
    assert kernels == {shipped.ATTENTION} and (ours - theirs).norm() <= 1e-3 * theirs.norm()


def generate(model, tokens, **options):
    mask = tiny_models.make_padding(tokens.shape[1], "left").to(tokens.device)
    options.update(max_new_tokens=6, min_new_tokens=6, do_sample=False, output_logits=True)
    result = model.generate(tokens, attention_mask=mask, return_dict_in_generate=True, **options)
    return torch.stack(result.logits)


@pytest.mark.parametrize("cache", ["dynamic", "static", "compiled"])
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "llama4_text"])
def test_generation_decodes(place, architecture, cache):
    if architecture == "llama4_text" and cache != "dynamic":
        # In 5.17, eager attention itself fails here.
        pytest.importorskip("transformers", minversion="5.18")
    model, tokens = make_tiny(architecture, place), torch.randint(3, 99, (2, 21), device=place)
    eager = tiny_models.build(architecture, model.config, "eager").to(place)
    options = {"cache_implementation": "dynamic" if cache == "dynamic" else "static"}
    options["disable_compile"] = cache != "compiled"
    expected = generate(eager, tokens, **options | {"disable_compile": True})
    if cache == "compiled":
        torch._dynamo.reset()
        backend = {"backend": "aot_eager", "mode": None} if place == "cpu" else {}
        options["compile_config"] = transformers.CompileConfig(fullgraph=True, **backend)
        options["compile_config"]._compile_all_devices = True
        ours = generate(model, tokens, **options)
    else:
        with tiny_models.watching() as kernels:
            ours = generate(model, tokens, **options)
        assert kernels == {shipped.ATTENTION, shipped.DECODE}
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-3)


def test_an_opaque_mask_works_with_one_warning():
    model, tokens = make_llama("cpu", torch.float32), torch.randint(99, (2, 40))
    mask = torch.zeros(2, 1, 40, 40).masked_fill(torch.rand(2, 1, 40, 40) < 0.5, -1e9)
    expected = model(tokens, mask).logits
    model.set_attn_implementation("attn")
    with pytest.warns(UserWarning, match="cannot see through") as caught:
        torch.testing.assert_close(model(tokens, mask).logits, expected)
    assert len(caught) == 1


def attend(*inputs, **named):
    """As a layer calls it."""
    return transformers.AttentionInterface()["attn"](torch.nn.Identity(), *inputs, **named)[0]


@pytest.mark.parametrize("architecture", ["deepseek_v32", "minimax_m3_vl_text"])
@torch.no_grad()
def test_a_step_reads_only_the_selected_keys(architecture):
    few = {"index_topk": 6, "index_block_size": 4, "index_topk_blocks": 2}
    few |= {"layer_types": ["indexed_attention"] * 2, "num_hidden_layers": 2}
    pair = tiny_models.build_causal_pair(architecture, True, lambda x: x | few)
    torch_shortcut.forms.clear()
    tokens, mask = torch.randint(3, 30, (2, 21)), torch.ones(2, 21, dtype=torch.long)
    mask[0, :3] = 0

    def run(model):
        first = model(tokens[:, :20], mask[:, :20], use_cache=True)
        last = model(tokens[:, 20:], mask, past_key_values=first.past_key_values)
        return torch.cat([first.logits, last.logits], 1)[mask.bool()]

    with mock.patch.object(shipped, "run", wraps=shipped.run) as calls:
        torch.testing.assert_close(run(pair[1]), run(pair[0]), atol=1e-4, rtol=1e-3)
    assert shipped.SPARSE in [call.args[0] for call in calls.call_args_list]


def test_short_lists_give_the_gradients_of_a_mask(place):
    shapes = (64, 4), (1, 20), (1, 20)
    q, k, v = inputs = [torch.randn(2, *x, 16, device=place, requires_grad=True) for x in shapes]
    indices = torch.randint(-1, 22, (2, 4, 6), device=place)
    indices[:, 0] = -1
    seen = (indices[..., None] == torch.arange(20, device=place)).any(2)[:, None]
    mask = torch.where(seen, torch.randn(2, 1, 4, 20, device=place), torch.finfo().min)
    expected = (q @ k.mT / 4 + mask).where(seen.any(3, True), 0).softmax(3) @ v
    with mock.patch.object(shipped, "run", wraps=shipped.run) as calls:
        ours = attend(q, k, v, mask, indices=indices).transpose(1, 2)
    assert [call.args[0] for call in calls.call_args_list] == [shipped.SPARSE]
    results = [[x, *torch.autograd.grad(x.square().sum(), inputs)] for x in (ours, expected)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("queries", [1, 3, 20])
@pytest.mark.parametrize("has_mask", [False, True])
def test_only_selected_keys_are_seen(place, queries, has_mask):
    q, k, v = [torch.randn(2, 2, n, 16, device=place) for n in (queries, 20, 20)]
    indices = torch.rand(2, queries, 20, device=place).argsort()[..., :5].int()
    indices[..., 4] = -1
    seen = (indices[..., None] == torch.arange(20, device=place)).any(2)[:, None]
    mask = torch.randn(2, 1, queries, 20, device=place) * has_mask
    expected = (q @ k.mT / 4 + mask).where(seen, -torch.inf).softmax(3) @ v
    ours = attend(q, k, v, mask if has_mask else None, indices=indices)
    torch.testing.assert_close(ours, expected.transpose(1, 2), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "queries, dtype", [(20, torch.float), (3, torch.float), (20, torch.double)]
)
def test_a_wish_for_determinism_reaches_the_kernel(queries, dtype):
    q, k, v = [torch.randn(1, 2, n, 16, dtype=dtype, requires_grad=True) for n in (queries, 20, 20)]
    for wish in (False, True):
        with mock.patch.object(shipped, "run", wraps=shipped.run) as run:
            attend(q, k, v, None, deterministic=wish)
        assert run.call_args.args[2].get(DETERMINISTIC, False) == wish
