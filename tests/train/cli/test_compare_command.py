import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from curate import Pipeline, SequencePacker, StratifiedSplitter, Tokenize, sample
from curate.tokens import load_tokenizer
from curate_train.cli.small_model import small_llama
from curate_train.comparison.result import describe_result
from curate_train.comparison.runs import Runs
from curate_train.precision import policy

FORMAT_1 = Path(__file__).with_name("comparison_format_1.json")
WORDS = ["the", "a", "of", "row", "file", "text", "is", "in", "each", "that", "with", "one", "and", "to", "for", "by"]
LONGER = ("--tokens", 5000, "--learning-rate", 0.02, "--seeds", 3)


def texts(seed, count, ordered=True):
    """In an ordered text each word has three that may follow it. The others have the same words, at random."""
    chance, found = random.Random(seed), []
    for _ in range(count):
        places = [chance.randrange(16)]
        for _ in range(chance.randint(30, 50)):
            places.append((places[-1] * 3 + chance.randrange(3 if ordered else 16)) % 16)
        found.append(" ".join(WORDS[place] for place in places))
    return found


def write(folder, rows, *, before=(), after=(), tokenizer=sample.TOKENIZER):
    Pipeline([{"text": text} for text in rows], [*before, Tokenize(tokenizer), *after]).run(folder, workers=1)
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, good = tmp_path_factory.mktemp("compared"), texts(0, 100)
    write(root / "good", good)
    write(root / "reordered", good[::-1], after=[SequencePacker(max_length=128)])
    write(root / "junk", texts(1, 150, ordered=False))
    write(root / "held_out", texts(2, 12))
    write(root / "leaky", [*good[:4], *texts(3, 8)])
    return root


@pytest.fixture
def compare(cli, folders):
    def run(a, b, *flags, code=0, held_out="held_out"):
        usual = ["--tokens", 300, "--step-tokens", 100, "--seeds", 2, "--precision", "fp32", "--out", "out"]
        usual += ["--eval-data", folders / held_out] if held_out else []
        usual += [] if "--model" in flags else ["--width", 32, "--layers", 1]
        return cli("compare", folders / a, folders / b, *usual, *flags, code=code)

    return run


def result(out="out"):
    return json.loads(Path(out, "comparison.json").read_text())


def test_a_real_difference_is_found_either_way_round_and_none_between_a_folder_and_itself(compare):
    assert "B is better" in compare("junk", "good", *LONGER).stdout
    loss = result()["sets"][0]["loss"]
    # Knowing the words alone gives ln 16 = 2.77, and knowing their order ln 3 = 1.10.
    assert 1.1 < loss["b"]["mean"] < 2.7 < loss["a"]["mean"] < loss["untrained"] and loss["better"] == "b"
    assert "A is better" in compare("good", "junk", *LONGER).stdout
    said = compare("good", "good", *LONGER).stdout
    assert "within the noise" in said and "byte for byte" in said
    assert result()["sets"][0]["loss"]["difference"]["by_seed"] == [0, 0, 0]


@pytest.mark.slow
def test_the_same_rows_in_another_order_and_in_packs_are_within_the_noise(compare):
    assert "within the noise" in compare("good", "reordered", *LONGER).stdout
    assert all(result()["sets"][0]["loss"]["difference"]["by_seed"])


def test_both_sides_read_the_same_tokens_from_the_same_start(compare):
    said = compare("good", "junk", "--tokens", 457).stdout
    found, tokenizer = result(), AutoTokenizer.from_pretrained(sample.TOKENIZER)
    size = sum(len(tokenizer.encode(text)) + 1 for text in texts(0, 100))
    assert found["a"]["tokens"] == size and f"Each run reads {457 / size:.3g}x that" in said
    for run in found["a"]["runs"] + found["b"]["runs"]:
        steps = list(map(json.loads, Path("out", run["folder"], "metrics.jsonl").read_text().splitlines()))
        assert (sum(step["tokens"] for step in steps), len(steps)) == (run["tokens"], run["steps"]) == (457, 4)
    a, b = ([run["start"] for run in found[side]["runs"]] for side in "ab")
    assert a == b and a[0] != a[1]
    assert "Each run has only 4 steps" in said and "unequal targets" not in said


def test_an_adapter_starts_at_the_loss_that_transformers_gives_and_leaked_rows_count_only_in_benchmarks(
    compare, base, folders
):
    flags = ("--model", base, "--dtype", "fp32", "--adapter.r", 2, "--learning-rate", 0.02)
    said = compare("junk", "good", *flags, "--benchmarks", f"{{quiz: {folders / 'leaky'}}}", held_out="leaky").stdout
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)

    def plain_loss(rows):
        rows = [torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]]) for text in rows]
        counts = [ids.numel() - 1 for ids in rows]
        return sum(model(ids, labels=ids).loss.item() * n for ids, n in zip(rows, counts, strict=True)) / sum(counts)

    held_out, quiz = (found := result())["sets"]
    assert held_out["loss"]["untrained"] == pytest.approx(plain_loss(texts(3, 8)), abs=1e-5)
    assert quiz["loss"]["untrained"] == pytest.approx(plain_loss(texts(0, 4) + texts(3, 8)), abs=1e-5)
    assert quiz["loss_without_leaks"] == held_out["loss"] and quiz["loss"]["rows"] == 12
    assert "held-out: 4 of 12 rows are in the training data (0 in A's, 4 in B's), and are left out." in said
    assert max(held_out["loss"]["b"]["by_seed"]) < held_out["loss"]["untrained"]
    assert found["a"]["runs"][0]["start"] == found["b"]["runs"][0]["start"] != found["a"]["runs"][1]["start"]

    def shape(value):
        if isinstance(value, dict):
            return {key: None if key in ("settings", "better") else shape(item) for key, item in value.items()}
        return list(map(shape, value[:1])) if isinstance(value, list) else type(value)

    assert shape(found) == shape(json.loads(FORMAT_1.read_text()))


def test_a_stored_result_gives_its_table():
    stored = json.loads(FORMAT_1.read_text())
    loss = stored["sets"][0]["loss"]
    row = next(line for line in describe_result(stored) if line.startswith("  B - A"))
    differences = [b - a for a, b in zip(loss["a"]["by_seed"], loss["b"]["by_seed"], strict=True)]
    expected = [*differences, sum(differences) / 2, abs(differences[0] - differences[1]) / 2**0.5]
    assert stored["format_version"] == 1 and list(map(float, row.split()[3:])) == pytest.approx(expected, abs=1e-4)


def test_an_interrupted_comparison_keeps_its_runs_and_other_settings_do_not_get_them(compare, monkeypatch):
    compare("good", "junk", "--out", "whole")
    trained = Runs.trained

    def interrupted(self, side, seed):
        if (side, seed) == ("b", 1):
            raise KeyboardInterrupt
        return trained(self, side, seed)

    with monkeypatch.context() as patch:
        patch.setattr(Runs, "trained", interrupted)
        assert "3 of 4 runs done" in compare("good", "junk", code=130).stderr
    assert not Path("out/comparison.json").exists()
    said = compare("good", "junk").stderr
    assert said.count(": done earlier") == 4 and "B, seed 1\n" in said
    assert result()["sets"] == result("whole")["sets"]
    assert "seed 0: done earlier" not in compare("good", "junk", "--weight-decay", 0.1).stderr


def test_copies_of_held_out_rows_do_not_narrow_the_margin(compare, tmp_path):
    found = []
    for copies in (1, 4):
        compare("good", "junk", held_out=write(tmp_path / str(copies), texts(2, 12) * copies))
        found.append(result()["sets"][0]["loss"]["difference"]["margin_of_rows"])
    assert found[1] == pytest.approx(found[0], rel=1e-3)


def test_runs_are_not_reused_once_the_models_config_is_edited(compare, tmp_path):
    model = small_llama(load_tokenizer(sample.TOKENIZER).encoder.size, 32, 1, 0)
    model.save_pretrained(tmp_path / "model")
    compare("good", "junk", "--model", tmp_path / "model")
    assert "done earlier" in compare("good", "junk", "--model", tmp_path / "model").stderr
    model.config.rms_norm_eps = 0.1
    model.config.save_pretrained(tmp_path / "model")
    assert "done earlier" not in compare("good", "junk", "--model", tmp_path / "model").stderr


@pytest.mark.slow
def test_validation_splits_stand_in_and_one_that_the_other_side_trains_on_is_refused(compare, tmp_path):
    def split(name, rows, seed):
        return write(tmp_path / name, rows, before=[StratifiedSplitter(train=0.8, validation=0.2, test=0, seed=seed)])

    first, redrawn, other = (
        split("first", texts(0, 60), 1),
        split("redrawn", texts(0, 60), 2),
        split("o", texts(5, 60), 1),
    )
    assert "so it is not held out" in compare(first, redrawn, held_out=None, code=1).stderr
    assert "favours it" in compare(first, other, held_out=None).stdout
    assert [(each["name"], each["rows"]) for each in result()["sets"]] == [(f"validation of {x}", 12) for x in "AB"]
    assert "favours it" in compare(first, other, held_out=first).stdout
    compare(first, first, "--eval-tokens", 200, held_out=None)
    (only,) = result()["sets"]
    assert only["name"] == "validation" and 2 < only["rows"] < 8 and "rows are used" in result()["notes"][0]
    assert not any("favours it" in note for note in result()["notes"])


def test_a_side_with_fewer_targets_is_noted_and_a_wrong_row_is_named_by_its_folder(compare, tmp_path):
    def chats(name, requests):
        turns = ([{"role": "user", "content": text}, {"role": "assistant", "content": "the a"}] for text in requests)
        Pipeline([{"messages": each} for each in turns], [Tokenize(sample.TOKENIZER)]).run(tmp_path / name, workers=1)
        return tmp_path / name

    said, found = compare("good", chats("chats", texts(4, 20))).stdout, result()
    assert "Equal tokens are unequal targets" in said
    assert found["a"]["runs"][0]["targets"] > 280 and found["b"]["runs"][0]["targets"] < 60
    long = chats("long", [" ".join(texts(4, 9))])
    assert f"{long}, from <memory>:1: this sequence" in compare("good", long, "--max-seq-length", 99, code=1).stderr


@pytest.mark.slow
def test_runs_are_kept_apart_by_what_automatic_precision_comes_to(compare, monkeypatch):
    for has_bf16 in (False, True):
        monkeypatch.setattr(policy, "has_bf16", lambda _, answer=has_bf16: answer)
        assert "done earlier" not in compare("good", "good", "--precision", "auto").stderr.partition("B, seed 0")[0]


def test_other_tokenizers_are_refused(compare, base, tmp_path):
    shutil.copytree(sample.TOKENIZER, other := tmp_path / "tokenizer")
    spec = json.loads((other / "tokenizer.json").read_text())
    vocabulary = spec["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(spec))
    swapped, held_out = (write(tmp_path / str(seed), texts(seed, 9), tokenizer=other) for seed in (7, 8))
    assert "different vocabularies" in compare("good", swapped, code=1).stderr
    assert "different vocabularies" in compare("good", "junk", held_out=held_out, code=1).stderr
    assert "another vocabulary" in compare(swapped, swapped, "--model", base, held_out=held_out, code=1).stderr
    Pipeline([{"text": "Not tokenised."}], []).run(tmp_path / "text", workers=1)
    assert "Put Tokenize in its pipeline" in compare("good", tmp_path / "text", code=1).stderr


@pytest.mark.parametrize(
    ("flags", "held_out", "code", "message"),
    [
        ((), None, 1, "has a validation split"),
        ((), "good", 1, "100 of 100 rows are in the training data"),
        ((), "missing", 1, "missing does not exist"),
        (("--seeds", 1), "held_out", 1, "seeds must be a whole number of at least 2"),
        (("--step-tokens", 20), "held_out", 1, "the longest sequence has"),
        (("--tokens", 50), "held_out", 1, "less than one step"),
        (("--eval-tokens", 2), "held_out", 1, "one row is too little"),
        (("--max-seq-length", 20), "held_out", 1, "held_out, from <memory>:"),
        (("--adapter.r", 2), "held_out", 1, "--adapter.r needs --model"),
        (("--dtype", "bf16"), "held_out", 1, "--dtype has no effect without --model"),
        (("--model", "any", "--width", 96), "held_out", 1, "--width has no effect with --model"),
        (("--benchmarks", "quiz"), "held_out", 2, "Expected a mapping, such as '{name: value}', and got quiz"),
        (("--num-epochs", 2), "held_out", 2, "--num-epochs"),
        (("--model", "any", "--adapter.seed", 2), "held_out", 2, "--adapter.seed"),
    ],
)
def test_mistakes(compare, flags, held_out, code, message):
    assert message in compare("good", "junk", *flags, held_out=held_out, code=code).stderr
    assert not Path("out").exists()


def test_printed_settings_can_be_given_back(compare, cli):
    Path("settings.yaml").write_text(compare("good", "junk", "--print-config").stdout)
    cli("compare", "--config", "settings.yaml", "--progress", "false")
    assert result()["budget"] == {"tokens": 300, "steps": 3} and result()["settings"]["method"] == "full"
    said = " ".join(cli("compare", "--help").stdout.split())
    assert "How many runs each side gets" in said and "--batch-size" not in said
