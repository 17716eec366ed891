"""Training a reward model on preference pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from curate.errors import SettingError
from curate.settings import check_number
from curate_train.forward.scores import Scorer
from curate_train.loop.callbacks import Callback
from curate_train.loop.optimizer import OptimizerFactory
from curate_train.models.scoring import give_scalar_head
from curate_train.objectives.ranking import Ranking
from curate_train.trainers.preference import PreferenceConfig
from curate_train.trainers.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class RewardModelConfig(PreferenceConfig):
    """A reward model, by the Bradley-Terry loss.

    Args:
        learning_rate: The peak learning rate. This suits adapters; full fine-tuning wants about a tenth.
        center_rewards_coeff: The weight of (chosen + rejected)², which keeps the scores around 0. 0.01 is usual.
    """

    learning_rate: float = 2e-4
    center_rewards_coeff: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "center_rewards_coeff")


class RewardModelTrainer(Trainer[RewardModelConfig]):
    """Trains a model with a scalar head on `prompt_ids`, `chosen_ids` and `rejected_ids`.

    A causal language model is turned into one in place: its output head makes way for a new one.
    """

    config_type = RewardModelConfig

    def __init__(
        self,
        model: nn.Module,
        config: RewardModelConfig | None = None,
        *,
        tokenizer: Any = None,
        callbacks: Sequence[Callback] = (),
        optimizer: OptimizerFactory | None = None,
    ) -> None:
        super().__init__(model, config, tokenizer=tokenizer, callbacks=callbacks, optimizer=optimizer)
        give_scalar_head(model)
        if (outputs := Scorer(model).outputs) != 1:
            raise SettingError(f"A reward model has one output, and this one {outputs}. Load it with num_labels=1.")

    def _objective(self) -> Ranking:
        return Ranking(self.model, self.config.center_rewards_coeff, **self.config._for_objective())
