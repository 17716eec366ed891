"""How right the model stages are, on public data.

Usage: models.py DATA_DIR PART[=MODEL] ...
The parts are leaks, duplicates, documents, index and toxicity. MODEL takes the place of a part's default model.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from curate import Pipeline, Stage, read
from curate.stages.classifier import ToxicityFilter
from curate.stages.semantic_decontaminate import SemanticDecontaminator
from curate.stages.semantic_dedup import SemanticDeduplicator


def column(path: Path, name: str) -> list[Any]:
    return list(Pipeline(read(path)).collect()[name].to_pylist())


def noted(texts: list[str], stage: Stage, *names: str) -> list[Any]:
    table = stage(pa.table({"text": texts}))
    return [table[name].to_numpy() for name in names]


def leaks(data: Path, **model: Any) -> None:
    """Line n of the rephrased file is a paraphrase of line n of the test set."""
    test, train = data / "benchmarks/gsm8k_test.jsonl", data / "benchmarks/gsm8k_train.jsonl.gz"
    rephrased = column(data / "benchmarks/gsm8k_test_rephrased.jsonl", "text")
    wanted = ("semantic_leak_similarity", "semantic_leak_item_line")
    for fields, columns in ((None, ["question", "answer"]), ("question", ["question", "answer"]), ("question",) * 2):
        stage = SemanticDecontaminator(read(test), fields=fields, annotate=True, **model)
        leaked, items = noted(rephrased, stage, *wanted)
        stage = SemanticDecontaminator(read(test), fields=fields, columns=columns, annotate=True, **model)
        clean = Pipeline(read(train), [stage]).collect()[wanted[0]].to_numpy()
        for threshold in (0.8, 0.82, 0.83, 0.85):
            caught = leaked >= threshold
            right = caught & (items == np.arange(len(items)) + 1)
            print(
                f"fields={fields}, columns={columns}, at {threshold}: caught {caught.mean():.1%} of {len(leaked)} "
                f"({right.mean():.1%} naming the right item), flagged {(clean >= threshold).mean():.2%} of {len(clean)}"
            )


def duplicates(data: Path, **model: Any) -> None:
    """GSM8K's test questions, then their paraphrases; and its training questions, which are meant to differ."""
    questions = column(data / "benchmarks/gsm8k_test.jsonl", "question")
    rephrased = column(data / "benchmarks/gsm8k_test_rephrased.jsonl", "text")
    rephrased = [text.removeprefix("Question: ").partition("\nAnswer:")[0] for text in rephrased]
    train = column(data / "benchmarks/gsm8k_train.jsonl.gz", "question")
    for threshold in (0.85, 0.9, 0.95):
        stage = SemanticDeduplicator(threshold, annotate=True, **model)
        found = noted(questions + rephrased, stage, "semantic_similarity")[0][len(questions) :] >= threshold
        lost = noted(train, stage, "semantic_similarity")[0] >= threshold
        print(f"at {threshold}: dropped {found.mean():.1%} of paraphrases, {lost.mean():.2%} of training questions")


def documents(data: Path, **model: Any) -> None:
    """Two versions of each page of Linux's manual. A drop is right if its twin has the same path."""
    file = data / "near_duplicates/linux_docs_two_versions.jsonl.gz"
    texts, paths = column(file, "text"), np.array(column(file, "path"))
    for threshold in (0.9, 0.95, 0.98):
        stage = SemanticDeduplicator(threshold, annotate=True, **model)
        reasons, twins = noted(texts, stage, "semantic_reason", "semantic_twin_line")
        dropped = reasons == "semantic_duplicate"
        right = int((paths[twins[dropped].astype(int) - 1] == paths[dropped]).sum())
        print(f"at {threshold}: {right} of {len(set(paths))} second versions, and {dropped.sum() - right} other pages")


def index(data: Path, **model: Any) -> None:
    """The cells of the index against the exhaustive search, on the distinct longer lines of GSM8K's files."""
    texts = column(data / "benchmarks/gsm8k_test_rephrased.jsonl", "text")
    for name in ("question", "answer"):
        texts += column(data / "benchmarks/gsm8k_train.jsonl.gz", name)
    texts += column(data / "benchmarks/gsm8k_test.jsonl", "question")
    lines = list(dict.fromkeys(line for text in texts for line in text.split("\n") if len(line) >= 64))
    for threshold in (0.85, 0.95):
        exact, found = (
            noted(lines, SemanticDeduplicator(threshold, probes=n, annotate=True, **model), "semantic_similarity")[0]
            >= threshold
            for n in (None, SemanticDeduplicator.probes)
        )
        print(f"at {threshold}: {(exact & found).sum()} of the {exact.sum()} exhaustive drops, in {len(lines)} lines")


def toxicity(data: Path, **model: Any) -> None:
    """For another model, its label follows a colon: toxicity=MODEL:LABEL."""
    if ":" in model.get("model", ""):
        model["model"], _, model["labels"] = model["model"].rpartition(":")
    file = data / "toxicity/surge_toxicity_en.csv"
    toxic = np.array(column(file, "is_toxic")) == "Toxic"
    [scores] = noted(column(file, "text"), ToxicityFilter(annotate=True, **model), "toxicity_score")
    for threshold in (0.1, 0.5, 0.9):
        flagged = scores >= threshold
        print(
            f"at {threshold}: precision {toxic[flagged].mean():.1%}, recall {flagged[toxic].mean():.1%}, "
            f"of {toxic.sum()} toxic comments in {len(toxic)}"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (leaks, duplicates, documents, index, toxicity)}
    if len(sys.argv) < 3 or any(word.partition("=")[0] not in parts for word in sys.argv[2:]):
        sys.exit(__doc__)
    for word in sys.argv[2:]:
        name, _, chosen = word.partition("=")
        print(f"\n{word}")
        parts[name](Path(sys.argv[1]), **({"model": chosen} if chosen else {}))
