"""What is particular to the trainers on preferences."""

import pytest
import torch
from torch.nn.functional import logsigmoid
from torch.testing import assert_close

from curate.errors import CurateError, SettingError
from curate_train import DPOConfig, GSPOConfig
from tiny_alignment import pairs, plain_descent, reply_logprobs, trainer, unpaired
from tiny_llms import llm, weights, with_lora


def sums(model, row):
    return torch.stack(
        [reply_logprobs(model, row["prompt_ids"], row[side]).sum() for side in ("chosen_ids", "rejected_ids")]
    )


def first_loss(name, rows, keywords=None, **settings):
    return trainer(name, llm(), keywords, **settings).train(rows).history[0]["loss"]


@torch.no_grad()
def expected(term):
    return pytest.approx(sum(float(term(row)) for row in pairs(8)) / 8, rel=1e-5)


def test_dpo_with_smoothed_labels():
    def term(row):
        lead = -0.3 * (sums(llm(), row) - sums(llm(seed=1), row)).diff()
        return -0.8 * logsigmoid(lead) - 0.2 * logsigmoid(-lead)

    assert first_loss("DPO", pairs(8), {"reference": llm(seed=1)}, beta=0.3, label_smoothing=0.2) == expected(term)


def test_simpo_on_sums():
    loss = first_loss("SimPO", pairs(8), length_normalize=False, beta=0.2, gamma=0.5)
    assert loss == expected(lambda row: -logsigmoid(-0.2 * sums(llm(), row).diff() - 0.5))


def test_orpo_with_no_loss_on_the_prompt():
    record = trainer("ORPO", llm(), prompt_loss=False).train(pairs(8)).history[0]
    mean_length = sum(len(row["chosen_ids"]) for row in pairs(8)) / 8
    assert record["cross_entropy"] == expected(lambda row: -sums(llm(), row)[0] / mean_length)


def test_scores_become_kto_labels_at_the_threshold():
    rows = unpaired(pairs(4))
    scored = [row | {"label": 3.0 if row["label"] else 2.9} for row in rows]
    runs = plain_descent("KTO", llm()).train(rows), plain_descent("KTO", llm(), desirability_threshold=3).train(scored)
    assert_close(*(weights(run.model) for run in runs))


def test_a_prompt_is_computed_once_for_both_replies_and_the_reference_once_for_all_epochs():
    model, calls = with_lora(llm()), []
    model.wrapped.model.embed_tokens.register_forward_hook(
        lambda _, given, __: calls.append((torch.is_grad_enabled(), given[0].numel()))
    )
    row = {"prompt_ids": list(range(1, 61)), "chosen_ids": [1, 2], "rejected_ids": [3, 4]}
    trainer("DPO", model, num_epochs=3).train([row])
    assert [call for call in calls if call[1] > 32] == [(False, 64), *[(True, 64)] * 3]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("DPO", {"rejected_ids": []}, ":3: rejected_ids is empty"),
        ("ORPO", {"chosen_ids": None}, ":3: this row has no chosen_ids"),
        ("SimPO", {"chosen_ids": [1] * 2048}, ":3: this prompt and its reply have 2,0"),
        ("KTO", {"label": None}, ":3: label must be true, false or a score"),
    ],
)
def test_a_bad_row_is_named(name, change, message):
    rows = unpaired(pairs(2)) if name == "KTO" else pairs(4)
    rows[2] |= change
    with pytest.raises(CurateError, match=message):
        trainer(name, llm()).train(rows)


def test_settings_that_would_have_no_effect_are_refused():
    with pytest.raises(SettingError, match="label_smoothing must be 0 with the ipo loss"):
        DPOConfig(loss_type="ipo", label_smoothing=0.1)
    with pytest.raises(SettingError, match="kl_coeff=0 the reference would have no effect"):
        trainer("DAPO", llm(), {"reference": llm()})
    with pytest.raises(SettingError, match="a step needs at least two rows"):
        trainer("KTO", llm(), batch_size=1).train(unpaired(pairs(2)))
    with pytest.raises(SettingError, match="left out when temperature is given"):
        GSPOConfig(sampling_temperature=0.5, temperature=0.7)
    assert GSPOConfig(sampling_temperature=0.5).temperature == 0.5
