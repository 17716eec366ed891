"""Finding a sequence that is too long before training starts, and not hours into it."""

from itertools import accumulate

import pyarrow.compute as pc

from curate.schema import is_list
from curate_train.data.catalog import Catalog
from curate_train.data.measures import TOKENS
from curate_train.data.sequences import IDS, SEQ_LENS, sequences_of

# Of each source. More would hold up the start of a run that may use only a part of it.
_CHECKED_BYTES = 1 << 30


def check_lengths(catalog: Catalog, limit: int | None) -> None:
    if limit is None:
        return
    for split in (shelf.split for shelf in catalog.shelves):
        if IDS not in split.schema.names or not is_list(split.schema.field(IDS).type):
            continue  # The first step says what is wrong with such rows.
        columns = TOKENS.columns(split.schema, split.name)
        for block, before in zip(split.blocks, accumulate((b.size for b in split.blocks), initial=0), strict=False):
            if before > _CHECKED_BYTES:
                break
            rows = block.read(columns)
            lengths = pc.list_flatten(rows[SEQ_LENS]) if columns == [SEQ_LENS] else pc.list_value_length(rows[IDS])
            if (pc.max(lengths).as_py() or 0) > limit:
                sequences_of(block.read(None), limit)
