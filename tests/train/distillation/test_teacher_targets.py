import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from curate import (
    CurateError,
    InstructionDataFormatter,
    Pipeline,
    SequencePacker,
    StratifiedSplitter,
    Tokenize,
    read,
    sample,
)
from curate_train import Completion, Loader, TeacherTargets, WeightedDataMixer, load_model
from tiny_llms import VOCAB, counting, llm, logits_alone, with_lora
from tiny_teaching import distil, one_step, teacher_of

pytestmark = pytest.mark.usefixtures("no_reports")
ROWS = [*counting(10), {"input_ids": [3, 4, 5], "loss_mask": [False] * 3}]
EXACT = {"device": "cpu", "precision": "fp32"}
FIXTURE = Path(__file__).with_name("targets_format_1")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    teacher_of().save_pretrained(folder := tmp_path_factory.mktemp("teacher"))
    return folder


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """A teacher for the sample's tokenizer."""
    folder, tokenizer = tmp_path_factory.mktemp("talker"), AutoTokenizer.from_pretrained(sample.TOKENIZER)
    teacher_of(vocab_size=len(tokenizer), max_position_embeddings=512).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def assert_predicts(item, logits, temperature):
    logprobs = (logits.detach() / temperature).log_softmax(0)
    top = logprobs.topk(len(item["ids"]))
    assert item["ids"] == top.indices.tolist() and item["temperature"] == temperature
    assert item["logprobs"] == pytest.approx(top.values.tolist(), rel=1e-3, abs=1e-4)
    assert item["rest"] == pytest.approx((1 - top.values.exp().sum()).log().item(), rel=1e-3, abs=1e-4)


def sequences(packs):
    for pack in packs:
        start = 0
        for length in pack["seq_lens"]:
            yield {name: pack[name][start : start + length] for name in ("input_ids", "loss_mask", "teacher_targets")}
            start += length


def test_each_target_has_the_teachers_top_k_and_the_rest(saved):
    teacher = teacher_of()
    rows = TeacherTargets(saved, top_k=5, temperature=2.0, batch_tokens=30, **EXACT)(ROWS)
    assert [row["input_ids"] for row in rows] == [row["input_ids"] for row in ROWS]
    for row in rows:
        logits = logits_alone(teacher, row["input_ids"])
        assert [len(item["ids"]) for item in row["teacher_targets"]] == [5 * flag for flag in row["loss_mask"]]
        for place in (place for place, flag in enumerate(row["loss_mask"]) if flag):
            assert_predicts(row["teacher_targets"][place], logits[place - 1], 2)


@pytest.mark.parametrize("settings", [{}, {"reverse_kl": True, "hard_label_weight": 0.5, "pass_tokens": 20}], ids=str)
@pytest.mark.parametrize("order", [1, -1], ids=["then packed", "on packs"])
def test_with_the_whole_vocabulary_the_loss_and_gradient_are_the_live_teachers(saved, tmp_path, order, settings):
    stages = [TeacherTargets(saved, top_k=VOCAB, **EXACT), SequencePacker(max_length=40)][::order]
    Pipeline(ROWS, stages).run(tmp_path / "out", summary=False, workers=1)
    _, live, theirs = one_step(llm(), teacher_of(), ROWS, **settings)
    _, stored, ours = one_step(llm(), None, str(tmp_path / "out"), batch_size=8, **settings)
    assert stored["loss"] == pytest.approx(live["loss"], rel=1e-3) and stored["stored_mass"] == pytest.approx(1, 1e-3)
    ours, theirs = (torch.cat([each.flatten() for each in found.values()]) for found in (ours, theirs))
    assert (ours - theirs).norm() < 5e-3 * theirs.norm()


def test_a_student_learns_from_a_few_stored_tokens(saved):
    student, teacher, held_out = llm(), teacher_of(), counting(32, seed=7)
    rows = TeacherTargets(saved, top_k=8, temperature=1.0, **EXACT)(counting(256))
    before = distil(student, teacher, temperature=1.0).evaluate(held_out)["eval_kl"]
    distil(student, temperature=1.0, batch_size=32, num_epochs=4).train(rows)
    assert distil(student, teacher, temperature=1.0).evaluate(held_out)["eval_kl"] < 0.7 * before


def test_targets_that_hold_little_of_the_probability_are_pointed_out(saved, caplog):
    for top_k, warnings in ((60, 0), (2, 1)):
        distil(llm(), batch_size=4).train(TeacherTargets(saved, top_k=top_k, **EXACT)(ROWS))
        assert caplog.text.count("of the teacher's probability") == warnings


def test_a_long_document_is_read_in_windows_and_its_targets_follow_the_cuts(saved):
    ids, teacher = [number * 7 % 61 for number in range(45)], teacher_of()
    stage = TeacherTargets(saved, top_k=3, window=20, **EXACT)
    items = stage([{"input_ids": ids}])[0]["teacher_targets"]
    for place, start in ((19, 0), (20, 10), (29, 10), (30, 20), (44, 25)):
        assert_predicts(items[place], logits_alone(teacher, ids[start:place])[-1], 4)
    pieces = list(sequences(SequencePacker(max_length=16)(stage([{"input_ids": ids}]))))
    assert [item for piece in pieces for item in piece["teacher_targets"]] == items


def test_conversations_keep_their_targets_through_a_split_and_truncated_packs(talker, tmp_path):
    stages = [
        InstructionDataFormatter(),
        Tokenize(talker),
        TeacherTargets(talker, top_k=2, **EXACT),
        StratifiedSplitter(train=0.8, validation=0.2, test=0.0),
        SequencePacker(max_length=96, overflow="truncate"),
    ]
    Pipeline(read(sample.INSTRUCT), stages).run(tmp_path, summary=False, workers=2)
    teacher, found = load_model(talker, dtype="float32"), []
    for split in ("train", "validation"):
        found += sequences(pq.read_table(tmp_path / "data" / split).to_pylist())
    assert len(found) > 20 and any(len(row["input_ids"]) == 96 for row in found)
    for row in found:
        last = max(place for place, flag in enumerate(row["loss_mask"]) if flag)
        assert_predicts(row["teacher_targets"][last], logits_alone(teacher, row["input_ids"])[last - 1], 4)
    assert distil(llm(vocab_size=teacher.config.vocab_size)).train(tmp_path).evaluations[-1]["eval_kl"] > 0


def test_a_run_that_breaks_off_keeps_its_finished_tasks(saved, tmp_path, monkeypatch):
    run, tokens, rows = TeacherTargets._run, [], counting(40)

    def counted(stage, teacher, ids, *others):
        if len(tokens) == fails_at:
            raise KeyboardInterrupt
        tokens.append(len(ids))
        return run(stage, teacher, ids, *others)

    monkeypatch.setattr(TeacherTargets, "_run", counted)
    pipeline, fails_at = Pipeline(rows, [TeacherTargets(saved, top_k=3, task_tokens=200, **EXACT)]), 3
    with pytest.raises(KeyboardInterrupt):
        pipeline.run(tmp_path / "out", workers=1, summary=False)
    fails_at = None
    pipeline.run(tmp_path / "out", workers=1, summary=False)
    assert len(tokens) > 3 and sum(tokens) == sum(len(row["input_ids"]) for row in rows)
    pipeline.run(tmp_path / "unbroken", workers=2, summary=False)
    ours, theirs = (pq.read_table(tmp_path / name / "data/train") for name in ("out", "unbroken"))
    assert ours.equals(theirs) and ours["input_ids"].to_pylist() == [row["input_ids"] for row in rows]


def test_the_teacher_may_be_an_adapter(saved, tmp_path):
    teacher = with_lora(load_model(saved, dtype="float32"))
    teacher.save_adapters(tmp_path)
    (row,) = TeacherTargets(tmp_path, top_k=4, **EXACT)(ROWS[:1])
    assert_predicts(row["teacher_targets"][-1], logits_alone(teacher, row["input_ids"])[-2], 4)


def test_ids_of_another_vocabulary_are_refused_also_from_an_earlier_run(talker, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(sample.TOKENIZER)
    tokenizer.add_tokens(["<new>"])
    stages = [Tokenize(tokenizer), SequencePacker(max_length=64)]
    Pipeline(["Some words."], stages).run(tmp_path, summary=False, workers=1)
    teach = TeacherTargets(talker, **EXACT)
    for pipeline in (Pipeline(["Some words."], [*stages, teach]), Pipeline(read(tmp_path), [teach])):
        with pytest.raises(CurateError, match="tokenised with another vocabulary"):
            pipeline.collect()


def test_a_student_takes_the_chat_template_of_an_earlier_run(talker, tmp_path):
    turns = [{"role": "user", "content": "Say it."}, {"role": "assistant", "content": "It."}]
    Pipeline([{"messages": turns}], [Tokenize(talker)]).run(tmp_path / "out", summary=False, workers=1)
    student = load_model(talker, dtype="float32")
    template, student.tokenizer.chat_template = student.tokenizer.chat_template, None
    distil(student).train(Pipeline(read(tmp_path / "out"), [SequencePacker(), TeacherTargets(talker, **EXACT)]))
    assert student.tokenizer.chat_template == template


@pytest.mark.parametrize("apart", [False, True], ids=["in one task", "in tasks of their own"])
def test_another_vocabulary_is_found_beyond_the_sample(talker, tmp_path, apart):
    tokenizer = AutoTokenizer.from_pretrained(sample.TOKENIZER)
    tokenizer.add_tokens(["<new>"])
    for name, own in (("a", talker), ("b", tokenizer)):
        Pipeline(["Some words."] * 70, [Tokenize(own)]).run(tmp_path / name, summary=False, workers=1)
    both = read([tmp_path / "a", tmp_path / "b"])
    with pytest.raises(CurateError, match=r"tokenised with (another|different) vocabular"):
        Pipeline(both, [TeacherTargets(talker, task_tokens=500 if apart else 10**6, **EXACT)]).collect()
    with pytest.raises(CurateError, match="tokenised with different vocabularies"):
        Loader(Pipeline(both, [] if apart else [SequencePacker()])).state_dict()


def test_the_teachers_tokenizer_speaks_for_ids_and_for_a_student_that_have_none(talker, tmp_path):
    class Stops:
        def generate(self, model, prompts, sampling):
            return [[Completion([teacher.tokenizer.eos_token_id], False)] for _ in prompts if sampling.stop_ids]

    teacher, other = load_model(talker, dtype="float32"), AutoTokenizer.from_pretrained(sample.TOKENIZER)
    student = llm(vocab_size=teacher.config.vocab_size)
    distil(student, teacher, rollouts=Stops(), on_policy_fraction=1).train(ROWS)
    other.add_tokens(["<new>"])
    with pytest.raises(CurateError, match="tokenised with another vocabulary"):
        distil(student, teacher).train(Pipeline(["Some words."], [Tokenize(other)]))
    taught = Pipeline(ROWS, [TeacherTargets(talker, **EXACT)])
    assert distil(teacher).evaluate(taught)["eval_kl"] < 1e-4
    student.tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")))
    with pytest.raises(CurateError, match="tokenised with another vocabulary"):
        distil(student).train(taught)


def test_mistakes(saved):
    rows, wider = (TeacherTargets(saved, top_k=top_k, **EXACT)(ROWS) for top_k in (4, 5))
    unmasked, cut = [row | {"loss_mask": None} for row in rows], [rows[0] | {"teacher_targets": []}, *rows]
    for attempt, message in [
        (lambda: distil(llm(), temperature=2.0).train(rows), r":\d+: .* stored at temperature 4, .* temperature=2"),
        (lambda: distil(llm(vocab_size=40)).train(rows), "outside the student's vocabulary of 40"),
        (lambda: distil(llm()).train(unmasked), r":\d+: a target has no prediction"),
        (lambda: distil(llm(), shuffle=False).train(cut), ":1: teacher_targets needs an item for each token"),
        (
            lambda: distil(llm()).train(WeightedDataMixer({"a": (rows, 1), "b": (ROWS, 1)})),
            "no teacher, and .* has no teacher_targets",
        ),
        (lambda: distil(llm()).train([*rows, *ROWS]), "this row has no teacher_targets"),
        (lambda: distil(llm()).train(WeightedDataMixer({"a": (rows, 1), "b": (wider, 1)})), "with one top_k"),
        (lambda: SequencePacker()([*rows, *ROWS]), "line 12: teacher_targets must have an item for each token"),
        (lambda: TeacherTargets(saved, top_k=65)(ROWS), "at most the size of the vocabulary, 64"),
        (lambda: TeacherTargets(saved, window=129)(ROWS), "at most the model's 128 positions"),
        (lambda: TeacherTargets(saved)([{"input_ids": [1, 2]}, {"input_ids": [1, 64]}]), ":2: the token id 64"),
        (lambda: TeacherTargets(saved)(["text"]), "Put Tokenize before it"),
    ]:
        with pytest.raises(CurateError, match=message):
            attempt()


def test_targets_survive_jsonl(saved, tmp_path):
    pipeline = Pipeline(ROWS, [TeacherTargets(saved, top_k=VOCAB, **EXACT)])
    pipeline.run(tmp_path, format="jsonl", summary=False, workers=1)
    rows = [json.loads(line) for part in tmp_path.glob("data/train/*") for line in part.read_text().splitlines()]
    assert distil(llm()).evaluate(rows) == pytest.approx(distil(llm()).evaluate(pipeline))


def test_stored_targets_of_format_1_open():
    """The fixture is the first two of ROWS in a pack, with the whole vocabulary of `teacher_of()`."""
    live = distil(llm(), teacher_of()).evaluate(ROWS[:2])["eval_kl"]
    assert distil(llm()).evaluate(FIXTURE)["eval_kl"] == pytest.approx(live, rel=2e-3)
