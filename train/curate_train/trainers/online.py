"""What the trainers that sample from their own policy share."""

import logging
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
from torch import nn

from curate.errors import SettingError
from curate.settings import check_number, check_positive, refuse
from curate_train.adapters.dylora import refuse_drawn_ranks
from curate_train.data.feed import Feed, Source
from curate_train.loop.callbacks import Callback, TrainingRun
from curate_train.loop.config import LoopConfig
from curate_train.loop.optimizer import OptimizerFactory
from curate_train.models.parts import transformer_of
from curate_train.objectives.policy_gradient import PolicyGradient
from curate_train.objectives.reference import Reference
from curate_train.rewards.composite import one_reward
from curate_train.rollouts.cached import CachedRollouts
from curate_train.rollouts.explorer import Explorer
from curate_train.rollouts.interface import Rollouts, Sampling
from curate_train.rollouts.rounds import Refills, RoundPlan, Rounds
from curate_train.rollouts.stops import check_stop_ids, own_stops, templates_of
from curate_train.trainers.trainer import Trainer

log = logging.getLogger("curate")


@dataclass(frozen=True, kw_only=True)
class OnlineConfig(LoopConfig):
    """Learning from rewards. A round samples on batch_size × gradient_accumulation_steps prompts on each rank.

    Args:
        learning_rate: The peak learning rate. This suits adapters; full fine-tuning wants about a tenth.
        num_epochs: Passes over the prompts, unless max_steps is given.
        best_metric: The evaluation's figure that chooses the best checkpoint, and stops early.
        kl_coeff: The weight of the KL from the reference. At 0 there is no reference, and no KL is reported.
        max_new_tokens: The longest completion.
        max_seq_length: A prompt that leaves no room for max_new_tokens within this is an error.
        temperature: Divides the logits, both in sampling and in the loss.
        top_p: Sample only from the likeliest tokens that have this much probability. The loss still sees all.
        stop_ids: The tokens that end a completion. By default the model's, and the one that ends a turn.
        sampling_batch_size: The most completions that are sampled at once, in whole groups. It bounds the KV cache.
        mini_batch_size: Prompts, with their completions, in one optimizer step over all ranks. None is a whole round.
        examples_every_n_rounds: How often a step's record has two completions as examples. None is never.
    """

    learning_rate: float = 2e-5
    num_epochs: int = 1
    best_metric: str = "eval_reward"
    kl_coeff: float = 0.04
    max_new_tokens: int = 256
    max_seq_length: int | None = 2048
    temperature: float = 1.0
    top_p: float = 1.0
    stop_ids: tuple[int, ...] | None = None
    sampling_batch_size: int = 256
    mini_batch_size: int | None = None
    examples_every_n_rounds: int | None = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "kl_coeff")
        check_number(self, "max_new_tokens", "sampling_batch_size", low=1, whole=True)
        limits = ("max_seq_length", "mini_batch_size", "examples_every_n_rounds")
        check_number(self, *limits, low=1, whole=True, optional=True)
        check_positive(self, "temperature", "top_p")
        check_number(self, "top_p", high=1)
        check_stop_ids(self)


Config = TypeVar("Config", bound=OnlineConfig)


class OnlineTrainer(Trainer[Config]):
    """`reference` is by default the model as it starts. `rollouts` samples in the place of this process."""

    def __init__(
        self,
        model: nn.Module,
        config: Config | None = None,
        *,
        reward: Any,
        reference: nn.Module | None = None,
        rollouts: Rollouts | None = None,
        tokenizer: Any = None,
        callbacks: Sequence[Callback] = (),
        optimizer: OptimizerFactory | None = None,
    ) -> None:
        super().__init__(model, config, tokenizer=tokenizer, callbacks=callbacks, optimizer=optimizer)
        name, anchored = type(self).__name__, self.config.kl_coeff > 0
        refuse_drawn_ranks(model, name)
        if reference is not None and not anchored:
            raise SettingError(f"{name}: with kl_coeff=0 the reference would have no effect. Leave it out.")
        if rollouts is not None and not isinstance(rollouts, Rollouts):
            raise SettingError(f"{name}: rollouts must have the method `generate`, as curate_train.Rollouts says.")
        if rollouts is not None and self.config.sampling_batch_size != OnlineConfig.sampling_batch_size:
            refuse(self.config, "sampling_batch_size", "left out with rollouts of your own")
        check_stop_ids(self.config, transformer_of(model).config.get_text_config().vocab_size)
        self._reward, self._rollouts = one_reward(reward), rollouts or CachedRollouts(self.config.sampling_batch_size)
        self._reference = Reference(model, reference, self.config.fuse_layers) if anchored else None
        if any(getattr(each, "lora_dropout", 0) for each in getattr(model, "peft_config", {}).values()):
            log.warning(f"{name} trains without the adapter's dropout, which would make the loss see another policy.")

    def train(self, data: Any, eval_data: Any = None) -> TrainingRun:
        """Train the model in place on the prompts of `data`. The arguments are those of `SFTTrainingPipeline.train`."""
        run = super().train(data, eval_data)
        if {record["flat_group_share"] for record in run.history if "flat_group_share" in record} == {1}:
            log.warning("In every group all completions got the same reward, so the reward has taught nothing.")
        return run

    def _templates(self, feed: Feed) -> list[str]:
        return templates_of(feed)

    def _for_objective(self) -> dict[str, Any]:
        shared = {"reference": self._reference, "reward": self._reward}
        return shared | {"batch_size": self.config.batch_size, "pass_tokens": self.config.pass_tokens}

    @abstractmethod
    def _round(self) -> tuple[int, int]:
        """The completions of each prompt, and the passes over them."""

    @abstractmethod
    def _prepare(self, objective: Any, rows: pa.RecordBatch, is_reused: bool) -> pa.RecordBatch:
        """Give a round's completions their advantages, and all else that the loss reads."""

    def _refills(self, feed: Feed) -> Refills | None:
        return None

    def _explorer(self, objective: Any) -> Explorer:
        return Explorer(objective.policy, self._rollouts, self._reward, self.config.max_seq_length)

    def _source(self, objective: PolicyGradient, feed: Feed, data: Any) -> Source:
        config, (group_size, passes) = self.config, self._round()
        sampling = Sampling(
            group_size=group_size,
            max_new_tokens=config.max_new_tokens,
            temperature=config.temperature,
            top_p=config.top_p,
            stop_ids=own_stops(self.model, self._templates(feed)) if config.stop_ids is None else config.stop_ids,
        )
        plan = RoundPlan(
            sampling=sampling,
            passes=passes,
            mini_batch_size=config.mini_batch_size,
            examples_every=config.examples_every_n_rounds,
            max_failed_rounds=config.max_skipped_steps,
        )
        return Rounds(feed, self._explorer(objective), plan, partial(self._prepare, objective), self._refills(feed))
