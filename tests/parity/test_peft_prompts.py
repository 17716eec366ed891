"""Our prompt tuning and prefix tuning against peft's: folders, logits, losses, gradients and generated tokens."""

import pytest
import torch
from torch.testing import assert_close

from curate.errors import InputError
from curate_train import PeftModel, PrefixTuningConfig, PromptTuningConfig
from tiny_llms import disturbed, gradients, llm

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = torch.tensor([[5, 9, 2, 7, 7, 30, 1], [8, 3, 3, 21, 4, 6, 11]])
MASK = torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
KINDS = pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gpt2"])
METHODS = pytest.mark.parametrize("method", ["prompt", "prefix"])


@pytest.fixture(scope="module")
def peft():
    return pytest.importorskip("peft")


def made_by(peft, method, kind, **settings):
    config = peft.PromptTuningConfig if method == "prompt" else peft.PrefixTuningConfig
    return peft.get_peft_model(llm(kind), config(num_virtual_tokens=3, task_type="CAUSAL_LM", **settings))


def loaded(theirs, kind, folder):
    theirs.save_pretrained(folder)
    return PeftModel.from_pretrained(llm(kind), folder)


def assert_same_function(ours, theirs, slopes=True):
    inputs = {"input_ids": IDS, "attention_mask": MASK, "labels": IDS.masked_fill(MASK == 0, -100)}
    own, other = ours(**inputs), theirs(**inputs)
    assert_close(own.logits[MASK == 1], other.logits[:, -7:][MASK == 1], atol=1e-4, rtol=0)
    assert_close(own.loss, other.loss)
    if slopes:
        pair = gradients(ours, own.loss), gradients(theirs, other.loss)
        assert_close(*(list(each.values()) for each in pair), atol=1e-5, rtol=1e-3)


@KINDS
@METHODS
def test_we_read_pefts_folder(peft, method, kind, tmp_path):
    theirs = made_by(peft, method, kind)
    assert_same_function(loaded(theirs, kind, tmp_path), theirs)


@KINDS
@pytest.mark.parametrize(
    "config", [PromptTuningConfig(), PrefixTuningConfig(), PrefixTuningConfig(encoder_hidden_size=5)]
)
def test_peft_reads_our_folder(peft, config, kind, tmp_path):
    ours = disturbed(PeftModel(llm(kind), config))
    ours.save_adapters(tmp_path)
    theirs = peft.PeftModel.from_pretrained(llm(kind), tmp_path)
    # peft loads virtual tokens frozen. An encoder is not in the folder, so it has no gradients there.
    theirs.prompt_encoder.requires_grad_(True)
    assert_same_function(ours, theirs, slopes=not getattr(config, "encoder_hidden_size", None))


def test_the_encoder_is_pefts(peft, tmp_path):
    theirs = made_by(peft, "prefix", "llama", prefix_projection=True, encoder_hidden_size=5)
    ours = PeftModel(llm(), PrefixTuningConfig(num_virtual_tokens=3, encoder_hidden_size=5))
    for own, other in zip(ours._active_companion.parameters(), theirs.prompt_encoder.parameters(), strict=True):
        own.data.copy_(other)
    assert_same_function(ours, theirs)
    assert_same_function(loaded(theirs, "llama", tmp_path), theirs, slopes=False)


@METHODS
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.5},
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "num_return_sequences": 3},
    ],
    ids=["greedy", "beams", "samples"],
)
def test_the_same_tokens_are_generated(peft, method, kind, settings, tmp_path):
    theirs, tokens = made_by(peft, method, kind), []
    # peft counts left padding into the positions behind a soft prompt.
    mask = MASK.flip(1) if method == "prefix" else torch.ones_like(MASK)
    for model in (loaded(theirs, kind, tmp_path), theirs):
        torch.manual_seed(0)
        tokens.append(model.eval().generate(input_ids=IDS, attention_mask=mask, max_new_tokens=5, **settings))
    assert torch.equal(*tokens)


@METHODS
def test_a_row_padded_on_the_left_is_pefts_row_alone(peft, method, tmp_path):
    theirs = made_by(peft, method, "llama")
    ours, inputs = loaded(theirs, "llama", tmp_path), {"input_ids": IDS, "attention_mask": MASK.flip(1)}
    alone = theirs(input_ids=IDS[1:, 3:]).logits[0, -4:]
    assert_close(ours(**inputs).logits[1, 3:], alone, atol=1e-4, rtol=0)
    padded = theirs(**inputs).logits[1, -4:]
    assert (padded - alone).abs().max() > 0.01
    assert_close(ours(**inputs, position_ids=torch.arange(7)[None]).logits[1, 3:], padded, atol=1e-4, rtol=0)


@METHODS
def test_a_model_with_no_head(peft, method, tmp_path):
    ours = disturbed(PeftModel(llm().model, PromptTuningConfig() if method == "prompt" else PrefixTuningConfig()))
    ours.save_adapters(tmp_path)
    theirs = peft.PeftModel.from_pretrained(llm().model, tmp_path)
    assert_close(ours(IDS).last_hidden_state, theirs(input_ids=IDS).last_hidden_state[:, -7:], atol=1e-4, rtol=0)


def test_an_option_that_we_lack_is_named(peft, tmp_path):
    with pytest.raises(InputError, match="num_transformer_submodules=2"):
        loaded(made_by(peft, "prompt", "llama", num_transformer_submodules=2), "llama", tmp_path)
