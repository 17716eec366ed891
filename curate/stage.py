"""What a step of a pipeline is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from curate.ledger import Ledger
from curate.settings import as_names

if TYPE_CHECKING:
    from curate.engine.corpus import Corpus, Verdicts
    from curate.engine.decide import Decision

ROW, GROUP = "_row", "_group"


class Stage(ABC):
    """A step from batches to batches. Subclass it as a frozen dataclass whose fields are the settings.

    What happens to a row must not depend on the others in its batch. Keep anything costly to load in a
    `functools.cached_property`: it is loaded once for each run and worker, and never pickled.
    """

    @abstractmethod
    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        """Return the rows that go on, still with `_source` and `_line`. Remove rows with `ledger.drop`.

        The batch is never empty. A column that was in the sample may be absent from it, or of another type.
        """

    def check(self, schema: pa.Schema) -> None:  # noqa: B027
        """Raise a `CurateError` if rows like these will not do. Called on a sample, before any work."""

    def facts(self) -> dict[str, Any]:
        """JSON data on whatever shapes the result besides settings and code, such as the hash of a file it loads.

        It goes into the manifest and the keys of tasks.
        """
        return {}

    @property
    def runs_python(self) -> bool:
        """Whether `process` mostly holds the interpreter lock. If no stage does, workers can be threads."""
        return True

    @property
    def wants_gpu(self) -> bool:
        """Whether `process`, `keys` or the scrubber would use a GPU. On a cluster, their tasks then ask for one."""
        return False

    @property
    def is_costly(self) -> bool:
        """Whether a row costs money or seconds. If so, the check tries few, and `ledger.memo` can keep each result.

        `with ledger.memo.entry(key) as entry:` gives the dicts that were kept as `entry.records`, and `entry.add` keeps
        one more, of JSON data. `key` is the `hexdigest()` of all that shapes the result, the stage's settings too.
        """
        return False

    def scrubber(self) -> Callable[[pa.Array], pa.Array] | None:
        """For a stage that redacts: a function that masks the same values in any strings.

        A run then passes the details of drops and the report's samples through it, and keeps no unredacted work.
        """
        return None

    def benchmark_text(self, detail: dict[str, Any]) -> str | None:
        """For a stage that finds leaks: the text that the drop with this detail matched, for the report."""
        return None

    def __call__(self, data: Any) -> Any:
        """Apply this stage to a list, an Arrow table, a polars frame or a `datasets.Dataset`, and return the same."""
        from curate.pipeline import Pipeline

        return Pipeline(data, [self]).collect()

    def __getstate__(self) -> dict[str, Any]:
        loaded = {name for name in self.__dict__ if isinstance(getattr(type(self), name, None), cached_property)}
        return {name: value for name, value in self.__dict__.items() if name not in loaded}


class CorpusStage(Stage):
    """A step that must see every row before it can decide on any.

    The first pass runs `process` and then `keys` on each batch. `decide` sees only the keys. The second pass runs
    `apply` on the rows, which have waited on disk.
    """

    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        return batch

    @abstractmethod
    def keys(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """One small row for each row of the batch."""

    @abstractmethod
    def decide(self, corpus: "Corpus") -> "pa.RecordBatch | Verdicts":
        """Verdicts on all rows or some, each with the row's number in the corpus as `_row`, ascending.

        With a `_group` column, which must then cover all rows, `apply` gets each group whole, in the groups' order.
        `corpus.keys.read()` gives all keys at once; `curate.engine.corpus` has the means to decide in bounded memory.
        """

    @abstractmethod
    def apply(self, batch: pa.RecordBatch, verdicts: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        """Carry out the verdicts on these rows. Here `_row` counts from the start of the batch."""

    @property
    def applies_on_gpu(self) -> bool:
        """As `wants_gpu`, for `apply`."""
        return False

    @property
    def class_columns(self) -> tuple[str, ...]:
        """Those whose classes the report counts, split by split, after this stage. By default its setting `by`."""
        by = getattr(self, "by", None)
        return as_names(by) if isinstance(by, str | list | tuple) else ()

    def conclude(self, decision: "Decision") -> None:
        """Called when all rows have passed all stages, to save what outlives the run."""
