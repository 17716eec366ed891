"""Learning from preferences with no sampling: DPO, KTO, ORPO and SimPO."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, TypeVar

import pyarrow as pa
from torch import Tensor, nn

from curate.errors import SettingError
from curate.settings import check_enum, check_flags, check_number, check_positive, refuse
from curate_train.data.feed import Feed
from curate_train.loop import ranks
from curate_train.loop.callbacks import Callback
from curate_train.loop.config import LoopConfig
from curate_train.loop.optimizer import OptimizerFactory
from curate_train.losses.preference import bradley_terry_loss, hinge_loss, ipo_loss
from curate_train.objectives.pairs import Comparison, OddsRatio
from curate_train.objectives.reference import Reference
from curate_train.objectives.unpaired import LABEL, Prospects, desirable_in
from curate_train.trainers.trainer import Trainer


class DPOLossType(StrEnum):
    """DPO's loss on the margin between two replies: the logistic one, IPO's squared one, or SLiC's hinge."""

    SIGMOID = "sigmoid"
    IPO = "ipo"
    HINGE = "hinge"


@dataclass(frozen=True, kw_only=True)
class PreferenceConfig(LoopConfig):
    """Learning from preferences.

    Args:
        learning_rate: The peak learning rate. This suits adapters; full fine-tuning wants about a tenth.
        num_epochs: Passes over the data, unless max_steps is given.
        max_seq_length: A prompt and reply that are longer together are an error, and are never cut silently.
        disable_dropout: Whether dropout is off, the adapters' too. Its noise would count as a preference.
    """

    learning_rate: float = 2e-5
    num_epochs: int = 1
    max_seq_length: int | None = 2048
    disable_dropout: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "max_seq_length", low=2, whole=True, optional=True)
        check_flags(self, "disable_dropout")

    def _for_objective(self) -> dict[str, Any]:
        return {"max_length": self.max_seq_length, "pass_tokens": self.pass_tokens, "dropout": not self.disable_dropout}


@dataclass(frozen=True, kw_only=True)
class DPOConfig(PreferenceConfig):
    """Direct preference optimisation.

    Args:
        beta: The higher, the nearer the policy stays to the reference.
        loss_type: sigmoid, ipo or hinge.
        label_smoothing: The share of pairs that are taken to be the wrong way round, for the sigmoid loss.
    """

    beta: float = 0.1
    loss_type: DPOLossType | str = DPOLossType.SIGMOID
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self, "beta")
        check_enum(self, "loss_type", DPOLossType)
        check_number(self, "label_smoothing")
        if self.label_smoothing >= 0.5:
            refuse(self, "label_smoothing", "below 0.5")
        if self.label_smoothing and self.loss_type != DPOLossType.SIGMOID:
            refuse(self, "label_smoothing", f"0 with the {self.loss_type} loss")


@dataclass(frozen=True, kw_only=True)
class KTOConfig(PreferenceConfig):
    """Kahneman-Tversky optimisation, on single replies with a label.

    Args:
        beta: The higher, the nearer the policy stays to the reference.
        desirability_threshold: A label that is a number counts as desirable from this on.
        desirability_weight: The weight of desirable replies.
        undesirability_weight: The weight of the others. Raise that of the rarer kind until the two about balance.
    """

    beta: float = 0.1
    desirability_threshold: float = 0.5
    desirability_weight: float = 1.0
    undesirability_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self, "beta")
        check_number(self, "desirability_threshold", low=-float("inf"))
        check_number(self, "desirability_weight", "undesirability_weight")


@dataclass(frozen=True, kw_only=True)
class ORPOConfig(PreferenceConfig):
    """Odds ratio preference optimisation: fine-tuning on the chosen replies and a preference loss in one.

    Args:
        lambda_: The weight of the loss on the odds.
        prompt_loss: Whether the cross-entropy covers the prompt too, as in TRL, or only the chosen reply.
    """

    lambda_: float = 0.1
    prompt_loss: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self, "lambda_")
        check_flags(self, "prompt_loss")


@dataclass(frozen=True, kw_only=True)
class SimPOConfig(PreferenceConfig):
    """Simple preference optimisation, which needs no reference.

    Args:
        beta: A reply's reward is this times its log-probability.
        gamma: The margin by which the chosen reply's reward should lead.
        length_normalize: Whether that log-probability is a mean over the tokens, or their sum.
    """

    beta: float = 2.5
    gamma: float = 1.4
    length_normalize: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self, "beta")
        check_number(self, "gamma")
        check_flags(self, "length_normalize")


Config = TypeVar("Config", bound=PreferenceConfig)


class _Anchored(Trainer[Config]):
    def __init__(
        self,
        model: nn.Module,
        config: Config | None = None,
        *,
        reference: nn.Module | None = None,
        tokenizer: Any = None,
        callbacks: Sequence[Callback] = (),
        optimizer: OptimizerFactory | None = None,
    ) -> None:
        super().__init__(model, config, tokenizer=tokenizer, callbacks=callbacks, optimizer=optimizer)
        self._reference = Reference(model, reference, self.config.fuse_layers)


class DPOTrainer(_Anchored[DPOConfig]):
    """Trains on `prompt_ids`, `chosen_ids` and `rejected_ids`. `reference` is by default the model as it starts."""

    config_type = DPOConfig

    def _objective(self) -> Comparison:
        return Comparison(self.model, self._loss, self._reference, **self.config._for_objective())

    def _loss(self, log_ratios: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        config, rewards = self.config, self.config.beta * log_ratios
        if config.loss_type == DPOLossType.IPO:
            return ipo_loss(log_ratios / lengths, config.beta), rewards / lengths
        if config.loss_type == DPOLossType.HINGE:
            return hinge_loss(rewards), rewards
        return bradley_terry_loss(rewards, config.label_smoothing), rewards


class KTOTrainer(_Anchored[KTOConfig]):
    """Trains on `prompt_ids`, `completion_ids` and `label`. `reference` is by default the model as it starts."""

    config_type = KTOConfig

    def _open(self, data: Any, training: bool, split: str | None = None) -> Feed:
        feed = super()._open(data, training, split)
        if training and LABEL in feed.schema.names:
            self._check_labels(feed)
        return feed

    def _check_labels(self, feed: Feed) -> None:
        """Scores on another scale than was assumed come out as one class."""
        config, kinds = self.config, set()
        is_flag = pa.types.is_boolean(feed.schema.field(LABEL).type)
        if is_flag and config.desirability_threshold != KTOConfig.desirability_threshold:
            refuse(config, "desirability_threshold", "left out, as the labels are true and false")
        for rows in feed.order.catalog.columns([LABEL]):
            kinds.update(desirable_in(rows, config.desirability_threshold).unique().tolist())
        absent = "undesirability_weight" if kinds == {True} else "desirability_weight"
        if len(kinds) == 1 and getattr(config, absent):
            raise SettingError(
                f"KTOTrainer: {'every' if kinds == {True} else 'no'} row is desirable. If the labels are scores, "
                f"curate without the formatter, and set desirability_threshold. If it is meant, set {absent}=0."
            )

    def _objective(self) -> Prospects:
        config = self.config
        if config.batch_size * config.gradient_accumulation_steps * ranks.world_size(config.tensor_parallel) < 2:
            raise SettingError(
                "KTO pairs each prompt with another row's reply, so a step needs at least two rows. Raise batch_size "
                "or gradient_accumulation_steps."
            )
        weights = config.desirability_weight, config.undesirability_weight
        return Prospects(
            self.model, self._reference, config.beta, config.desirability_threshold, weights, **config._for_objective()
        )


class ORPOTrainer(Trainer[ORPOConfig]):
    """Trains on `prompt_ids`, `chosen_ids` and `rejected_ids`."""

    config_type = ORPOConfig

    def _objective(self) -> OddsRatio:
        return OddsRatio(self.model, self.config.lambda_, self.config.prompt_loss, **self.config._for_objective())


class SimPOTrainer(Trainer[SimPOConfig]):
    """Trains on `prompt_ids`, `chosen_ids` and `rejected_ids`."""

    config_type = SimPOConfig

    def _objective(self) -> Comparison:
        return Comparison(self.model, self._loss, None, **self.config._for_objective())

    def _loss(self, logprobs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        rewards = self.config.beta * (logprobs / lengths if self.config.length_normalize else logprobs)
        return bradley_terry_loss(rewards, required_margin=self.config.gamma), rewards
