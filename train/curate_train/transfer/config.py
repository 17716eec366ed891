"""The settings of a fine-tuning on labelled rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from curate.settings import as_names, check_choice, check_columns, check_flags, check_number, refuse
from curate_train.loop.config import LoopConfig

LossName = Literal["cross_entropy", "binary_cross_entropy", "mse"]


@dataclass(frozen=True, kw_only=True)
class FineTuneConfiguration(LoopConfig):
    """Transfer learning.

    Args:
        loss: cross_entropy for one class a row, binary_cross_entropy for any number of them, or mse for regression.
        label_column: The column, or the key of a dict, that holds the labels.
        text_column: What is tokenised where rows have no input_ids: a column, or two for a pair of texts.
        max_seq_length: The most tokens in a row. By default, what the model has positions for.
        truncate: Whether a longer text is cut to that length. Otherwise it is an error.
    """

    loss: LossName = "cross_entropy"
    label_column: str = "label"
    text_column: str | Sequence[str] = "text"
    max_seq_length: int | None = None
    truncate: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "loss", get_args(LossName))
        if not isinstance(self.label_column, str):
            refuse(self, "label_column", "a column name")
        check_columns(self, "text_column")
        if len(as_names(self.text_column)) not in (1, 2):
            refuse(self, "text_column", "one column name, or two")
        check_number(self, "max_seq_length", low=1, whole=True, optional=True)
        check_flags(self, "truncate")
