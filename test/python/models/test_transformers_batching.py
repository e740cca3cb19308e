"""With attn_implementation="attn", `generate_batch` gives eager's tokens or refuses the model.

`--all-models` tries every causal language model of the installed Transformers.
"""

import functools
from unittest import mock

import attn
import pytest
import torch
from attn._functions import shipped

transformers = pytest.importorskip("transformers")
tiny_models = pytest.importorskip("tiny_models")
attn.register_transformers()
pytestmark = pytest.mark.filterwarnings("ignore")
# In the first two, only the configuration states the window.
SAMPLE = ["phimoe", "qwen2_moe", "gemma2", "gpt_oss", "mistral"]
NEW_TOKENS = 6
PAGE_SIZE = (
    "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
)
MODELS_UPDATE_THE_CACHE = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 24)


def pytest_generate_tests(metafunc):
    if metafunc.function is test_eagers_tokens_or_a_refusal:
        is_whole = metafunc.config.getoption("all_models")
        metafunc.parametrize("architecture", tiny_models.CAUSAL if is_whole else SAMPLE)


def build(architecture, window=None, is_needed=True):
    edit = functools.partial(tiny_models.set_window, size=window)
    return tiny_models.build_causal_pair(architecture, is_needed, edit)


def generate(model, **batching):
    """The longest prompt takes two batches, so that a prefill reads the cache too."""
    if not MODELS_UPDATE_THE_CACHE and not torch.cuda.is_available():
        pytest.importorskip("psutil", reason="Transformers measures the host's memory with it")
    prompts = [torch.randint(3, 20, (n,)).tolist() for n in (37, 3, 17)]
    options = transformers.GenerationConfig(
        max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1
    )
    batching |= {"num_blocks": 64, "max_batch_tokens": 32, "return_logprobs": True, PAGE_SIZE: 16}
    batching = transformers.ContinuousBatchingConfig(**batching)
    results = list(model.generate_batch(prompts, options, batching, progress_bar=False).values())
    assert [result.error for result in results] == [None] * len(prompts)
    return results


def assert_eagers(results, eager):
    for result in results:
        assert len(result.generated_tokens) == NEW_TOKENS
        logits = tiny_models.predict(eager, result.prompt_ids + result.generated_tokens[:-1])
        logits = logits[-NEW_TOKENS:].cpu()
        chosen = logits.log_softmax(1)[range(NEW_TOKENS), result.generated_tokens]
        allowed = 1e-3 * logits.abs().max().item()
        torch.testing.assert_close(chosen, logits.log_softmax(1).amax(1), atol=allowed, rtol=0)
        torch.testing.assert_close(torch.tensor(result.logprobs), chosen, atol=allowed, rtol=0)


@pytest.mark.parametrize("window", [None, 8])
@tiny_models.impatience()
def test_eagers_tokens_or_a_refusal(architecture, window, record_property):
    try:
        eager, model = build(architecture, window, architecture in SAMPLE)
        results = generate(model)
    except attn.Error as error:
        assert architecture not in SAMPLE and "attn_implementation='attn'" in str(error)
        record_property("refused", str(error))
        return
    except TimeoutError:
        assert architecture not in SAMPLE
        pytest.skip("too large for the interpreter")
    assert_eagers(results, eager)


@pytest.mark.parametrize(
    "architecture, window", [("llama", None), ("mistral", 8), ("qwen2_moe", 8)]
)
def test_steps_read_the_pages_in_place(place, architecture, window):
    eager, model = [each.to(place) for each in build(architecture, window)]
    # Transformers' loop over experts asks the GPU which have work, which no graph can hold.
    batching = {"use_cuda_graph": False} if architecture == "qwen2_moe" else {}
    with tiny_models.watching() as kernels:
        results = generate(model, **batching)
    # Transformers gives no page table for a sliding window.
    in_place = {shipped.APPEND, shipped.DECODE}
    assert shipped.VARLEN in kernels and kernels & in_place == (set() if window else in_place)
    assert_eagers(results, eager)


@pytest.mark.gpu
def test_a_late_gpu_generates_the_same(monkeypatch):
    """The host must not fill a step's buffers before the GPU has cleared or read them."""
    pair = transformers.generation.continuous_batching.input_outputs.HostDeviceIOPair
    create, transfer, were_done = pair.__init__, pair.transfer_inputs_h2d, []

    def create_late(*inputs, **named):
        create(*inputs, **named)
        torch.cuda._sleep(10**8)

    def transfer_late(self, stream):
        were_done.extend([torch.cuda.current_stream().query(), self.h2d_over.query()])
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
        transfer(self, stream)

    monkeypatch.setattr(pair, "__init__", create_late)
    monkeypatch.setattr(pair, "transfer_inputs_h2d", transfer_late)
    eager, model = [each.cuda() for each in build("llama")]
    assert_eagers(generate(model), eager)
    assert were_done and all(were_done)


@pytest.mark.parametrize("window", [None, 8])
def test_compiled_and_so_padded(window, request, monkeypatch):
    eager, model = build("mistral", window)
    # Transformers traces each layer and shape anew, which takes minutes. It pads either way.
    if not request.config.getoption("all_models"):
        monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    torch._dynamo.reset()
    how = transformers.CompileConfig(backend="eager", mode=None, dynamic=True)
    batching = {"q_padding_interval_size": 8, "kv_padding_interval_size": 32}
    batching |= {"varlen_compile_config": how, "decode_compile_config": how}
    assert_eagers(generate(model, max_requests_per_batch=4, **batching), eager)


def test_values_that_change_after_the_update():
    eager, model = build("diffllama")
    if not MODELS_UPDATE_THE_CACHE:
        with pytest.raises(attn.Error, match="DiffLlama.*several sets of keys and values"):
            generate(model)
        return
    with pytest.warns(UserWarning, match="DiffLlamaForCausalLM changes keys or values"):
        assert_eagers(generate(model), eager)


@pytest.mark.skipif(not MODELS_UPDATE_THE_CACHE, reason="attention makes the update itself")
@pytest.mark.parametrize("change", [torch.neg, torch.neg_])
def test_keys_that_change_after_the_update(change):
    eager, model = build("llama")
    table = transformers.models.llama.modeling_llama.ALL_ATTENTION_FUNCTIONS
    attend = table["attn"]

    def attend_negated(module, q, k, *rest, **named):
        return attend(module, -q, change(k), *rest, **named)

    with mock.patch.dict(table._local_mapping, attn=attend_negated), torch.inference_mode():
        assert_eagers(generate(model), eager)


@pytest.mark.parametrize(
    "architecture, window, cause",
    [
        ("llama", 8, "the cache keeps 8 keys for layer 0, whose mask shows more"),
        ("llama4_text", 8, "layers of type 'chunked_attention'"),
        ("doge", None, "its mask is more than a causal one"),
        ("bart", None, "(asks its cache for 'get_seq_length'|its place in the row)"),
        ("roberta", None, "(asks its cache for|does not count positions from 0)"),
        ("bloom", None, "(asks its cache for|does not pass the batch's arguments)"),
    ],
)
def test_a_refusal_reaches_the_caller(architecture, window, cause):
    model = build(architecture, window)[1].train()
    with pytest.raises(attn.Error, match=f"{type(model).__name__}.*{cause}"):
        generate(model)
    assert all(module.training for module in model.modules())


def test_a_model_that_is_not_causal_is_refused():
    model = build("llama")[1]
    model.config.is_causal = False
    with pytest.raises(attn.Error, match="its attention is not causal"):
        generate(model)


def test_a_model_that_mixes_tokens_elsewhere_is_refused():
    model = build("llama")[1]
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, x: x + x.roll(1, 1))
    with pytest.raises(attn.Error, match="depends on its neighbours"):
        generate(model)


def test_a_model_that_counts_positions_otherwise_is_refused():
    model = build("gpt2")[1]

    def count_from_two(_, inputs, named):
        if named["position_ids"] is None:
            named["position_ids"] = 2 + torch.arange(inputs[0].shape[1])[None]

    model.transformer.register_forward_pre_hook(count_from_two, with_kwargs=True)
    with pytest.raises(attn.Error, match="does not count positions from 0"):
        generate(model)


def test_other_implementations_batch_as_before():
    eager, model = build("llama")
    model.set_attn_implementation("sdpa")
    with mock.patch.object(shipped, "run", side_effect=AssertionError):
        assert_eagers(generate(model), eager)
