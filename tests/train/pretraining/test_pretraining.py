"""Continued pretraining. Domain rows have ids below 32 and general ones the others, so a plain count parts them."""

import json
import random
import shutil
from collections import Counter

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from curate import CurateError, Pipeline, SequencePacker, StratifiedSplitter, Tokenize, read
from curate_train import (
    ContinuedPretrainingWorkflow,
    CurriculumIterator,
    LengthBucketingIterator,
    Loader,
    LoraConfig,
    SFTConfig,
    WeightedDataMixer,
)
from curate_train.data.batches import PaddingFreeBatch
from curate_train.loop import ranks
from curate_train.objectives.next_token import NextToken
from curate_train.reporting.plot import draw_curves
from curate_train.reporting.progress import status
from tiny_llms import StopAt, assert_identical, llm, plain_loss, weights

pytestmark = pytest.mark.usefixtures("no_reports")


def rows(count, low, lengths=(4, 12), seed=0, split="train"):
    chance = random.Random(f"{low} {seed} {split}")
    ids = [[chance.randrange(low, low + 32) for _ in range(chance.randint(*lengths))] for _ in range(count)]
    return [{"input_ids": each, "loss_mask": [True] * len(each), "_split": split} for each in ids]


def source(count, low, held_out=3, **settings):
    return rows(count, low, **settings) + rows(held_out, low, split="validation", **settings)


def part(data, split):
    return [row for row in data if row["_split"] == split]


DOMAIN, GENERAL = source(20, 0, held_out=5), source(200, 32, held_out=9)


def workflow(model=None, ratio=0.7, domain=DOMAIN, general=GENERAL, settings=None, **keywords):
    usual = {"device": "cpu", "precision": "fp32", "progress": False, "learning_rate": 0.01, "num_epochs": 1}
    return ContinuedPretrainingWorkflow(
        model or llm(num_hidden_layers=1),
        sft_config=SFTConfig(**usual | (settings or {})),
        domain_iterator=domain,
        general_iterator=general,
        domain_mix_ratio=ratio,
        **keywords,
    )


@pytest.fixture
def seen(monkeypatch):
    """The sequences that reach the model in each training step."""
    steps, passes = [], NextToken.passes

    def watched(self, micro_batches):
        if torch.is_grad_enabled():
            batches = map(PaddingFreeBatch.from_rows, micro_batches)
            steps.append([tuple(ids.tolist()) for b in batches for ids in b.input_ids[0].split(list(b.seq_lens))])
        return passes(self, micro_batches)

    monkeypatch.setattr(NextToken, "passes", watched)
    return steps


def assert_counted(run, seen):
    counts = [Counter(token // 32 for ids in step for token in ids) for step in seen]
    assert [(r["tokens_domain"], r["tokens_general"]) for r in run.history] == [(c[0], c[1]) for c in counts]
    total = sum(counts, Counter())
    assert run.history[-1]["domain_share"] == total[0] / total.total()


def timeless(records):
    return [{name: value for name, value in record.items() if "second" not in name} for record in records]


@pytest.mark.parametrize("ratio", [0.3, 0.7, 1])
def test_an_epoch_is_one_pass_over_the_domain_with_new_general_rows_at_their_share(seen, caplog, ratio):
    domain, general = source(60, 0, lengths=(4, 6)), source(3000, 32, lengths=(4, 60))
    settings = {"num_epochs": 3, "batch_size": 16, "gradient_accumulation_steps": 2}
    run = workflow(None, ratio, domain, general, settings).run()
    assert_counted(run, seen)
    assert run.history[-1]["domain_share"] == pytest.approx(ratio, abs=0.02)
    for epoch in range(3):
        steps = [step for step, record in zip(seen, run.history, strict=True) if record["epoch"] == epoch]
        own = [ids for step in steps for ids in step if ids[0] < 32]
        assert sorted(own) == sorted(tuple(row["input_ids"]) for row in part(domain, "train"))
    others = [ids for step in seen for ids in step if ids[0] >= 32]
    assert len(others) == len(set(others)) and bool(others) == (ratio < 1)
    assert "this run" not in caplog.text


@pytest.mark.parametrize("length", [{"num_epochs": 2}, {"max_steps": 7}])
def test_small_general_data_repeats_and_a_warning_says_how_often(seen, caplog, length):
    general = source(4, 32)
    run = workflow(None, 0.5, general=general, settings=length).run()
    size = sum(len(row["input_ids"]) for row in part(general, "train"))
    passes = sum(len(ids) for step in seen for ids in step if ids[0] >= 32) / size
    assert run.history[-1]["general_passes"] == passes > 2
    assert f"goes through it {passes:.2f} times" in caplog.text


def test_rows_too_long_for_the_ratio_give_a_warning(caplog):
    run = workflow(None, 0.9, general=source(9, 32, lengths=(100, 100))).run()
    assert run.history[-1]["domain_share"] == 1
    assert "100.0% of this run's tokens are the domain's, and not 90.0%" in caplog.text


def test_loaders_nest_inside_and_a_source_that_first_comes_in_a_later_epoch_counts_as_its_kind(seen):
    domain = WeightedDataMixer({"usual": (DOMAIN, 50), "rare": (source(9, 0, seed=1), 1)}, epoch_of="usual")
    general = CurriculumIterator(GENERAL, "length", num_warmup_steps=3)
    run = workflow(None, 0.6, domain, general, {"num_epochs": 2}).run()
    assert_counted(run, seen)


@pytest.mark.parametrize(("ratio", "batches"), [(0.7, None), (0.7, 1), (1, None)])
def test_both_held_out_losses_are_the_plain_ones_before_and_after(ratio, batches):
    flow = workflow(None, ratio, settings={"batch_size": 4, "max_eval_batches": batches, "eval_every_n_steps": 2})

    def plain():
        held_out = (part(data, "validation")[: batches and 4] for data in (DOMAIN, GENERAL))
        domain, general = (plain_loss(flow.model, each).item() for each in held_out)
        mean = ratio * domain + (1 - ratio) * general
        return pytest.approx([mean, domain, general], rel=1e-5)

    def losses(figures):
        return [figures[name] for name in ("eval_loss", "eval_loss_domain", "eval_loss_general")]

    before, run = plain(), flow.run()
    assert losses(run.evaluations[0]) == before
    assert losses(run.history[1]) == losses(run.evaluations[1]) != before
    assert losses(run.history[-1]) == plain()
    assert losses(flow.evaluate()) == plain()
    assert f"general {run.history[-1]['eval_loss_general']:.4f}" in status(run)


def test_the_curves_have_a_panel_for_each_loss_and_the_share():
    run = workflow().run()
    titles = {axes.get_title("left") for axes in draw_curves(run.history, run.evaluations).axes}
    assert {"loss_domain", "loss_general", "domain_share", "tokens/s"} <= titles and "tokens_domain" not in titles


def test_held_out_rows_may_come_apart_from_the_training_rows():
    (domain, domain_held_out), (general, general_held_out) = ((rows(9, low), rows(2, low, seed=1)) for low in (0, 32))
    flow = workflow(None, 0.5, None, general, general_eval_data=general_held_out)
    figures = flow.train(domain, domain_held_out).evaluations[-1]
    for name, held_out in (("domain", domain_held_out), ("general", general_held_out)):
        assert figures[f"eval_loss_{name}"] == pytest.approx(plain_loss(flow.model, held_out).item(), rel=1e-5)
    figures = workflow(general=general, general_eval_data=False).run().evaluations[-1]
    assert "eval_loss_general" not in figures and figures["eval_loss"] == pytest.approx(figures["eval_loss_domain"])
    assert workflow(domain=domain, general=general).run(False).evaluations == []


def test_another_split_is_of_both_sources_and_not_of_the_general_eval_data():
    domain, general, apart = rows(2, 0, split="test"), rows(2, 32, split="test"), rows(2, 32, seed=1)
    for given, expected in ((None, general), (apart, apart)):
        flow = workflow(None, 0.5, DOMAIN + domain, GENERAL + general, general_eval_data=given)
        figures = flow.evaluate(split="test")
        for name, held_out in (("domain", domain), ("general", expected)):
            assert figures[f"eval_loss_{name}"] == pytest.approx(plain_loss(flow.model, held_out).item(), rel=1e-5)


def test_a_model_forgets_without_the_mix_and_less_with_it():
    domain, general = source(160, 0, held_out=20), source(160, 32, held_out=20)
    pretrained = workflow(None, 1, general, domain, {"batch_size": 16})
    pretrained.run()
    start, changes = weights(pretrained.model), {}
    for ratio in (1, 0.7):
        pretrained.model.load_state_dict(start)
        first, *_, last = (
            workflow(pretrained.model, ratio, domain, general, {"batch_size": 16, "num_epochs": 2}).run().evaluations
        )
        changes[ratio] = {
            name: last[f"eval_loss_{name}"] - first[f"eval_loss_{name}"] for name in ("domain", "general")
        }
    assert changes[1]["general"] > 0.5 and changes[0.7]["general"] < changes[1]["general"] / 2
    assert changes[1]["domain"] < -0.5 and changes[0.7]["domain"] < -0.5


@pytest.mark.parametrize("peft", [None, LoraConfig(r=2)])
def test_a_run_resumes_exactly_and_only_at_its_own_ratio(tmp_path, peft):
    def run(folder, stop=None, ratio=0.7):
        settings = {"num_epochs": 3, "checkpoint_dir": tmp_path / folder, "best_metric": "eval_loss_general"}
        return workflow(None, ratio, settings=settings, peft_config=peft, callbacks=[StopAt(stop)]).run()

    unbroken = run("unbroken")
    for stop in (sum(record["epoch"] == 0 for record in unbroken.history), unbroken.step - 2, None):
        resumed = run("broken", stop)
    assert resumed.resumed_from.name == f"step-{unbroken.step - 2:08}"
    assert_identical(weights(resumed.model), weights(unbroken.model))
    assert timeless(resumed.history) == timeless(unbroken.history) and resumed.evaluations == unbroken.evaluations
    best = min(unbroken.evaluations[1:], key=lambda figures: figures["eval_loss_general"])
    assert unbroken.best_checkpoint.name == f"step-{best['step']:08}"
    with pytest.raises(CurateError, match=r"domain_mix_ratio was 0\.7 and is 0\.5"):
        run("broken", ratio=0.5)


def test_with_an_adapter_the_base_stays_as_it_is():
    flow = workflow(base := llm(), peft_config=LoraConfig(r=2))
    before = {name: weight.clone() for name, weight in base.named_parameters()}
    flow.run()
    changed = {name for name, weight in base.named_parameters() if not torch.equal(weight, before[name])}
    assert changed == {name for name in before if "lora_" in name} != set()


def curated(folder, low, stages=(), shift=0):
    """Each source's file has the same name."""
    words = {f"w{number}": (number + shift) % 64 for number in range(64)}
    tokenizer = Tokenizer(models.WordLevel(words, f"w{low + 1}"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    (folder / "tokenizer").mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps({"eos_token": f"w{low}"}))
    texts = (" ".join(f"w{number}" for number in row["input_ids"]) for row in rows(40, low))
    (folder / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    split = StratifiedSplitter(train=0.9, validation=0.1, test=0)
    Pipeline(read(folder / "rows.jsonl"), [split, Tokenize(folder / "tokenizer"), *stages]).run(
        folder / "out", workers=1
    )
    return folder / "out"


def test_folders_mix_packed_with_plain_but_not_with_another_vocabulary_or_their_copy(tmp_path, seen):
    domain, general = curated(tmp_path / "a", 0), curated(tmp_path / "b", 32, [SequencePacker(max_length=24)])
    run = workflow(None, 0.6, domain, general).run()
    assert_counted(run, seen)
    assert run.history[-1]["domain_share"] == pytest.approx(0.6, abs=0.02)
    other = curated(tmp_path / "c", 32, shift=1)
    for ratio in (0.6, 1):
        with pytest.raises(CurateError, match="different vocabularies"):
            workflow(None, ratio, domain, other).run()
    with pytest.raises(CurateError, match="is, or includes, the domain data"):
        workflow(None, 0.6, domain, shutil.copytree(domain, tmp_path / "copy")).run()


PLAIN = rows(9, 32)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: workflow(ratio=0), "domain_mix_ratio must be above 0"),
        (lambda: workflow(ratio=70), "domain_mix_ratio must be a number from 0 to 1"),
        (lambda: workflow(general=None), "general_iterator must be data"),
        (lambda: workflow(domain=None).run(), "needs the domain's data"),
        (lambda: workflow().train(DOMAIN), "has a domain_iterator"),
        (lambda: workflow(domain=PLAIN).run(), "domain data has no validation split"),
        (lambda: workflow(domain=PLAIN).evaluate(), "domain data has no validation split"),
        (lambda: workflow().evaluate(False), "cannot be False"),
        (lambda: workflow(ratio=1, general=PLAIN).run(), "general data has no validation split"),
        (lambda: workflow(domain=PLAIN).run(Loader(PLAIN)), "held-out domain loss are also trained on"),
        (lambda: workflow(general=PLAIN, general_eval_data=PLAIN).run(), "held-out general loss are also trained on"),
        (lambda: workflow(general_eval_data=PLAIN).run(False), "general_eval_data must be left out"),
        (lambda: workflow(ratio=1, general_eval_data=False).run(), "would have no use"),
        (lambda: workflow(general=LengthBucketingIterator(GENERAL)).run(), "Pass what is in it"),
        (lambda: workflow(settings={"max_seq_length": 8}).run(), "the limit is 8"),
        (lambda: workflow(settings={"best_metric": "eval_loss_web"}).run(), "gives .*eval_loss_general"),
        (lambda: workflow(peft_config={"r": 4}), "such as curate_train.LoraConfig"),
        (lambda: WeightedDataMixer({"a": (PLAIN, 1), "b": (PLAIN, 0)}, epoch_of="b"), "epoch_of must be"),
        (lambda: WeightedDataMixer({"a": (PLAIN, 1)}, epoch_of="a", when_exhausted="stop"), "when_exhausted must be"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(CurateError, match=message):
        mistake()


def test_a_mixer_may_take_its_epoch_from_any_source():
    sources = {"unused": (PLAIN, 0), "many": (rows(90, 32), 3), "few": (rows(10, 0), 1)}
    assert [len(WeightedDataMixer(sources, epoch_of=name)) for name in ("few", "many")] == [10 + 30, 30 + 90]


def on_one_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    (folder / f"{rank}.json").write_text(json.dumps(on_all_ranks()))
    torch.distributed.destroy_process_group()


def on_all_ranks():
    """Of two ranks, the second has nothing of the general data to evaluate."""
    settings = {"batch_size": 8 // ranks.world_size(), "num_epochs": 2, "adam_epsilon": 1e-4}
    return timeless(workflow(general=source(30, 32, held_out=2), settings=settings).run().history)


@pytest.mark.slow
def test_two_ranks_report_what_one_process_does(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(on_one_rank, (tmp_path,), 2)
    alone = [pytest.approx(record, rel=1e-4) for record in on_all_ranks()]
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)] == [alone, alone]
