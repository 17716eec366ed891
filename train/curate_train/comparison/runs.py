"""One run of a comparison: train, evaluate, and keep the figures under a hash of all that decides them."""

import hashlib
import json
import math
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from torch import nn

from curate import __version__
from curate.errors import CurateError
from curate_train.comparison.budget import BudgetedSteps, rows_of
from curate_train.comparison.folders import HeldOut
from curate_train.comparison.plan import Plan
from curate_train.data.batches import PaddingFreeBatch
from curate_train.data.feed import open_feed
from curate_train.loop.callbacks import Record
from curate_train.loop.run import Loop
from curate_train.models.parts import transformer_of
from curate_train.models.tokenizer import check_vocabulary
from curate_train.models.weights import sample_digest
from curate_train.objectives.next_token import NextToken
from curate_train.objectives.objective import Loss
from curate_train.reporting.jsonl import MetricsFile
from curate_train.reporting.progress import progress_display
from curate_train.trainers.sft import SFTConfig

_EVALUATED_AT_ONCE = 4


class Runs:
    """`build` gives a seed's model. `settings` is JSON for whatever else changes a run.

    A record has `losses`: for each held-out set's digest, the summed loss of each of its rows. So it does not depend
    on the other side, and serves in another comparison too.
    """

    def __init__(
        self, plan: Plan, config: SFTConfig, build: Callable[[int], nn.Module], settings: Mapping[str, Any], out: Path
    ) -> None:
        self._plan, self._config, self._build, self._out = plan, config, build, out
        self._shared = [__version__, settings, sorted({each.digest for each in plan.sets})]

    def untrained(self) -> Record:
        """This comes first: it checks the model, whose weights and settings then are a part of every run's key."""
        model = self._build(0)
        check_vocabulary(model, self._plan.sides["a"].folder, self._plan.facts)
        self._shared += [sample_digest(model.parameters()), _configuration(model)]
        return self._kept("Before training", [], lambda _: {"losses": self._losses(model, "before training")})

    def trained(self, side: str, seed: int) -> Record:
        plan, label = self._plan, f"{side.upper()}, seed {seed}"

        def train(folder: Path) -> Record:
            model, config = self._build(seed), replace(self._config, seed=seed)
            start, steps = sample_digest(model.parameters()), BudgetedSteps(plan.sides[side].folder, plan.budget, seed)
            objective = NextToken(model, config.max_seq_length, config.pass_tokens)
            callbacks = [MetricsFile(folder), *([progress_display()] if config.progress else [])]
            history = Loop(objective, config, None).train(steps, callbacks, None).history
            return {
                "start": start,
                **{name: sum(record[name] for record in history) for name in ("tokens", "targets")},
                "steps": len(history),
                "skipped_steps": sum("skipped" in record for record in history),
                "losses": self._losses(model, f"of {label}"),
            }

        return self._kept(label, [plan.sides[side].digest, seed, asdict(plan.budget)], train)

    def _kept(self, label: str, own: list[Any], make: Callable[[Path], Record]) -> Record:
        key = hashlib.sha256(json.dumps([self._shared, own], sort_keys=True).encode()).hexdigest()[:16]
        path, record = self._out / "runs" / key / "run.json", None
        with suppress(OSError, ValueError):
            record = json.loads(path.read_bytes())
        if self._config.progress:
            print(f"{label}{': done earlier' if record else ''}", file=sys.stderr, flush=True)
        if not record:
            write_json(path, record := make(path.parent))
        return {**record, "folder": f"runs/{key}"}

    def _losses(self, model: nn.Module, when: str) -> dict[str, list[float]]:
        losses = {}
        for held_out in {each.digest: each for each in self._plan.sets}.values():
            objective = _ByRow(model, self._config, held_out)
            feed = open_feed(pa.table(rows_of(held_out.samples)), batch_size=_EVALUATED_AT_ONCE, shuffle=False)
            figures = Loop(objective, self._config, feed).evaluate()
            if not math.isfinite(figures["eval_loss"]):
                raise CurateError(f"The loss {when} on {held_out.name} is not finite. Lower the learning rate.")
            losses[held_out.digest] = objective.sums.tolist()
        return losses


def _configuration(model: nn.Module) -> list[Any]:
    """A folder's `config.json` or `adapter_config.json` may have been edited, under the same name."""
    adapters = {name: repr(config) for name, config in getattr(model, "peft_config", {}).items()}
    return [transformer_of(model).config.to_json_string(), adapters]


class _ByRow(NextToken):
    """Keeps each row's loss, where the loop gives only their mean."""

    def __init__(self, model: nn.Module, config: SFTConfig, held_out: HeldOut) -> None:
        super().__init__(model, config.max_seq_length, config.pass_tokens)
        self._held_out, self.sums = held_out, np.zeros(len(held_out.targets))

    def loss(self, data: PaddingFreeBatch) -> Loss:
        loss = super().loss(data)
        np.add.at(self.sums, [self._held_out.rows[origin] for origin in data.origins], loss.by_origin.tolist())
        return loss


def write_json(path: Path, value: Any) -> None:
    """Whole or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps(value, indent=1, allow_nan=False) + "\n", encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        raise CurateError(f"{path} could not be written ({error}). Finished runs are kept.") from error
