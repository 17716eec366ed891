"""Rollouts as a source of steps. A round samples on one step's prompts, and then gives one update or several."""

import copy
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from curate.buffers import to_numpy
from curate.errors import CurateError
from curate_train.data.feed import Feed, Step
from curate_train.rollouts import experience
from curate_train.rollouts.explorer import Explorer, Group, metrics_of
from curate_train.rollouts.interface import Sampling

# Each kind of draw has seeds of its own.
_TRAINING, _REFILL, _EVALUATION, _ORDER = range(4)
# From a round's table, and whether it serves several updates, to one with all that the loss needs.
Prepare = Callable[[pa.RecordBatch, bool], pa.RecordBatch]


class Refills(NamedTuple):
    """Dynamic sampling: groups of equal rewards make way for others, from `prompts`, at most `tries` times a round."""

    prompts: Feed
    tries: int
    temperature: float


@dataclass(frozen=True, kw_only=True)
class RoundPlan:
    """A round is gone through `passes` times, in updates of at most `mini_batch_size` groups."""

    sampling: Sampling
    passes: int
    mini_batch_size: int | None
    examples_every: int | None
    max_failed_rounds: int

    def parts(self, prompts: int) -> int:
        return -(-prompts // (self.mini_batch_size or prompts or 1))


class Rounds:
    def __init__(
        self, prompts: Feed, explorer: Explorer, plan: RoundPlan, prepare: Prepare, refills: Refills | None = None
    ) -> None:
        explorer.check(prompts.schema)
        self.fingerprint = prompts.fingerprint
        self._prompts, self._explorer, self._plan, self._prepare = prompts, explorer, plan, prepare
        self._refills, self._seed = refills, prompts.layout.seed
        self._counts = {"rounds": 0, "failed_rounds": 0}
        # The round that is under way, if it has updates left.
        self._round: dict[str, Any] | None = None

    def _parts(self, epoch: int, is_last: bool) -> int:
        whole = self._prompts.layout.step_rows
        return self._plan.parts((self._prompts.order.total(epoch) - 1) % whole + 1 if is_last else whole)

    def total_steps(self, num_epochs: int) -> int:
        return self._plan.passes * sum(
            (self._prompts.steps_in(epoch) - 1) * self._parts(epoch, False) + self._parts(epoch, True)
            for epoch in range(num_epochs)
        )

    def steps(self) -> Generator[Step, None, None]:
        with ExitStack() as stack:
            prompts = stack.enter_context(closing(self._prompts.steps()))
            spare = self._refills and stack.enter_context(closing(self._refills.prompts.steps()))
            while True:
                notes = self._begin_round(next(prompts), spare) if self._round is None else {}
                yield replace(self._next_update(), notes=notes)

    def _begin_round(self, step: Step, spare: Iterator[Step] | None) -> dict[str, Any]:
        plan, number = self._plan, self._counts["rounds"]
        groups = self._explorer.explore(step.micro_batches, plan.sampling, (self._seed, _TRAINING, number, 0))
        # The figures are of the first draw, as dynamic sampling would hide both the best and the worst prompts.
        metrics = metrics_of(groups)
        notes: dict[str, Any] = {"failed_rewards": int(metrics["failed_share"][0])}
        self._check_rewards(groups)
        if plan.examples_every and number % plan.examples_every == 0:
            notes["examples"] = [self._explorer.example(group) for group in groups[:2]]
        if spare is not None:
            groups = self._refilled(groups, spare, notes)
        parts, rows = self._parts(step.epoch, step.ends_epoch), experience.tabulate(groups)
        if len(rows):
            rows = self._prepare(rows, parts * plan.passes > 1)
        facts = {"epoch": step.epoch, "ends_epoch": step.ends_epoch, "parts": parts, "metrics": metrics}
        self._round = facts | {"rows": rows, "done": 0}
        self._counts["rounds"] += 1
        return notes

    def _check_rewards(self, groups: list[Group]) -> None:
        failed = not any(group.rewards for group in groups)
        self._counts["failed_rounds"] = rounds = self._counts["failed_rounds"] + 1 if failed else 0
        if rounds > self._plan.max_failed_rounds:
            raise CurateError(
                f"No completion got a reward in {rounds} rounds in a row, which is more than max_skipped_steps. On "
                f"{groups[0].origin}, {groups[0].scores[0].failure}."
            )

    def _refilled(self, groups: list[Group], spare: Iterator[Step], notes: dict[str, Any]) -> list[Group]:
        assert self._refills is not None
        sampling = replace(self._plan.sampling, temperature=self._refills.temperature)
        kept, tries = _telling(groups), 0
        while len(kept) < len(groups) and tries < self._refills.tries:
            tries += 1
            entropy = (self._seed, _REFILL, self._counts["rounds"], tries, 0)
            more = self._explorer.explore(next(spare).micro_batches, sampling, entropy)
            notes["failed_rewards"] += int(metrics_of(more)["failed_share"][0])
            kept = [*kept, *_telling(more)][: len(groups)]
        notes |= {"refills": tries, "groups": len(kept)}
        return kept

    def _next_update(self) -> Step:
        current = self._round
        assert current is not None
        rows, (turn, part) = current["rows"], divmod(current["done"], current["parts"])
        order = np.random.default_rng([self._seed, _ORDER, self._counts["rounds"], turn])
        groups = (
            order.permutation(np.unique(to_numpy(rows.column(experience.GROUP)))) if len(rows) else np.zeros(0, int)
        )
        if not current["done"] and experience.OLD_LOGPROBS in rows.schema.names:
            # The policy is still the one that sampled, so its ratio is 1, and not 1 give or take BF16's rounding.
            rows = rows.drop_columns(experience.OLD_LOGPROBS)
        chosen = np.array_split(groups, current["parts"])[part]
        micro_batches = experience.share(rows, self._prompts.layout.batch_size, chosen) if len(chosen) else []
        current["done"] += 1
        if is_last := current["done"] == current["parts"] * self._plan.passes:
            self._round = None
        return Step(current["epoch"], current["ends_epoch"] and is_last, micro_batches, current["metrics"])

    def first_epoch(self) -> Generator[Step, None, None]:
        """An evaluation samples and rewards, with the same seeds each time, and computes no loss."""
        seen = 0
        with closing(self._prompts.first_epoch()) as steps:
            for step in steps:
                groups = self._explorer.explore(
                    step.micro_batches, self._plan.sampling, (self._seed, _EVALUATION, seen)
                )
                seen += len(groups)
                yield Step(step.epoch, step.ends_epoch, [], metrics_of(groups))

    def state_dict(self) -> dict[str, Any]:
        return {
            "prompts": self._prompts.state_dict(),
            "refills": self._refills and self._refills.prompts.state_dict(),
            "counts": dict(self._counts),
            "round": self._round and self._round | {"rows": experience.to_tensor(self._round["rows"])},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._prompts.load_state_dict(state["prompts"])
        if self._refills is not None:
            self._refills.prompts.load_state_dict(state["refills"])
        self._counts, self._round = dict(state["counts"]), copy.copy(state["round"])
        if self._round is not None:
            self._round["rows"] = experience.from_tensor(self._round["rows"])


def _telling(groups: list[Group]) -> list[Group]:
    return [group for group in groups if len(set(group.rewards)) > 1]
