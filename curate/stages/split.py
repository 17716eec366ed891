"""Train, validation and test splits that keep the share of every class."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import pyarrow as pa

from curate.buffers import to_arrow
from curate.deciders.quotas import COPY
from curate.deciders.shares import CLASS, GROUP, PLACE, shared_out
from curate.engine.corpus import Corpus, Verdicts
from curate.engine.shuffle import table_of
from curate.errors import SchemaError, SettingError
from curate.ledger import Ledger
from curate.row_keys import hash_columns, hash_origins
from curate.schema import LINE, SPLIT, is_list, require_columns, with_column
from curate.settings import as_names, check_columns, check_number
from curate.stage import CorpusStage

_NAMES = ["train", "validation", "test"]


@dataclass(frozen=True)
class StratifiedSplitter(CorpusStage):
    """Name each row's split in `_split`, giving every class of the `by` columns its share to within one row.

    Every class has a row in train. Rows that agree in the `group_by` columns stay together, and shares then hold to
    within one group. The choice follows from `seed`, and from each row's file name and line or its group's values.
    """

    by: str | Sequence[str] | None = None
    _: KW_ONLY
    train: float = 0.8
    validation: float = 0.1
    test: float = 0.1
    seed: int = 42
    group_by: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        check_columns(self, "by", "group_by")
        check_number(self, *_NAMES, high=1)
        check_number(self, "seed", high=2**64 - 1, whole=True)
        if not math.isclose(self.train + self.validation + self.test, 1, abs_tol=1e-6):
            raise SettingError(
                "StratifiedSplitter: train, validation and test must sum to 1, "
                f"not {self.train} + {self.validation} + {self.test}."
            )
        if self.by is not None and self.group_by is not None and set(as_names(self.group_by)) <= set(as_names(self.by)):
            raise SettingError(
                "StratifiedSplitter: with group_by among the columns of by, each class is one group and goes to train. "
                "To hold out whole classes, pass group_by alone."
            )

    @property
    def runs_python(self) -> bool:
        return False

    def check(self, schema: pa.Schema) -> None:
        if is_list(schema.field(LINE).type):
            raise SchemaError("StratifiedSplitter cannot split packs. Put it before SequencePacker.")
        if COPY in schema.names and self.group_by is None:
            raise SchemaError(
                f"StratifiedSplitter would put copies of one row in different splits: the column {COPY!r} shows that "
                "the rows were oversampled. Put it before ClassBalancer, or name what the copies share as group_by."
            )
        require_columns(self, schema, [*as_names(self.by), *as_names(self.group_by)])

    def keys(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        classes, groups = hash_columns(batch, self.by), hash_columns(batch, self.group_by)
        return table_of(**{CLASS: classes, GROUP: groups, PLACE: hash_origins(batch)})

    def decide(self, corpus: Corpus) -> Verdicts:
        shares = np.array([self.train, self.validation, self.test], float)
        return shared_out(corpus, shares / shares.sum(), self.seed)

    def apply(self, batch: pa.RecordBatch, verdicts: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        return with_column(batch, SPLIT, to_arrow(_NAMES).take(verdicts.column(SPLIT)))
