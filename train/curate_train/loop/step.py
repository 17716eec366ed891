"""One optimizer step, and one evaluation."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from curate_train.data.feed import Step
from curate_train.loop import ranks
from curate_train.loop.accumulator import GradientAccumulator
from curate_train.loop.callbacks import Record
from curate_train.loop.hooks import StepHooks
from curate_train.models.parts import evaluating
from curate_train.objectives.objective import Loss, Objective, Pass
from curate_train.precision.scaler import LossScaler

log = logging.getLogger("curate")
Autocast = Callable[[], AbstractContextManager[Any]]
_ORIGINS_SHOWN = 10
OVERFLOW = "the gradient overflowed FP16, so the loss scale was lowered"


class _Totals:
    """Sums stay on the device until `means` is asked for."""

    def __init__(self) -> None:
        self.tokens = 0
        self._sums: dict[str, Tensor | float] = defaultdict(float)
        self._counts: dict[str, float] = defaultdict(float)

    def add(self, work: Pass[Any], loss: Loss) -> None:
        self.add_metrics({"loss": (loss.by_origin.sum(), work.count), **loss.metrics})

    def add_metrics(self, metrics: Mapping[str, tuple[Tensor | float, float]]) -> None:
        for name, (total, count) in metrics.items():
            self._sums[name] += total.detach().double() if isinstance(total, Tensor) else total
            self._counts[name] += count

    def means(self) -> Record:
        """Over all ranks. The loss is None if nothing was counted."""
        own = {name: (float(total), self._counts[name]) for name, total in self._sums.items()}
        reports = ranks.gather((self.tokens, own))
        means: Record = {"loss": None}
        for name in dict.fromkeys(name for _, sums in reports for name in sums):
            total, count = map(sum, zip(*(sums[name] for _, sums in reports if name in sums), strict=True))
            means[name] = total / count if count else None
        return means | {"tokens": sum(tokens for tokens, _ in reports)}


def take_step(
    objective: Objective[Any],
    step: Step,
    accumulator: GradientAccumulator,
    optimizer: torch.optim.Optimizer,
    max_grad_norm: float | None,
    autocast: Autocast,
    hooks: Sequence[StepHooks] = (),
    number: int = 1,
    scaler: LossScaler | None = None,
) -> Record:
    """A step that changed nothing has `skipped` in its record, and if it was not finite the `origins` to blame."""
    totals, seen = _Totals(), []
    totals.add_metrics(step.metrics)
    with autocast():
        passes = objective.passes(step.micro_batches)
    if scaler is not None:  # The scale is meant for a mean, and the passes give sums.
        accumulator._loss_scale = scaler.current_scale / max(1, sum(ranks.gather(sum(work.count for work in passes))))
    for work in passes:
        totals.tokens += work.tokens
        if work.count:
            with autocast():
                loss = objective.loss(work.data)
            accumulator.accumulate(loss.by_origin.sum(), work.count)
            totals.add(work, loss)
            seen.append((work.origins, loss.by_origin.detach()))
    record = totals.means() | dict(step.notes)
    if record["loss"] is not None and not math.isfinite(record["loss"]):
        accumulator.reset()
        blamed = [origin for origins, terms in seen for origin in _not_finite(origins, terms)]
        return record | {"grad_norm": None, "skipped": "the loss is not finite", "origins": _of_all_ranks(blamed)}
    for penalty in (each.penalty() for each in hooks):
        if penalty is not None:
            accumulator.add_penalty(penalty)
            record["penalty"] = record.get("penalty", 0.0) + float(penalty.detach())

    def after_update() -> None:
        for each in hooks:
            each.after_update(number)

    record["grad_norm"] = norm = accumulator.apply_update(optimizer, max_grad_norm, after_update)
    if norm is None:
        return record | {"skipped": "no row has a target"}
    if scaler is not None:
        record["loss_scale"] = scaler.current_scale
        # What is not finite at a scale of 1 is no overflow.
        if math.isfinite(norm) or scaler.current_scale > 1:
            scaler.update(math.isfinite(norm))
            return record if math.isfinite(norm) else record | {"skipped": OVERFLOW}
    if not math.isfinite(norm):
        blamed = [origin for origins, _ in seen for origin in origins]
        return record | {"skipped": "the gradient is not finite", "origins": _of_all_ranks(blamed)}
    return record


def _of_all_ranks(origins: list[str]) -> list[str]:
    return [origin for own in ranks.gather(origins) for origin in own]


def _not_finite(origins: Sequence[str], terms: Tensor) -> list[str]:
    return [origins[int(place)] for place in (~terms.isfinite()).nonzero()]


def _on(origins: Sequence[str]) -> str:
    more = f" and {len(origins) - _ORIGINS_SHOWN} more" if len(origins) > _ORIGINS_SHOWN else ""
    return f", on {', '.join(origins[:_ORIGINS_SHOWN])}{more}" if origins else ""


def describe_skip(record: Record) -> str:
    return f"Step {record['step']} was not applied: {record['skipped']}{_on(record.get('origins', []))}."


@torch.no_grad()
def evaluate(objective: Objective[Any], steps: Iterable[Step], autocast: Autocast) -> Record:
    totals, blamed = _Totals(), []
    with evaluating(objective.model), autocast():
        for step in steps:
            totals.add_metrics(step.metrics)
            for work in objective.passes(step.micro_batches):
                totals.tokens += work.tokens
                if work.count:
                    totals.add(work, loss := objective.loss(work.data))
                    blamed += _not_finite(work.origins, loss.by_origin)
    if (blamed := _of_all_ranks(blamed)) and ranks.is_first():
        log.warning(f"The held-out loss is not finite{_on(blamed)}.")
    return {f"eval_{name}": value for name, value in totals.means().items()}
