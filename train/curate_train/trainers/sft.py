"""Supervised fine-tuning."""

from dataclasses import dataclass
from typing import Any

from curate.settings import check_number
from curate_train.data.feed import Feed
from curate_train.data.lengths import check_lengths
from curate_train.loop.config import LoopConfig
from curate_train.objectives.next_token import NextToken
from curate_train.trainers.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class SFTConfig(LoopConfig):
    """Supervised fine-tuning.

    Args:
        max_seq_length: A longer sequence is an error, and is never cut silently. A pack may be longer than this.
    """

    max_seq_length: int | None = 2048

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "max_seq_length", low=2, whole=True, optional=True)


class SFTTrainingPipeline(Trainer[SFTConfig]):
    """Trains every weight that requires a gradient to predict the data's targets.

    Every trainer takes these arguments.

    Args:
        model: A causal model of transformers: plain, a `PeftModel`, or wrapped by peft.
        config: The settings, of the class that `config_type` names. By default, that class's defaults.
        tokenizer: Takes the place of the model's own.
        callbacks: `Callback` objects.
        optimizer: Makes an optimizer from parameter groups, as the class `torch.optim.SGD` does. By default the config
            names one.
    """

    config_type = SFTConfig

    def _objective(self) -> NextToken:
        return NextToken(self.model, self.config.max_seq_length, self.config.pass_tokens)

    def _open(self, data: Any, training: bool, split: str | None = None) -> Feed:
        feed = super()._open(data, training, split)
        check_lengths(feed.order.catalog, self.config.max_seq_length)
        return feed
