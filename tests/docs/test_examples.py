"""Every page's examples run as they are written. `reader.py` says how, and `not_run.py` lists the exceptions."""

import json
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import tiny_llms
from curate import verify
from docs import hub, pages


def _trained(folder, metric="eval_loss"):
    records = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return [record[metric] for record in records if metric in record]


def _differs_from_its_base(folder, base=hub.CHAT):
    ours, theirs = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (folder, base))
    return not torch.equal(ours.model.layers[0].mlp.up_proj.weight, theirs.model.layers[0].mlp.up_proj.weight)


def readme(reader):
    assert _differs_from_its_base("tuned")
    assert len(pages.blocks(reader.page)[1].text.splitlines()) <= 10


def jobs(reader):
    for run, metric in ("tuned", "eval_loss"), ("adapted", "eval_loss_domain"):
        losses = _trained(run, metric)
        assert losses[-1] < losses[0]
    assert _trained("aligned", "eval_accuracy")[0] == 0.5 and _trained("aligned", "eval_margin")[-1] != 0
    assert _differs_from_its_base("tuned/model") and _differs_from_its_base("aligned/model", "tuned/model")
    assert _differs_from_its_base("adapted/model", "HuggingFaceTB/SmolLM2-135M")


def architecture(reader):
    rows, model = tiny_llms.counting(32), tiny_llms.llm()
    settings = tiny_llms.sft(model, num_epochs=10, learning_rate=0.05).config

    terms = []
    for row in rows:
        logprobs = tiny_llms.logits_alone(model, row["input_ids"]).log_softmax(-1)
        terms += [logprobs[place - 1, token] for place, token in enumerate(row["input_ids"]) if row["loss_mask"][place]]
    focal = torch.stack([-((1 - term.exp()) ** 2) * term for term in terms]).mean().item()
    assert reader["FocalTrainer"](model, settings).evaluate(rows)["eval_loss"] == pytest.approx(focal, rel=1e-4)

    adapted = reader["PeftModel"](model, reader["GainConfig"](target_modules="all-linear"))
    before = tiny_llms.plain_loss(adapted, rows)
    reader["FocalTrainer"](adapted, settings).train(rows)
    after = tiny_llms.plain_loss(adapted, rows)
    assert after < 0.8 * before
    torch.testing.assert_close(tiny_llms.plain_loss(adapted.merge_and_unload(), rows), after)


def deduplication(reader):
    dropped = [verify(f"out/{name}")["stages"][0]["dropped"] for name in ("february", "train")]
    assert all(reasons["near_duplicate_in_index"] >= 2 for reasons in dropped)


# What a page promises beyond the comments in its examples.
PROMISES = {"README.md": readme, "jobs.md": jobs, "architecture.md": architecture, "deduplication.md": deduplication}


def _case(page):
    examples = "".join(block.text for block in pages.blocks(page) if block.language not in pages.PRINTED)
    runs_a_model = re.search(r"curate.train|[Tt]oxicity|Generate|model=", examples) and page.name != "README.md"
    return examples and pytest.param(page, id=page.name, marks=[pytest.mark.slow] if runs_a_model else [])


@pytest.mark.parametrize("page", list(filter(None, map(_case, pages.PAGES))))
def test_the_examples_run(page, follow):
    reader = follow(page)
    for manifest in Path().rglob("manifest.json"):
        assert verify(manifest.parent)["counts"]["rows_kept"], f"An example keeps no rows in {manifest.parent}."
    if page.name in PROMISES:
        PROMISES[page.name](reader)


@pytest.mark.parametrize(
    ("language", "example", "error"),
    [
        ("python", "1 + 1     # 3", "gives 2, not 3"),
        ("python", "[1, 2]\n# [1,\n#  3]", r"gives \[1, 2\]"),
        ("python", "Pipeline", "'Pipeline' is not defined"),
        ("python", 'from curate import read\nread("absent.jsonl")', "absent.jsonl"),
        ("python", 'print("gs://elsewhere/rows")', "Nothing stands in"),
        ("sh", "curate verify absent", "curate verify absent"),
        ("console", "$ curate --version\ncurate 0", "prints"),
    ],
)
def test_a_wrong_example_fails(language, example, error, follow, tmp_path):
    (page := tmp_path / "new.md").write_text(f"# New\n\n```{language}\n{example}\n```\n")
    with pytest.raises(Exception, match=error):
        follow(page)
