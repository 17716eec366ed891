import copy
import random
from itertools import accumulate

import pytest
import torch

from curate import CurateError, SequencePacker
from curate_train import Callback, Completion, DistillationConfig, DistillationTrainer, SFTTrainingPipeline
from tiny_llms import StopAt, assert_identical, counting, gradients, llm, sft, weights, with_lora
from tiny_teaching import distil, one_step, plain_parts, teacher_of

pytestmark = pytest.mark.usefixtures("no_reports")
PROMPTS = [{"prompt_ids": row["input_ids"][:4]} for row in counting(96, seed=3)]


def walks(count, seed=0):
    """Each token is one to four more than the one before, so a hard label shows one of four right answers."""
    rng = random.Random(seed)
    steps = ([rng.randrange(31), *rng.choices(range(1, 5), k=11)] for _ in range(count))
    return [{"input_ids": [at % 31 + 1 for at in accumulate(own)], "loss_mask": [False] + [True] * 11} for own in steps]


HELD_OUT = walks(24, seed=9)


@pytest.fixture(scope="module")
def trained(no_reports):
    teacher = teacher_of(num_hidden_layers=2)
    sft(teacher, batch_size=32, num_epochs=1).train(walks(2048, seed=1))
    return teacher


def distance(student, teacher):
    """By the plain reference."""
    with torch.no_grad():
        return plain_parts(distil(student, teacher, temperature=1.0), teacher, HELD_OUT)["kl"].item()


class Echo:
    """Replies with the prompt's last two tokens."""

    def __init__(self):
        self.asked = []

    def generate(self, model, prompts, sampling):
        self.asked += [(list(prompt.ids), prompt.seed, sampling.max_new_tokens) for prompt in prompts]
        return [[Completion(prompt.ids[-2:][: sampling.max_new_tokens], False)] for prompt in prompts]


def test_a_student_ends_closer_to_the_teacher_than_one_given_hard_labels_alone(trained):
    rows, settings = walks(32, seed=2), {"batch_size": 16, "num_epochs": 15}
    taught, alone = llm(), llm()
    start = distance(taught, trained)
    distil(taught, trained, temperature=2.0, **settings).train(rows)
    sft(alone, **settings).train(rows)
    assert distance(taught, trained) < 0.5 * min(start, distance(alone, trained))


def test_a_student_learns_from_its_own_replies_to_bare_prompts(trained):
    student = llm()
    start = distance(student, trained)
    settings = {"on_policy_fraction": 1, "max_new_tokens": 4, "temperature": 1.0, "reverse_kl": True}
    run = distil(student, trained, batch_size=48, num_epochs=25, **settings).train(PROMPTS, PROMPTS[:8])
    assert distance(student, trained) < start / 2
    assert run.evaluations[-1]["eval_kl"] < run.evaluations[0]["eval_kl"] / 2
    assert run.history[0]["on_policy_share"] == 1 and run.history[0]["completion_length"] == 4


@pytest.mark.parametrize("name", ["feature_loss", "attention_loss"])
def test_each_inner_loss_alone_falls_on_held_out_rows(trained, name):
    settings = {"kl_loss_weight": 0, f"{name}_weight": 1, "batch_size": 8, "max_steps": 30, "eval_every_n_steps": 30}
    first, last = distil(llm(), trained, **settings).train(walks(256), HELD_OUT).evaluations
    assert last[f"eval_{name}"] < 0.6 * first[f"eval_{name}"]


def test_the_teacher_is_left_as_it_was():
    teacher = teacher_of(attention_dropout=0.5)
    before = weights(teacher)
    trainer = distil(llm(), teacher, feature_loss_weight=1, attention_loss_weight=1, precision="bf16")
    trainer.train(counting(8))
    assert_identical(weights(teacher), before)
    assert teacher.training and all(weight.requires_grad and weight.grad is None for weight in teacher.parameters())
    assert teacher.config._attn_implementation == "sdpa"


def test_the_loss_is_on_the_students_reply_in_the_place_of_the_last():
    rows = [{"input_ids": [1, 2, 3, 4, 5, 6, 7], "loss_mask": [False, False, True, False, False, True, True]}]
    student, teacher = llm(), teacher_of()
    trainer, record, found = one_step(student, teacher, rows, on_policy_fraction=1, rollouts=Echo())
    written = [{"input_ids": [1, 2, 3, 4, 5, 4, 5], "loss_mask": [False] * 5 + [True] * 2}]
    loss = plain_parts(trainer, teacher, written)["loss"]
    assert record["loss"] == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(found, gradients(torch.nn.ModuleList([student]), loss), rtol=1e-3, atol=5e-6)


def test_a_share_of_a_packs_sequences_is_sampled_and_those_have_no_hard_labels():
    rows, echo, student, teacher = counting(200), Echo(), llm(), teacher_of()
    settings = {"on_policy_fraction": 0.25, "hard_label_weight": 1, "rollouts": echo}
    trainer, record, _ = one_step(student, teacher, SequencePacker(max_length=64)(rows), **settings)
    assert record["on_policy_share"] == len(echo.asked) / 200 == pytest.approx(0.25, abs=0.08)
    kept = [row for row in rows if row["input_ids"][:4] not in [ids for ids, *_ in echo.asked]]
    assert record["hard_label_loss"] == pytest.approx(plain_parts(trainer, teacher, kept)["hard_label_loss"].item())


def test_sampled_steps_do_not_depend_on_how_they_are_cut():
    settings = {"on_policy_fraction": 0.5, "max_new_tokens": 5, "hard_label_weight": 0.3, "stop_ids": [*range(9)]}
    _, whole, ours = one_step(llm(), teacher_of(), counting(8), **settings)
    _, cut, theirs = one_step(llm(), teacher_of(), counting(8), batch_size=1, gradient_accumulation_steps=8, **settings)
    assert 0 < whole["on_policy_share"] < 1 and whole["loss"] == pytest.approx(cut["loss"])
    torch.testing.assert_close(ours, theirs)


def test_each_epoch_draws_anew_and_a_reply_ends_at_the_length_limit():
    echo = Echo()
    settings = {"on_policy_fraction": 1, "max_seq_length": 5, "num_epochs": 2, "rollouts": echo}
    distil(llm(), teacher_of(), **settings).train(PROMPTS[:2])
    assert len({seed for _, seed, _ in echo.asked}) == 4 and {room for *_, room in echo.asked} == {1}


@pytest.mark.parametrize("adapted", [False, True])
def test_a_resumed_run_has_the_same_student_and_projections(tmp_path, adapted):
    def run(folder, callbacks=(), teacher=None):
        student = with_lora(llm()) if adapted else llm()
        settings = {"feature_loss_weight": 1, "on_policy_fraction": 0.5, "max_new_tokens": 3, "num_epochs": 2}
        trainer = distil(student, teacher or teacher_of(), callbacks, batch_size=4, checkpoint_dir=folder, **settings)
        trainer.train(counting(10))
        return weights(torch.nn.ModuleList([student, trainer.projections]))

    run(tmp_path / "a", [StopAt(3)])
    with pytest.raises(CurateError, match="hash of the teacher's weights"):
        run(tmp_path / "a", teacher=teacher_of(num_hidden_layers=4))
    assert_identical(run(tmp_path / "a"), run(tmp_path / "b"))


def test_an_evaluation_gives_the_kl_and_the_cross_entropy_whatever_their_weights():
    student, teacher = llm(), teacher_of()
    expected = plain_parts(distil(student, teacher, hard_label_weight=1), teacher, HELD_OUT)
    for settings in ({}, {"kl_loss_weight": 0, "hard_label_weight": 1}):
        found = distil(student, teacher, **settings).evaluate(HELD_OUT)
        for name in ("kl", "hard_label_loss"):
            assert found[f"eval_{name}"] == pytest.approx(expected[name].item(), rel=1e-4)


@pytest.mark.parametrize("name", ["eval_kl", "eval_hard_label_loss"])
def test_the_best_checkpoint_has_the_lowest_figure(trained, tmp_path, name):
    settings = {"best_metric": name, "checkpoint_dir": tmp_path, "max_steps": 3, "eval_every_n_steps": 1}
    run = distil(llm(), trained, **settings).train(walks(24), HELD_OUT[:4])
    assert run.best_checkpoint.name == f"step-{min(run.evaluations[1:], key=lambda each: each[name])['step']:08}"


def test_a_loss_that_is_not_finite_names_its_row_alone():
    class Spoil(Callback):
        def on_train_begin(self, run):
            teacher.get_input_embeddings().weight.data[50] = torch.nan

    teacher = teacher_of()
    rows = [*counting(3), {"input_ids": [1, 50, 2], "loss_mask": [False, True, True]}]
    run = distil(llm(), teacher, [Spoil()], batch_size=2, shuffle=False).train(rows)
    assert run.history[1]["origins"] == ["<memory>:4"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": 0}, "temperature must be a number above 0"),
        ({"kl_loss_weight": 0}, "above 0 when the other three"),
        ({"hard_label_weight": -1}, "hard_label_weight must be"),
        ({"teacher_layers_for_feature": [1], "student_layers_for_feature": [1]}, "no effect while feature_loss_weight"),
        ({"feature_loss_weight": 1, "teacher_layers_for_feature": [1]}, "give both equally many"),
        ({"attention_loss_weight": 1, "teacher_layers_for_attention": [0]}, "layer numbers from 1 on"),
        (
            {"feature_loss_weight": 1, "teacher_layers_for_feature": [4], "student_layers_for_feature": [1]},
            "at most 3, the teacher's last layer",
        ),
        ({"max_new_tokens": 9}, "no effect while on_policy_fraction is 0"),
        ({"on_policy_fraction": 1, "hard_label_weight": 1}, "those have no labels"),
        ({"on_policy_fraction": 1, "stop_ids": [64]}, "below the vocabulary's size"),
        ({"rollouts": Echo()}, "rollouts need on_policy_fraction"),
    ],
)
def test_wrong_settings(settings, message):
    with pytest.raises(CurateError, match=message):
        distil(llm(), teacher_of(), **settings)


def test_wrong_models_and_data():
    student, teacher = llm(), teacher_of()
    document = [{"input_ids": [1, 2, 3]}]
    for attempt, message in [
        (lambda: distil(student, teacher_of(vocab_size=70)), "teacher has another vocabulary"),
        (lambda: distil(student, student), "shares weights"),
        (lambda: DistillationTrainer(teacher, student), "takes the student first"),
        (lambda: SFTTrainingPipeline(student, DistillationConfig()), "not a DistillationConfig"),
        (lambda: distil(student, feature_loss_weight=1), "feature_loss_weight needs a live teacher"),
        (lambda: distil(student).train(document), "no teacher, and the data has no teacher_targets"),
        (lambda: distil(student, teacher).train(PROMPTS), "Set on_policy_fraction=1"),
        (lambda: distil(student, teacher, on_policy_fraction=1).train(document), ":1: this sequence has no prompt"),
        (lambda: distil(student, teacher, on_policy_fraction=1, max_seq_length=4).train(PROMPTS), "leaves no room"),
        (lambda: distil(student, teacher_of("gpt2", n_positions=20)).train([{"input_ids": [1] * 21}]), "20 positions"),
    ]:
        with pytest.raises(CurateError, match=message):
            attempt()


def test_heads_of_one_tokenizer_may_differ_in_unused_rows():
    class Tokenizer:
        def get_vocab(self):
            return {str(number): number for number in range(64)}

    student, teacher = llm(), teacher_of()
    padded = copy.deepcopy(teacher)
    padded.resize_token_embeddings(80, mean_resizing=False)
    student.tokenizer = teacher.tokenizer = padded.tokenizer = Tokenizer()
    assert distil(student, padded).evaluate(HELD_OUT) == pytest.approx(distil(student, teacher).evaluate(HELD_OUT))


def test_the_defaults():
    config = DistillationConfig()
    assert (config.temperature, config.kl_loss_weight, config.hard_label_weight) == (4, 1, 0)
    trainer = distil(llm(num_hidden_layers=6), teacher_of(num_hidden_layers=8), feature_loss_weight=1)
    assert [list(each.features) for each in trainer._layers] == [[1, 3, 4, 6], [2, 4, 6, 8]]
