"""The public loaders. Each takes what a trainer does as its data, other loaders included."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import StrEnum
from numbers import Real
from typing import Any, Literal

from curate.errors import InputError, SettingError
from curate.settings import check_choice, check_enum, check_number, refuse
from curate.stage import CorpusStage, Stage
from curate.stages.bucket import LengthBucketer
from curate_train.data.curriculum import Graded, opening_steps
from curate_train.data.iteration import Batches
from curate_train.data.measures import TOKENS, Difficulty, Measure, Scored
from curate_train.data.mixing import Mixed
from curate_train.data.orders import Bucketed, Chained, Order
from curate_train.data.plan import Plan, has_split, order_of, within


@dataclass(frozen=True, eq=False)
class Loader(Batches):
    """Each row once in an epoch, shuffled anew for each. A loop over it gives `PaddingFreeBatch`es.

    The keywords are those of every loader. None leaves one to an outer loader or to the trainer.

    Args:
        data: An output folder, a Pipeline, a `datasets.Dataset`, an Arrow table, a list of dicts or another loader.
        batch_size: Rows or packs in one batch on one rank.
        seed: With the epoch, it decides the shuffle.
        shuffle: False keeps the stored order.
        split: The split to read. By default, train.
        rank: Which share of each step this process takes. By default, its rank in torch.distributed.
        world_size: How many shares there are. Give it with rank.
    """

    data: Any = field(repr=False)

    def _inner(self) -> list[Any]:
        return [self.data]

    def _order(self, plan: Plan) -> Order:
        return order_of(self.data, plan)


@dataclass(frozen=True, eq=False)
class WeightedDataMixer(Batches):
    """Several sources, each with its share of the rows or tokens: `{"code": (data, 0.3), "web": (data, 0.7)}`.

    `when_exhausted` says what follows a source's last row. With "repeat" it starts again, and the epoch ends when
    every source has been through. With "stop" the epoch ends. With "drain" the other sources go on without it.
    `epoch_of` names one source instead, of which an epoch is one pass. The others repeat, or go on in the next epoch.
    """

    sources: Mapping[str, tuple[Any, float]] = field(repr=False)
    _: KW_ONLY
    by: Literal["rows", "tokens"] = "rows"
    when_exhausted: Literal["repeat", "stop", "drain"] = "repeat"
    epoch_of: str | None = None

    def __post_init__(self) -> None:
        pairs = self.sources.values() if isinstance(self.sources, Mapping) else ()
        if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise SettingError('WeightedDataMixer takes names with data and weights, as in {"code": ("out", 0.3)}.')
        object.__setattr__(self, "sources", {name: tuple(pair) for name, pair in self.sources.items()})
        for name, (_, weight) in self.sources.items():
            if not isinstance(weight, Real) or isinstance(weight, bool) or not 0 <= float(weight) < math.inf:
                raise SettingError(f"WeightedDataMixer: {name!r} needs a weight of at least 0, not {weight!r:.60}.")
        if not any(weight for _, weight in pairs):
            raise SettingError("WeightedDataMixer: every weight is 0. Give at least one source a share.")
        check_choice(self, "by", ("rows", "tokens"))
        check_choice(self, "when_exhausted", ("repeat", "stop", "drain"))
        if self.epoch_of is not None:
            check_choice(self, "epoch_of", [name for name, (_, weight) in self.sources.items() if weight])
            if self.when_exhausted != "repeat":
                refuse(self, "when_exhausted", "left out when epoch_of says where an epoch ends")
        _check_no_buckets(self)
        super().__post_init__()

    def _inner(self) -> list[Any]:
        return [data for data, _ in self.sources.values()]

    def _order(self, plan: Plan) -> Order:
        total = math.fsum(weight for _, weight in self.sources.values())
        orders: list[Order] = []
        shares, leader = [], None
        for name, (data, weight) in self.sources.items():
            if has_split(data, plan.split) if plan.held_out else weight:
                shares.append(float(f"{weight / total:.12g}"))  # So that 3 to 7 is the mix that 0.3 to 0.7 is.
                leader = len(orders) if name == self.epoch_of else leader
                path = f"{plan.name}/{name}" if plan.name else str(name)
                orders.append(order_of(data, replace(plan, name=path, step_rows=plan.step_rows * shares[-1])))
        if not orders:
            raise InputError(f"None of the sources {', '.join(self.sources)} has rows in the split {plan.split!r}.")
        return Chained(orders) if plan.held_out else Mixed(orders, shares, self.by, self.when_exhausted, leader)


class CurriculumSchedule(StrEnum):
    """How the share of open rows grows: by equal amounts, by equal factors, or in a few jumps."""

    LINEAR = "linear"
    EXPONENTIAL = "exponential"
    STEP = "step"


@dataclass(frozen=True, eq=False)
class CurriculumIterator(Batches):
    """Easy rows first. The share that may come grows from `start_share` to all over `num_warmup_steps`.

    `difficulty` is a column, "length", or a stage such as `PerplexityDifficultyScorer()`; higher is harder. The share
    grows by equal amounts, by equal factors, or in `num_jumps` equal jumps (3 by default).
    """

    data: Any = field(repr=False)
    difficulty: str | Stage = "difficulty"
    schedule: CurriculumSchedule | str = CurriculumSchedule.LINEAR
    num_warmup_steps: int = 1000
    _: KW_ONLY
    start_share: float = 0.1
    num_jumps: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.difficulty, str | Stage) or isinstance(self.difficulty, CorpusStage):
            refuse(self, "difficulty", "a column name, 'length', or a scorer such as LengthDifficultyScorer()")
        check_enum(self, "schedule", CurriculumSchedule)
        check_number(self, "num_warmup_steps", low=1, high=10**12, whole=True)
        check_number(self, "start_share", low=0.01, high=0.99)
        check_number(self, "num_jumps", low=1, whole=True, optional=True)
        if self.num_jumps is not None and self.schedule != "step":
            refuse(self, "num_jumps", "None unless schedule is 'step'")
        _check_no_buckets(self)
        super().__post_init__()

    def _inner(self) -> list[Any]:
        return [self.data]

    def _order(self, plan: Plan) -> Order:
        inner = order_of(self.data, plan)
        if plan.held_out:
            return inner
        opening = opening_steps(self.schedule, self.num_warmup_steps, self.start_share, self.num_jumps or 3)
        return Graded(inner, self._measure(), opening, plan.step_rows)

    def _measure(self) -> Measure:
        if isinstance(self.difficulty, Stage):
            return Scored(self.difficulty, getattr(self.difficulty, "column", None) or "difficulty")
        return TOKENS if self.difficulty == "length" else Difficulty(self.difficulty)


@dataclass(frozen=True, eq=False, init=False)
class LengthBucketingIterator(Batches):
    """Batches of rows of like length. It also takes the keywords of `Loader`.

    An epoch ends with a short batch for each bucket that has rows left.

    Args:
        data: What `Loader` takes.
        boundaries: Rising token counts. A row's bucket is the first that it fits in, or one beyond the last.
        batch_size: Rows in one batch on one rank.
    """

    data: Any = field(repr=False)
    boundaries: Sequence[int]

    # Written out, because a dataclass would put the inherited batch_size before data.
    def __init__(
        self,
        data: Any,
        boundaries: Sequence[int] = (128, 256, 512, 1024, 2048),
        batch_size: int | None = None,
        *,
        seed: int | None = None,
        shuffle: bool | None = None,
        split: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        vars(self).update(data=data, boundaries=boundaries)
        try:
            vars(self)["boundaries"] = LengthBucketer(boundaries).boundaries
        except SettingError:
            refuse(self, "boundaries", "a rising list of token counts, such as [128, 256, 512]")
        _check_no_buckets(self)
        super().__init__(
            batch_size=batch_size, seed=seed, shuffle=shuffle, split=split, rank=rank, world_size=world_size
        )

    def _inner(self) -> list[Any]:
        return [self.data]

    def _order(self, plan: Plan) -> Order:
        return Bucketed(order_of(self.data, plan), self.boundaries, int(plan.batch_size))


def _check_no_buckets(loader: Batches) -> None:
    if any(isinstance(item, LengthBucketingIterator) for inner in loader._inner() for item in within(inner)):
        raise SettingError(
            f"{type(loader).__name__} would break up the batches of the LengthBucketingIterator inside it. "
            "Put the buckets on the outside."
        )
