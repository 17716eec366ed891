"""What a user can get wrong is said early, and costs nothing."""

import json
from functools import partial

import numpy as np
import pytest
import torch

from curate.errors import SettingError
from curate_train import Callback, GradientAccumulator, Loader
from curate_train.reporting.jsonl import MetricsFile
from tiny_llms import assert_identical, counting, llm, sft, weights

pytestmark = pytest.mark.usefixtures("no_reports")
ROWS = counting(6)


@pytest.mark.parametrize(("given", "message"), [({"lr": 0.3}, "learning_rate"), ({"weight_decay": 0.3}, "weight_d")])
def test_a_rate_given_to_the_optimizer_is_not_overruled_silently(given, message):
    with pytest.raises(SettingError, match=f"Set {message}"):
        sft(llm(), optimizer=partial(torch.optim.SGD, **given)).train(ROWS)


def test_a_long_row_is_refused_before_the_first_step():
    model = llm()
    before = weights(model)
    with pytest.raises(SettingError, match=":7: this sequence has 30 tokens"):
        sft(model, max_seq_length=20, shuffle=False, batch_size=1).train([*ROWS, {"input_ids": [1] * 30}])
    assert_identical(weights(model), before)


def test_training_data_is_not_called_held_out(caplog):
    sft(llm()).train(ROWS, counting(2, seed=1))
    assert "held out" not in caplog.text
    sft(llm()).train(ROWS, ROWS)
    assert "nothing is held out" in caplog.text


def test_a_held_out_loss_that_is_not_finite_names_its_rows(caplog):
    model = llm(tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[40] = float("nan")
    sft(model, batch_size=1).evaluate([*ROWS[:2], {"input_ids": [40, 1, 2]}])
    assert caplog.text.count("held-out loss is not finite") == 1 and caplog.text.strip().endswith(":3.")


def test_a_loader_that_was_moved_is_said_to_start_again(caplog):
    next(iter(loader := Loader(ROWS, batch_size=2)))
    assert sft(llm(), batch_size=2).train(loader).step == 3 and "loader's first row" in caplog.text


class Records(Callback):
    def __init__(self, value):
        self.value = value

    def on_evaluate(self, run, figures):
        figures["eval_own"] = self.value


@pytest.mark.parametrize("value", [np.float32(0.5), torch.tensor(0.5)])
def test_a_callbacks_numbers_are_logged_and_an_earlier_log_is_kept(tmp_path, value):
    (tmp_path / "metrics.jsonl").write_text("mine\n")
    sft(llm(), [Records(value), MetricsFile(tmp_path)], checkpoint_dir=tmp_path).train(ROWS, ROWS[:2])
    assert [json.loads(line)["eval_own"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()] == [0.5] * 2
    assert (tmp_path / "metrics.1.jsonl").read_text() == "mine\n"


def test_a_record_that_cannot_be_stored_names_its_callback():
    with pytest.raises(SettingError, match="Records recorded 'eval_own'"):
        sft(llm(), [Records(object())]).train(ROWS, ROWS[:2])


def test_the_accumulator_explains_a_count_and_warns_of_narrow_weights(caplog):
    with pytest.raises(SettingError, match=r"takes model\.parameters\(\), not 8"):
        GradientAccumulator(8)
    GradientAccumulator(llm().bfloat16().parameters())
    assert "round small updates away" in caplog.text
