"""With attn_implementation="attn", a packed document gives the logits that it gives alone.

`--all-models` tries every causal language model of the installed Transformers.
"""

import copy
import inspect
import pickle
from unittest import mock

import attn
import pytest
import torch
from attn._functions import shipped

transformers = pytest.importorskip("transformers")
tiny_models = pytest.importorskip("tiny_models")
attn.register_transformers()
pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLE = ["bert", "doge", "gemma2", "gpt2", "gpt_oss", "llama", "mistral"]
LENGTHS = (13, 1, 1, 22, 5)
# The collator's options. Rotary embeddings do not mind if positions run on.
MARKS = {
    "positions": {},
    "all": {"return_flash_attn_kwargs": True, "return_seq_idx": True},
    "offsets": {"return_flash_attn_kwargs": True, "return_position_ids": False},
    "indices": {"return_seq_idx": True, "return_position_ids": False},
}


def pytest_generate_tests(metafunc):
    if metafunc.function is test_each_as_if_alone_or_a_refusal:
        is_whole = metafunc.config.getoption("all_models")
        metafunc.parametrize("architecture", tiny_models.CAUSAL if is_whole else SAMPLE)


def pack(marks, lengths=LENGTHS, place="cpu"):
    documents = [torch.randint(3, 20, (n,)).tolist() for n in lengths]
    collate = transformers.DataCollatorWithFlattening(**MARKS[marks])
    batch = collate([{"input_ids": each} for each in documents])
    del batch["labels"]
    return documents, {name: x.to(place) if torch.is_tensor(x) else x for name, x in batch.items()}


def build(architecture, place="cpu"):
    return [each.to(place) for each in tiny_models.build_causal_pair(architecture, True)]


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-3 * theirs.abs().max().item(), rtol=0)


def assert_alone(logits, documents, eager):
    expected = torch.cat([tiny_models.predict(eager, each) for each in documents])
    assert_close(logits.flatten(0, 1), expected)


def skip_unless_left_to_attention(eager, batch):
    from attn._integrations.transformers_packing import has_recurrent_layers

    if has_recurrent_layers(eager.config) and batch.keys() & {"seq_idx", "cu_seq_lens_q"}:
        pytest.skip("Transformers' recurrent layers get the marks, and answer for themselves")
    try:
        eager(**batch)
    except Exception as error:
        pytest.skip(f"eager fails on this batch: {error!r:.100}")


@pytest.mark.parametrize("marks", MARKS)
@tiny_models.impatience()
@torch.no_grad()
def test_each_as_if_alone_or_a_refusal(architecture, marks, record_property):
    batch = pack(marks)[1]
    try:
        eager, model = tiny_models.build_causal_pair(architecture, architecture in SAMPLE)
        skip_unless_left_to_attention(eager, batch)
        logits = model(**batch).logits
        batch["input_ids"][0, : LENGTHS[0]] += 1
        changed = model(**batch).logits
    except attn.Error as error:
        assert architecture not in SAMPLE and "attn_implementation='attn'" in str(error)
        record_property("refused", str(error))
        return
    except TimeoutError:
        assert architecture not in SAMPLE
        pytest.skip("too large for the interpreter")
    assert_close(changed[:, LENGTHS[0] :], logits[:, LENGTHS[0] :])
    if "position_ids" in batch and "position_ids" in inspect.signature(eager.forward).parameters:
        parts = [batch[name].split(LENGTHS, 1) for name in ("input_ids", "position_ids")]
        alone = [eager(x, position_ids=at).logits for x, at in zip(*parts, strict=True)]
        assert_close(changed, torch.cat(alone, 1))


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("marks", MARKS)
@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_training_builds_no_mask(place, architecture, marks, use_cache):
    (eager, model), (documents, batch) = build(architecture, place), pack(marks, place=place)

    def differentiate(model, logits):
        gradients = torch.autograd.grad(logits.logsumexp(2).sum(), list(model.parameters()))
        return torch.cat([each.flatten() for each in gradients])

    with tiny_models.watching() as kernels:
        ours = differentiate(model, model(**batch, use_cache=use_cache).logits)
    alone = [eager(torch.tensor([each], device=place)).logits for each in documents]
    theirs = differentiate(eager, torch.cat(alone, 1))
    assert kernels == {shipped.ATTENTION} and (ours - theirs).norm() <= 1e-3 * theirs.norm()


@pytest.mark.parametrize("marks", ["positions", "offsets"])
@pytest.mark.parametrize("case", ["short", "static", "double", "inference", "whole", "layers"])
@torch.no_grad()
def test_other_ways_to_run(case, marks):
    eager, model = build("llama" if case == "static" else "mistral")
    documents, batch = pack(marks, (4, 1, 2) if case == "short" else LENGTHS)
    if case == "static":
        batch["past_key_values"] = transformers.StaticCache(model.config, 64)
    if case == "double":
        model.double()
    if case in ("whole", "layers"):
        torch._dynamo.reset()
        for part in [model] if case == "whole" else model.model.layers:
            part.compile(fullgraph=True, backend="aot_eager")
    with torch.inference_mode(case == "inference"), torch.no_grad():
        batch = {name: x.clone() if torch.is_tensor(x) else x for name, x in batch.items()}
        assert_alone(model(**batch).logits.float(), documents, eager)


@pytest.mark.parametrize("marks", MARKS)
@torch.no_grad()
def test_two_rows(marks):
    (eager, model), (documents, batch) = build("mistral"), pack(marks, (13, 7, 1, 19))
    for name in batch.keys() & {"input_ids", "position_ids", "seq_idx"}:
        batch[name] = batch[name].view(2, 20)
    assert_alone(model(**batch).logits, documents, eager)


@pytest.mark.parametrize("marks", ["positions", "indices"])
@pytest.mark.parametrize("cut", [10, 30])
@pytest.mark.parametrize("architecture", ["mistral", "llama"])
@torch.no_grad()
def test_a_document_goes_on_from_the_cache(architecture, marks, cut):
    (eager, model), (documents, batch) = build(architecture), pack(marks, (33, 4, 5))
    past = transformers.DynamicCache(config=model.config)
    parts = [
        {name: x[:, part] for name, x in batch.items()} for part in (slice(cut), slice(cut, None))
    ]
    logits = torch.cat([model(**part, past_key_values=past).logits for part in parts], 1)
    assert_alone(logits, documents, eager)


@torch.no_grad()
def test_chunks_start_with_each_document():
    (eager, model), (documents, batch) = build("llama4_text"), pack("positions")
    assert_alone(model(**batch, use_cache=True).logits, documents, eager)


@pytest.mark.parametrize("marks", MARKS)
@torch.no_grad()
def test_an_encoder(place, marks):
    config = next(tiny_models.list_configs("modernbert"))()
    eager, model = [tiny_models.build("modernbert", config, x).to(place) for x in ("eager", "attn")]
    documents, batch = pack(marks, place=place)
    alone = [eager(torch.tensor([each], device=place))[0] for each in documents]
    assert_close(model(**batch)[0], torch.cat(alone, 1))


@pytest.mark.parametrize("case", ["gaps", "padding", "matrix"])
@torch.no_grad()
def test_positions_that_mark_nothing(case):
    (eager, model), batch = build("llama"), pack("positions")[1]
    length = sum(LENGTHS)
    if case == "gaps":
        batch["position_ids"] = 3 * torch.arange(length)[None]
    elif case == "padding":
        batch["attention_mask"] = (torch.arange(length) != 13).long()[None]
    else:
        batch["attention_mask"] = torch.full((1, 1, length, length), -1e9).triu(1)
    assert_close(model(**batch).logits, eager(**batch).logits)


@torch.no_grad()
def test_layers_share_the_spans_until_the_offsets_change():
    from attn._integrations import transformers_documents as module

    (eager, model), (documents, batch) = build("llama"), pack("offsets", (20, 10))
    batch["attention_mask"] = torch.full((1, 1, 30, 30), -1e9).triu(1)
    with mock.patch.object(module, "_find", wraps=module._find) as find:
        assert_alone(model(**batch).logits, documents, eager)
    assert find.call_count == 1
    batch["cu_seq_lens_q"][1] = batch["cu_seq_lens_k"][1] = 5
    tokens = batch["input_ids"][0].tolist()
    assert_alone(model(**batch).logits, [tokens[:5], tokens[5:]], eager)


def test_keys_of_another_sequence():
    q, k, v = [torch.randn(1, 2, n, 16) for n in (20, 30, 30)]
    offsets = {
        "cu_seq_lens_q": torch.tensor([0, 15, 20]),
        "cu_seq_lens_k": torch.tensor([0, 4, 30]),
    }
    ours = transformers.AttentionInterface()["attn"](None, q, k, v, None, **offsets)[0]
    parts = zip(q.split([15, 5], 2), k.split([4, 26], 2), v.split([4, 26], 2), strict=True)
    expected = [torch.nn.functional.scaled_dot_product_attention(*part) for part in parts]
    assert_close(ours, torch.cat(expected, 2).transpose(1, 2))


@pytest.mark.parametrize(
    "of_q, of_k, cause",
    [
        ([0, 10, 20], [0, 10, 20], "to rise from 0"),
        ([0, 20, 50], [0, 20, 50], "to rise from 0"),
        ([5, 20, 40], [5, 20, 40], "to rise from 0"),
        ([0, 20, 10, 40], [0, 20, 10, 40], "to rise from 0"),
        ([0, 10, 40], [0, 10, 40], "cross into another row"),
        ([0, 10, 20, 40], [0, 12, 20, 40], "only the first may have"),
        ([0, 20, 40], [0, 40], "the same documents"),
        ([0.0, 20, 40], [0, 20, 40], "two integers or more"),
    ],
)
def test_bad_offsets_are_refused(of_q, of_k, cause):
    model, tokens = build("llama")[1], torch.ones(2, 20, dtype=torch.long)
    with pytest.raises(attn.Error, match=f"LlamaAttention.*'cu_seq_lens_q'.*{cause}"):
        model(tokens, cu_seq_lens_q=torch.tensor(of_q), cu_seq_lens_k=torch.tensor(of_k))


@pytest.mark.parametrize("marks", MARKS)
def test_a_model_that_tells_attention_nothing_is_refused(marks):
    (eager, model), batch = build("bloom"), pack(marks)[1]
    with pytest.raises(attn.Error, match="Bloom.*does not tell attention"):
        model(**batch)
    assert_close(model(batch["input_ids"]).logits, eager(batch["input_ids"]).logits)


def test_positions_are_not_enough_for_recurrent_layers():
    with pytest.raises(attn.Error, match="recurrent layers need 'seq_idx'"):
        build("qwen3_next")[1](**pack("positions")[1])


@torch.no_grad()
def test_a_model_that_is_switched_and_copied():
    (eager, _), (documents, batch) = build("llama"), pack("positions")
    model = copy.deepcopy(eager)
    model.set_attn_implementation("attn")
    model = pickle.loads(pickle.dumps(model))
    hidden = model.model(batch["input_ids"], None, batch["position_ids"])[0]
    assert_alone(model.lm_head(hidden), documents, eager)
    model.set_attn_implementation("eager")
    assert torch.equal(model(**batch).logits, eager(**batch).logits)


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("marks", ["positions", "offsets"])
def test_checkpoints_keep_their_own_documents(marks, is_reentrant):
    models, batches = build("llama"), [pack(marks, each) for each in ((20, 10), (5, 25))]
    eager, model = [each.train() for each in models]
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    sum(model(**batch).logits.logsumexp(2).sum() for _, batch in batches).backward()
    for each in batches[0][0] + batches[1][0]:
        eager(torch.tensor([each])).logits.logsumexp(2).sum().backward()
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)


@torch.no_grad()
def test_a_model_that_selects_keys():
    eager, model = tiny_models.build_causal_pair(
        "deepseek_v32", True, lambda x: x | {"index_topk": 6}
    )
    documents, batch = pack("all")
    assert_alone(model(**batch).logits, documents, eager)


def test_a_selection_across_documents_is_refused():
    q, attend = torch.randn(1, 2, 20, 16), transformers.AttentionInterface()["attn"]
    indices, offsets = torch.zeros(1, 20, 1, dtype=torch.int32), torch.tensor([0, 15, 20])
    with pytest.raises(attn.Error, match="selects keys across packed documents"):
        attend(None, q, q, q, None, indices=indices, cu_seq_lens_q=offsets)
