"""What the reporters read from a run's records."""

import math
from numbers import Real

from curate_train.loop.callbacks import Record, TrainingRun


def so_far(run: TrainingRun) -> list[Record]:
    """The evaluation at the start, then every step. A later evaluation is part of its step's record."""
    return [figures for figures in run.evaluations if figures["step"] == 0] + run.history


def losses_by_set(figures: Record) -> dict[str, float]:
    """Of an evaluation on several held-out sets."""
    named = {name.removeprefix("eval_loss_"): loss for name, loss in figures.items() if name.startswith("eval_loss_")}
    return {name: loss for name, loss in named.items() if isinstance(loss, float)}


def finite_numbers(record: Record) -> dict[str, float]:
    return {name: float(value) for name, value in record.items() if isinstance(value, Real) and math.isfinite(value)}
