"""From data or nested loaders to an order. A loader's own settings hold for all that is inside it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from curate.errors import SettingError
from curate.io.parts import DEFAULT_SPLIT
from curate.settings import check_choice, check_number, refuse
from curate_train.data.catalog import Catalog
from curate_train.data.orders import Order, Stored
from curate_train.data.splits import open_split, split_names

_INHERITED = ("split", "seed", "shuffle")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a loader hands to those inside it."""

    split: str
    seed: int
    shuffle: bool
    batch_size: int
    step_rows: float  # Of this data, in one optimizer step over all ranks.
    held_out: bool  # Another split is asked for from outside: it gets each row once, with no weights or curriculum.
    name: str = ""
    catalog: Catalog = field(default_factory=Catalog)
    reached: list["Plan"] = field(default_factory=list)  # As it was at each source.


@dataclass(frozen=True, kw_only=True, eq=False)
class Arrangement(ABC):
    """The settings of every loader. None leaves one to an outer loader or to the trainer."""

    batch_size: int | None = None
    seed: int | None = None
    shuffle: bool | None = None
    split: str | None = None
    rank: int | None = None
    world_size: int | None = None

    def __post_init__(self) -> None:
        check_number(self, "batch_size", "world_size", low=1, whole=True, optional=True)
        check_number(self, "seed", high=2**64 - 1, whole=True, optional=True)
        check_choice(self, "shuffle", (True, False, None))
        if not isinstance(self.split, str | None):
            refuse(self, "split", "the name of a split, or None")
        if (self.rank is None) != (self.world_size is None):
            raise SettingError(f"{type(self).__name__}: give both rank and world_size, or neither.")
        check_number(self, "rank", high=(self.world_size or 1) - 1, whole=True, optional=True)
        for name in ("batch_size", "rank", "world_size"):
            own_setting(self, name)

    @abstractmethod
    def _inner(self) -> list[Any]:
        """The data or loaders directly inside."""

    @abstractmethod
    def _order(self, plan: Plan) -> Order: ...


def within(data: Any) -> Iterator[Any]:
    """This, and all loaders and data inside it."""
    yield data
    for inner in data._inner() if isinstance(data, Arrangement) else ():
        yield from within(inner)


def own_setting(data: Any, name: str) -> int | None:
    """A setting that has one value for all the loaders that feed a batch."""
    values = {getattr(item, name) for item in within(data) if isinstance(item, Arrangement)} - {None}
    if len(values) > 1:
        raise SettingError(f"Nested loaders differ in {name}: {sorted(values)}. Set it on the outermost one only.")
    return int(values.pop()) if values else None


def has_split(data: Any, split: str) -> bool:
    """Whether that split has rows. To a trainer, a loader with a `split` of its own is all training data."""
    if not isinstance(data, Arrangement):
        return split in split_names(data)
    if data.split is not None and split not in (data.split, DEFAULT_SPLIT):
        return False
    return any(has_split(inner, data.split or split) for inner in data._inner())


def order_of(data: Any, plan: Plan) -> Order:
    if not isinstance(data, Arrangement):
        split = open_split(data, plan.split)
        plan.reached.append(plan)
        shelf = plan.catalog.add(split, plan.name or split.name)
        return Stored(plan.catalog, shelf, int(plan.seed) if plan.shuffle else None)
    kind = type(data).__name__
    own = {name: value for name in _INHERITED if (value := getattr(data, name)) is not None}
    if plan.held_out and data.split not in (None, plan.split):
        raise SettingError(f"The split {plan.split!r} is needed, but the {kind} has split={data.split!r}.")
    before = len(plan.reached)
    order = data._order(replace(plan, **own, held_out=plan.held_out and data.split is None))
    for name, value in own.items():
        if not plan.held_out and all(getattr(used, name) != value for used in plan.reached[before:]):
            raise SettingError(f"{kind}: {name}={value!r} would have no effect, as the loaders inside set their own.")
    return order
