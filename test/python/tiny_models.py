"""A tiny random model, and inputs for it, for any architecture of Transformers."""

import contextlib
import copy
import inspect
import re
import signal
from unittest import mock

import pytest
import torch
import transformers
from attn._functions import shipped
from attn._integrations import torch_shortcut, transformers_mask
from transformers.models.auto import modeling_auto

SMALL = {
    64: """hidden_size d_model n_embd embed_dim emb_dim dim intermediate_size ffn_dim d_ff n_inner
        encoder_ffn_dim decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size
        word_embed_proj_dim embedding_size ffn_hidden_size projection_dim mlp_dim out_hidden_size
        intermediate_size_mlp dense_intermediate_size shared_intermediate_size lru_width
        expert_ffn_hidden_size image_size d_embed d_inner entity_vocab_size hidden_dim""",
    16: "head_dim d_kv d_head kv_channels v_head_dim global_head_dim kv_lora_rank q_lora_rank",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window attention_chunk_size",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads
        decoder_attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts
        moe_num_experts""",
    2: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth
        num_decoder_layers num_encoder_layers num_experts_per_tok moe_topk moe_k top_k_experts""",
    1: "n_group topk_group first_k_dense_replace",
    300: "vocab_size vocab_size_per_layer_input",
}
SMALL = {name: size for size, names in SMALL.items() for name in names.split()}
ARCHITECTURES = {
    **modeling_auto.MODEL_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
# With random weights it draws durations that exhaust the memory.
ARCHITECTURES.pop("vits", None)
CAUSAL = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MOST_PARAMETERS = 250_000_000


def shrink(settings, keep):
    """Caps the sizes in a configuration's dict, but for those in `keep`."""
    layers = settings.get("num_hidden_layers", settings.get("num_layers"))
    result = dict(settings)
    for name, value in settings.items():
        if isinstance(value, dict):
            result[name] = shrink(value, keep)
        elif name in SMALL and name not in keep and type(value) is int:
            result[name] = min(value, SMALL[name])
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"):
            result[name] = 0 if name == "decoder_start_token_id" or value else value
        elif isinstance(value, list) and len(value) == layers and "num_hidden_layers" not in keep:
            # One layer of each kind, where there are two kinds.
            other = next((each for each in value if each != value[0]), value[0])
            result[name] = [value[0], other]
    if "qk_rope_head_dim" not in keep and settings.get("qk_rope_head_dim"):
        result.pop("qk_head_dim", None)
        result["head_dim"] = 8
    return result


def fill(settings):
    """Gives sizes to what a configuration leaves for a checkpoint to say."""
    sizes = {"head_dim": 16, "num_key_value_heads": 4, "n_shared_experts": 1}
    sizes |= {"n_routed_experts": 4, "num_experts_per_tok": 2}
    return settings | {name: size for name, size in sizes.items() if settings.get(name, 0) is None}


def set_window(settings, size):
    """Gives at least one layer a window of `size`, or with None takes all windows away."""
    result = dict(settings)
    if isinstance(settings.get("text_config"), dict):
        return result | {"text_config": set_window(settings["text_config"], size)}
    kinds = settings.get("layer_types")
    # Where layers have types, a model makes a windowed mask even if no layer reads it.
    result["sliding_window"] = size or (settings.get("sliding_window") if kinds else None)
    if "use_sliding_window" in settings:
        result.update(use_sliding_window=bool(size), max_window_layers=1)
    if kinds and not size:
        result["layer_types"] = [x.replace("sliding_attention", "full_attention") for x in kinds]
    elif kinds and set(kinds) == {"full_attention"}:
        result["layer_types"] = ["sliding_attention", *kinds[1:]]
    return result


def list_configs(architecture, edit=dict):
    """Smallest first. Sizes that depend on each other in other ways are better left alone."""
    config = transformers.AutoConfig.for_model(architecture)
    widths = {name for name, size in SMALL.items() if size in (64, 16, 8, 4)}
    heads = {"head_dim", "global_head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "image_size"}
    mlps = {name for name in widths if "intermediate" in name or "ffn" in name or "expert" in name}
    layers = {name for name in SMALL if "layer" in name or name == "depth"}
    experts = {name for name in SMALL if re.search("(experts|group|top|_k)$|per_tok", name)}
    for keep in (
        set(),
        heads,
        layers,
        {"num_hidden_layers"} | heads,
        layers | heads | experts,
        widths - mlps,
        set(SMALL),
    ):
        yield lambda keep=keep: type(config).from_dict(edit(shrink(config.to_dict(), keep)))
        if fill(config.to_dict()) != config.to_dict():
            yield lambda keep=keep: type(config).from_dict(
                edit(fill(shrink(config.to_dict(), keep)))
            )


def get_class(architecture):
    name = ARCHITECTURES[architecture]
    return getattr(transformers, name if isinstance(name, str) else name[0])


def get_causal_class(architecture):
    return getattr(transformers, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[architecture])


def build(architecture, config, implementation, find_class=get_class):
    model_class = find_class(architecture)
    if not isinstance(config, model_class.config_class):
        config = config.get_text_config()

    with torch.device("meta"):
        count = model_class._from_config(copy.deepcopy(config), attn_implementation="eager")
    if count.num_parameters() > MOST_PARAMETERS:
        raise MemoryError("too large")
    torch.manual_seed(0)
    model = model_class._from_config(copy.deepcopy(config), attn_implementation=implementation)
    # Small weights make all scores alike, which would hide what is done to them.
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and weight.is_floating_point() and "embed" not in name:
            weight.data.normal_(0, weight.shape[1] ** -0.5)
    return model.float().eval()


@contextlib.contextmanager
def impatience():
    """Raises TimeoutError after a minute, and again for code that swallows it."""

    def give_up(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, 60, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def find_config(architecture, attempt, is_needed, edit=dict):
    """The smallest configuration on which `attempt` works, and its result. Else skips or fails."""
    failure = None
    try:
        configs = list(list_configs(architecture, edit))
    except Exception as error:
        configs, failure = [], error
    for make_config in configs:
        try:
            return (config := make_config()), attempt(config)
        except Exception as error:
            failure = failure or error
    assert not is_needed, failure
    pytest.skip(f"no tiny model runs with eager: {failure!r:.100}")


def build_causal_pair(architecture, is_needed, edit=dict):
    """The same language model with eager attention and with ours, which may raise."""

    def attempt(config):
        for each in (config, config.get_text_config()):
            if hasattr(each, "is_decoder"):
                each.is_decoder = True
        model = build(architecture, config, "eager", get_causal_class)
        assert predict(model, list(range(3, 15))).isfinite().all()
        return model

    config, eager = find_config(architecture, attempt, is_needed, edit)
    return eager, build(architecture, config, "attn", get_causal_class)


@torch.no_grad()
def predict(model, tokens):
    """The logits of one sequence that has the row to itself."""
    return model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False).logits[0]


@contextlib.contextmanager
def watching():
    """Lists the shipped kernels that run. No mask may be built."""
    torch_shortcut.forms.clear()
    with (
        mock.patch.object(shipped, "run", wraps=shipped.run) as run,
        mock.patch.object(transformers_mask, "build_numbers", side_effect=AssertionError),
        mock.patch.object(transformers.masking_utils, "eager_mask", side_effect=AssertionError),
    ):
        yield (kernels := set())
    kernels.update(call.args[0] for call in run.call_args_list)


def make_padding(length, side):
    mask = (torch.arange(length) >= torch.tensor([[0], [length // 3]])).long()
    return mask if side == "left" else mask.flip(1)


def make_inputs(model, padding):
    """`padding` is None, "left" or "right"."""
    torch.manual_seed(1)
    config, names = model.config, inspect.signature(model.forward).parameters
    inputs, length = {}, 24
    if "input_ids" in names:
        inputs["input_ids"] = torch.randint(3, 20, (2, length))
    if "pixel_values" in names and (not inputs or not hasattr(model, "get_placeholder_mask")):
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", 64)
        size = size if isinstance(size, list | tuple) else (size, size)
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        if not inputs or "LM" not in type(model).__name__ and "Gen" not in type(model).__name__:
            inputs["pixel_values"] = torch.randn(
                2, *frames, getattr(vision, "num_channels", 3), *size
            )
    if not inputs and "input_values" in names:
        inputs["input_values"] = torch.randn(2, length := 4000)
    if not inputs and "input_features" in names:
        inputs["input_features"] = torch.randn(2, length := 64, getattr(config, "num_mel_bins", 80))
    if "decoder_input_ids" in names:
        inputs["decoder_input_ids"] = torch.randint(3, 20, (2, 11))
    if padding and "attention_mask" in names and inputs.keys() != {"pixel_values"}:
        inputs["attention_mask"] = make_padding(length, padding)
    return inputs


def run(model, padding):
    """The first output that is a tensor of floats: the logits, or the last hidden state."""
    inputs = make_inputs(model, padding)
    with torch.no_grad():
        outputs = model(**inputs)
    outputs = (
        outputs.values() if hasattr(outputs, "values") and not torch.is_tensor(outputs) else outputs
    )
    return next(x for x in outputs if torch.is_tensor(x) and x.is_floating_point() and x.ndim)
