"""A flat row of sequences gives what the model's own forward pass gives for each of them alone."""

import random

import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification

from curate.errors import InputError, SettingError
from curate_train.forward import attention
from curate_train.forward.packed import PackedModel
from curate_train.forward.sharing import MIN_SHARED, share_starts
from curate_train.fused import flash
from curate_train.fused.swap import fused_layers
from curate_train.objectives.next_token import NextToken
from plain_flash import plain_flash
from tiny_llms import VOCAB, counting, gradients, llm, logits_alone, plain_loss, sft, trainable, with_lora
from transformers_names import enable_checkpointing


def _rows():
    """Strangers, nested starts, twins, a sequence that is the start of another, and targets in the shared parts."""
    rng = random.Random(0)
    system, prompt, first, second, stranger = ([rng.randrange(VOCAB) for _ in range(n)] for n in (9, 10, 9, 3, 21))
    start = system + prompt
    sequences = [start + first, stranger, start + second, system + second, second, start + first, start]
    return [{"input_ids": ids, "loss_mask": [False, True, *(rng.random() < 0.6 for _ in ids[2:])]} for ids in sequences]


ROWS = _rows()
IDS, LENGTHS = torch.tensor([n for row in ROWS for n in row["input_ids"]]), [len(row["input_ids"]) for row in ROWS]


def only_pass(objective):
    origins = [{"_source": "rows", "_line": line} for line in range(1, len(ROWS) + 1)]
    (work,) = objective.passes([pa.RecordBatch.from_pylist([a | b for a, b in zip(ROWS, origins, strict=True)])])
    return work


def shapes_if_equal(model, reference=None):
    """Compare logits, loss and gradients. Returns the shapes of the ids that the model was given for the loss."""
    reference, shapes = reference or model, []
    with torch.no_grad():
        logits = torch.cat([logits_alone(reference, row["input_ids"]) for row in ROWS])
    loss = plain_loss(reference, ROWS)
    expected = gradients(reference, loss)
    with torch.no_grad(), PackedModel(model).active() as packed:
        assert_close(packed.logits(packed.states(IDS, LENGTHS)), logits, atol=1e-4, rtol=1e-4)
    objective = NextToken(model, None, None)
    with fused_layers(model), objective.active():
        work = only_pass(objective)
        with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape)):
            ours = objective.loss(work.data).by_origin.sum() / work.count
        ours.backward()
    assert_close(ours, loss)
    assert_close({name: weight.grad for name, weight in trainable(model).items()}, expected, atol=2e-5, rtol=1e-3)
    return shapes


def assert_equal_in_one_row(model, reference=None):
    ((rows, tokens),) = shapes_if_equal(model, reference)
    assert rows == 1 and tokens <= 64 < len(IDS) / 2


@pytest.mark.parametrize("prepare", [lambda model: model, with_lora], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text", "gpt2"])
def test_packed_equals_unpacked(kind, prepare, caplog):
    assert_equal_in_one_row(prepare(llm(kind)), prepare(llm(kind, attn_implementation="eager")))
    assert not caplog.messages


def test_transformers_alone_would_fail_that_comparison():
    model = llm()
    alone = torch.cat([logits_alone(model, row["input_ids"]) for row in ROWS])
    assert (logits_alone(model, IDS.tolist()) - alone).abs().max() > 1


@pytest.mark.parametrize("kind", ["cohere", "granite"])
def test_scaled_logits_need_no_whole_logits(kind, caplog):
    assert_equal_in_one_row(llm(kind, attn_implementation="eager"))
    assert not caplog.messages


def test_logits_changed_in_an_unknown_way_are_read_whole(caplog):
    model = llm()
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits.sin()))
    assert_equal_in_one_row(model)
    assert "held whole in memory" in caplog.text


@pytest.mark.parametrize("tied", [False, True])
def test_lora_on_the_head(tied):
    assert_equal_in_one_row(with_lora(llm(tie_word_embeddings=tied), target_modules=["lm_head", "v_proj"]))


@pytest.mark.parametrize("kind", ["mamba", "bloom", "lfm2"])
def test_a_model_that_cannot_isolate_is_padded_and_says_so(kind, caplog):
    assert shapes_if_equal(llm(kind)) == [(len(LENGTHS), max(LENGTHS))]
    assert "They are padded instead" in caplog.text


def test_a_long_sequence_does_not_change_the_rotary_frequencies_of_short_ones():
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 100.0}
    model = llm("phi3", original_max_position_embeddings=21, rope_parameters={"rope_type": "longrope", **factors})
    assert min(LENGTHS) < 21 < max(LENGTHS)
    assert {rows for rows, _ in shapes_if_equal(model)} == {1}


def test_lora_on_all_linear_layers_leaves_the_experts_router():
    assert_equal_in_one_row(with_lora(llm("phimoe", num_local_experts=4, router_jitter_noise=0.0).eval()))


def test_a_model_that_sees_the_future_is_refused():
    with pytest.raises(SettingError, match="later tokens"):
        sft(llm("bert", is_decoder=False)).train(counting(4))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("prepare", [lambda model: model, with_lora], ids=["full", "lora"])
def test_gradient_checkpointing(prepare, reentrant):
    plain, model, calls = prepare(llm("mistral")), prepare(llm("mistral")), []
    enable_checkpointing(model, {"use_reentrant": reentrant})
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    for each in (plain, model):
        sft(each, optimizer=torch.optim.SGD, learning_rate=0.5, max_steps=2).train(ROWS)
    assert_close(trainable(model), trainable(plain))
    assert calls.count(True) == (2 if reentrant else 4)


@pytest.mark.parametrize("own", ["sdpa", "eager"])
def test_other_calls_get_the_models_own_attention(own):
    model = llm("mistral", attn_implementation=own)
    inputs = {"input_ids": IDS[:24].view(2, 12), "attention_mask": torch.tensor([[1] * 12, [0] * 3 + [1] * 9])}
    before = model(**inputs).logits
    with pytest.raises(KeyboardInterrupt), PackedModel(model).active():
        assert torch.equal(model(**inputs).logits, before)
        raise KeyboardInterrupt
    assert model.config._attn_implementation == own


def test_attention_dropout_is_kept():
    model = llm(attention_dropout=0.5)
    with torch.no_grad(), PackedModel(model).active() as packed:
        assert packed.isolates and not torch.equal(packed.states(IDS, LENGTHS), packed.states(IDS, LENGTHS))
        model.eval()
        assert torch.equal(packed.states(IDS, LENGTHS), packed.states(IDS, LENGTHS))


@pytest.mark.parametrize("targets", [["v_proj"], ["lm_head"]])
def test_logprobs_at_a_temperature(targets):
    model, ids = with_lora(llm("gemma2", attn_implementation="eager"), target_modules=targets), IDS[:20]
    expected = (logits_alone(model, ids.tolist()) / 0.6).log_softmax(-1)[range(20), ids]
    with PackedModel(model).active() as packed:
        assert_close(packed.logprobs(packed.states(ids, [20]), ids, temperature=0.6), expected)


def test_what_the_model_cannot_take_names_its_row():
    with pytest.raises(InputError, match=r"<memory>:3: the token id 64 is outside"):
        sft(llm()).train([{"input_ids": ids} for ids in ([1, 2], [3, 63], [64, 1])])
    long = [{"input_ids": [1, 2]}, {"input_ids": [1] * 129}]
    with pytest.raises(InputError, match=r"<memory>:2: 129 tokens, and the model has only 128 positions"):
        sft(llm("gpt2")).train(long)
    assert sft(llm()).train(long).history[0]["tokens"] == 131
    with pytest.raises(SettingError, match="not a causal language model"):
        PackedModel(llm().model)


def test_a_table_of_positions_may_be_shorter_than_the_pack():
    model, rows = llm("gpt2", n_positions=16), counting(8)
    assert sft(model).evaluate(rows)["eval_loss"] == pytest.approx(plain_loss(model, rows).item())


def test_max_positions_is_the_length_of_a_table():
    assert [PackedModel(llm(kind)).max_positions for kind in ("gpt2", "llama", "bloom")] == [128, None, None]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom"])
def test_the_states_of_a_classifier_are_what_its_score_layer_gets(kind):
    model = AutoModelForSequenceClassification.from_config(llm(kind).config)
    with pytest.raises(SettingError, match="not a causal language model"):
        PackedModel(model)
    expected = torch.cat([model(ids[None]).logits for ids in IDS.split(LENGTHS)])
    with PackedModel(model, needs_logits=False).active() as packed:
        states = packed.states(IDS, LENGTHS, torch.tensor(LENGTHS).cumsum(0) - 1)
        assert packed.isolates == (kind != "bloom")
        with pytest.raises(SettingError, match="only states"):
            packed.logits(states)
    assert_close(model.score(states), expected)
    assert_close(gradients(model, model.score(states).sum()), gradients(model, expected.sum()), atol=1e-4, rtol=1e-3)
    assert model.config.pad_token_id is None


def test_states_alone_are_the_same_with_a_language_head_and_without():
    model = llm()
    expected = torch.cat([model.model(ids[None]).last_hidden_state[0] for ids in IDS.split(LENGTHS)])
    for each in (model, model.model):
        with PackedModel(each, needs_logits=False).active() as packed:
            assert_close(packed.states(IDS, LENGTHS), expected)


_PIECES = st.sampled_from([[1] * MIN_SHARED, [2] * MIN_SHARED, [1, 1, 1], [2], [3]])


@given(st.lists(st.lists(_PIECES, min_size=1, max_size=4).map(lambda pieces: sum(pieces, [])), min_size=1, max_size=6))  # noqa: RUF017
def test_each_token_of_a_tree_sees_exactly_its_own_past(sequences):
    flat = torch.tensor([token for ids in sequences for token in ids])
    ids, layout, places = share_starts(flat, [len(ids) for ids in sequences])
    pasts = []
    for run, parent in enumerate(layout.parents):
        past = [] if parent is None else pasts[sum(layout.lengths[: parent + 1]) - 1]
        own = ids[len(pasts) : len(pasts) + layout.lengths[run]].tolist()
        pasts += [past + own[: place + 1] for place in range(len(own))]
    assert [pasts[place] for place in places] == [ids[: end + 1] for ids in sequences for end in range(len(ids))]
    assert layout.positions().tolist() == [len(past) - 1 for past in pasts]
    assert set(places.tolist()) == set(range(len(ids)))


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_the_gpu_branch_with_a_plain_kernel(kind, monkeypatch):
    monkeypatch.setattr(flash, "attend", plain_flash)
    monkeypatch.setattr(attention, "_suits_flash", lambda *_: True)
    monkeypatch.setattr(attention, "_run_by_run", None)
    assert_equal_in_one_row(llm(kind))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt2"])
def test_packed_equals_unpacked_on_a_gpu(kind):
    assert_equal_in_one_row(with_lora(llm(kind, attn_implementation="eager")).cuda())


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_the_real_kernel_in_bf16(kind, monkeypatch):
    monkeypatch.setattr(attention, "_run_by_run", None)
    model = llm(kind).cuda()
    expected, objective = gradients(model, plain_loss(model, ROWS)), NextToken(model, None, None)
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False), objective.active():
        assert objective._packed.isolates
        work = only_pass(objective)
        loss = objective.loss(work.data).by_origin.sum() / work.count
    for name, ours in gradients(model, loss).items():
        assert (ours - expected[name]).norm() < 0.1 * expected[name].norm(), name
