"""Transfer learning with and without cached features: held-out accuracy, time, and how far the two results differ.

Text: all-MiniLM-L6-v2 learns the categories of Dolly's instructions.
Images: a small convolutional network learns which of 30 figures a patch is from, and is then moved to 10 others. The
held-out patches are from the right half of each figure, and those for training from the left.

Usage: transfer.py DATA [ROWS]    DATA has instruct/dolly_* and vision/mathvision/images. By default 1,000 rows.
"""

import copy
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from training import describe_machine
from transformers import AutoModelForSequenceClassification
from transformers.utils import logging

from curate import ExactDeduplicator, Pipeline, read
from curate_train import FineTuneConfiguration, TransferLearning, TransferLearningHelper

ENCODER, PATCH = "sentence-transformers/all-MiniLM-L6-v2", 32


def settings(**own: Any) -> FineTuneConfiguration:
    return FineTuneConfiguration(batch_size=32, precision="fp32", progress=False, **own)


def majority(train: list[Any], held_out: list[Any]) -> float:
    return held_out.count(Counter(train).most_common(1)[0][0]) / len(held_out)


def compare(
    task: str, baseline: float, model: nn.Module, layer: str, config: FineTuneConfiguration, train: Any, held_out: Any
) -> None:
    plain, cached = copy.deepcopy(model), copy.deepcopy(model)
    uncached = TransferLearning(plain, config).set_feature_extractor(layer, train)
    helper = TransferLearningHelper(cached, layer, config)
    times = [time.perf_counter()]
    uncached.train(train)
    times.append(time.perf_counter())
    features = helper.featurize(train)
    times.append(time.perf_counter())
    helper.fit_featurized(features)
    times.append(time.perf_counter())
    whole, featurizing, fitting = np.diff(times)
    megabytes = sum(path.stat().st_size for path in features.path.iterdir()) / 1e6
    accuracies = [transfer.evaluate(held_out)["eval_accuracy"] for transfer in (uncached, helper)]
    gap = (uncached.predict(held_out) - helper.predict(held_out)).abs().max()
    print(
        f"| {task} | `{layer}` | {config.num_epochs} | {baseline:.3f} | {accuracies[0]:.3f} | {accuracies[1]:.3f} | "
        f"{gap:.0e} | {whole:.1f} | {featurizing:.1f} + {fitting:.1f} | {megabytes:.1f} |",
        flush=True,
    )


def text(data: Path, count: int) -> None:
    stages = [ExactDeduplicator(columns="instruction")]
    table = Pipeline(read(data / "instruct/dolly_*"), stages).collect().select(["instruction", "category"])
    table = table.take(np.random.RandomState(0).permutation(len(table))[:count])
    train, held_out = table[: len(table) * 4 // 5], table[len(table) * 4 // 5 :]
    labels = [part["category"].to_pylist() for part in (train, held_out)]
    classes = sorted(set(table["category"].to_pylist()))
    task = f"MiniLM, {len(train):,} instructions in {len(classes)} classes"
    model = AutoModelForSequenceClassification.from_pretrained(ENCODER)
    TransferLearning(model).replace_head("classifier", classes)
    columns = {"text_column": "instruction", "label_column": "category", "max_seq_length": 48, "truncate": True}
    for layer, rate in (("bert.pooler", 3e-2), ("bert.encoder.layer.4", 1e-3)):
        config = settings(num_epochs=4, learning_rate=rate, **columns)
        compare(task, majority(*labels), model, layer, config, train, held_out)


def patches(figures: list[Tensor], count: int, right: bool = False) -> tuple[Tensor, Tensor]:
    """At random places, and the more likely the less blank."""
    each, found = -(-count // len(figures)), []
    for figure in figures:
        windows = figure.chunk(2, dim=2)[right].unfold(1, PATCH, 1).unfold(2, PATCH, 1).flatten(1, 2).transpose(0, 1)
        found.append(windows[torch.multinomial(windows.flatten(1).std(1) + 1e-6, each)])
    return torch.cat(found), torch.arange(len(figures)).repeat_interleave(each)


def network(classes: int) -> nn.Module:
    def block(narrow: int, wide: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(narrow, wide, 3, padding=1), nn.BatchNorm2d(wide), nn.ReLU(), nn.MaxPool2d(2))

    pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return nn.Sequential(block(3, 16), block(16, 32), block(32, 64), pool, nn.Linear(64, classes))


def images(data: Path, count: int) -> None:
    paths = sorted((data / "vision/mathvision/images").glob("*.jpg"))
    pixels = [np.array(Image.open(path).convert("RGB").resize((96, 64))) for path in paths]
    figures = [1 - torch.from_numpy(each).permute(2, 0, 1) / 255 for each in pixels]
    torch.manual_seed(0)
    model, old, new = network(30), figures[:30], figures[30:]
    TransferLearning(model, settings(num_epochs=4, learning_rate=3e-3)).train(patches(old, 3 * count))
    train, held_out = patches(new, count // 2), patches(new, count // 2, right=True)
    baseline = majority(train[1].tolist(), held_out[1].tolist())
    TransferLearning(model).replace_head("4", len(new))
    config, task = settings(num_epochs=20, learning_rate=1e-2), f"{len(train[1]):,} patches in {len(new)} classes"
    compare(f"Convolutional, {task}", baseline, model, "3", config, train, held_out)
    compare("The same with no first training", baseline, network(len(new)), "3", config, train, held_out)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    logging.set_verbosity_error()
    print(describe_machine(), end="\n\n")
    print("| Task | Frozen through | Epochs | Majority class | Accuracy, uncached | Accuracy, cached ", end="")
    print("| Largest gap in a logit | Uncached, s | Featurize + fit, s | Cache, MB |")
    print("|---" * 10 + "|")
    for part in (text, images):
        part(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 1000)
