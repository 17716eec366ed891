"""One entry point for all the alignment trainers."""

from dataclasses import dataclass, fields, replace
from enum import StrEnum
from typing import Any, Self

from torch import nn

import curate_train
from curate.errors import SettingError
from curate.settings import check_enum, check_number, refuse
from curate_train.loop import ranks
from curate_train.loop.callbacks import Record, TrainingRun
from curate_train.loop.config import LoopConfig
from curate_train.trainers.online import OnlineConfig
from curate_train.trainers.trainer import Trainer


class TrainerType(StrEnum):
    """The trainers that an `RLAlignmentPipeline` can build."""

    GRPO = "grpo"
    DAPO = "dapo"
    DR_GRPO = "dr_grpo"
    GSPO = "gspo"
    VLM_GRPO = "vlm_grpo"
    PPO = "ppo"
    DPO = "dpo"
    KTO = "kto"
    ORPO = "orpo"
    SIMPO = "simpo"


# Each one's class, and the setting that holds its config.
_TRAINERS = {
    TrainerType.GRPO: ("GRPOTrainer", "grpo_config"),
    TrainerType.DAPO: ("DAPOTrainer", "grpo_config"),
    TrainerType.DR_GRPO: ("DrGRPOTrainer", "grpo_config"),
    TrainerType.GSPO: ("GSPOTrainer", "grpo_config"),
    TrainerType.VLM_GRPO: ("VlmGRPOTrainer", "grpo_config"),
    TrainerType.PPO: ("PPOTrainer", "ppo_config"),
    TrainerType.DPO: ("DPOTrainer", "dpo_config"),
    TrainerType.KTO: ("KTOTrainer", "dpo_config"),
    TrainerType.ORPO: ("ORPOTrainer", "dpo_config"),
    TrainerType.SIMPO: ("SimPOTrainer", "dpo_config"),
}


@dataclass(frozen=True, kw_only=True)
class RLAlignmentConfig(LoopConfig):
    """A trainer, its config and its reward. A setting of the loop that is given here wins over that config's.

    Args:
        trainer: Which one.
        grpo_config: The config of GRPO, or of one of its variants.
        ppo_config: That of PPO.
        dpo_config: That of DPO, KTO, ORPO or SimPO.
        reward_function: The reward, unless the pipeline is given one.
        rollout_batch_size: Prompts in a round, on all ranks together. It sets gradient_accumulation_steps.
        num_rl_steps: It sets max_steps.
        kl_coeff: Takes the place of the trainer's.
    """

    trainer: TrainerType | str = TrainerType.GRPO
    grpo_config: LoopConfig | None = None
    ppo_config: LoopConfig | None = None
    dpo_config: LoopConfig | None = None
    reward_function: Any = None
    rollout_batch_size: int | None = None
    num_rl_steps: int | None = None
    kl_coeff: float | None = None

    def __new__(cls, **given: Any) -> Self:
        """A setting that is given with its default value must win too."""
        config = super().__new__(cls)
        vars(config)["_given"] = frozenset(given)
        return config

    def __post_init__(self) -> None:
        check_enum(self, "trainer", TrainerType)
        check_number(self, "rollout_batch_size", "num_rl_steps", low=1, whole=True, optional=True)
        inner = self._inner()
        for name in {each.name for each in fields(LoopConfig)} - vars(self)["_given"]:
            object.__setattr__(self, name, getattr(inner, name))
        super().__post_init__()
        if "max_steps" not in vars(self)["_given"] and self.num_rl_steps:
            object.__setattr__(self, "max_steps", None)
        if None not in (self.num_rl_steps, self.max_steps) and self.num_rl_steps != self.max_steps:
            refuse(self, "num_rl_steps", "left out when max_steps is given")
        for name in ("reward_function", "rollout_batch_size", "kl_coeff"):
            if getattr(self, name) is not None and not isinstance(inner, OnlineConfig):
                refuse(self, name, f"None with {self.trainer}, which learns from its data and samples nothing")
        if self.rollout_batch_size and self.gradient_accumulation_steps != 1:
            refuse(self, "rollout_batch_size", "left out when gradient_accumulation_steps is given")
        check_number(self, "kl_coeff", optional=True)

    def _trainer_type(self) -> Any:
        return getattr(curate_train, _TRAINERS[TrainerType(self.trainer)][0])

    def _inner(self) -> LoopConfig:
        kind, own = self._trainer_type().config_type, _TRAINERS[TrainerType(self.trainer)][1]
        for name in {name for _, name in _TRAINERS.values()} - {own}:
            if getattr(self, name) is not None:
                raise SettingError(f"RLAlignmentConfig: {name} has no effect with trainer='{self.trainer}'.")
        if not isinstance(inner := getattr(self, own) or kind(), kind):
            raise SettingError(f"RLAlignmentConfig: trainer='{self.trainer}' takes a {kind.__name__} as {own}.")
        config: LoopConfig = inner
        return config

    def _resolved(self) -> LoopConfig:
        settings = {each.name: getattr(self, each.name) for each in fields(LoopConfig)}
        settings["max_steps"] = self.num_rl_steps or self.max_steps
        if self.kl_coeff is not None:
            settings["kl_coeff"] = self.kl_coeff
        if self.rollout_batch_size is not None:
            own, rest = divmod(self.rollout_batch_size, count := ranks.world_size(self.tensor_parallel))
            if rest:
                refuse(self, "rollout_batch_size", f"a multiple of the {count} ranks")
            size = max(size for size in range(1, self.batch_size + 1) if not own % size)
            settings |= {"batch_size": size, "gradient_accumulation_steps": own // size}
        return replace(self._inner(), **settings)


class RLAlignmentPipeline:
    """Builds the config's trainer, as `trainer`. Keywords, such as `reference` and `callbacks`, go to it."""

    def __init__(self, model: nn.Module, config: RLAlignmentConfig | None = None, **keywords: Any) -> None:
        if not isinstance(config := config or RLAlignmentConfig(), RLAlignmentConfig):
            raise SettingError(f"RLAlignmentPipeline takes an RLAlignmentConfig, not a {type(config).__name__}.")
        resolved = config._resolved()
        if config.reward_function is not None:
            if "reward" in keywords:
                raise SettingError("RLAlignmentPipeline: give reward= or the config's reward_function, not both.")
            keywords["reward"] = config.reward_function
        if isinstance(resolved, OnlineConfig) != ("reward" in keywords):
            advice = "takes no reward" if "reward" in keywords else "needs reward=, or the config's reward_function"
            raise SettingError(f"RLAlignmentPipeline: {config.trainer} {advice}.")
        self.model, self.config = model, config
        self.trainer: Trainer[Any] = config._trainer_type()(model, resolved, **keywords)

    def train(self, data: Any, eval_data: Any = None) -> TrainingRun:
        """Train with the config's trainer. It takes and gives what that one's `train` does."""
        return self.trainer.train(data, eval_data)

    def evaluate(self, data: Any, split: str | None = None) -> Record:
        """The figures of one evaluation by that trainer."""
        return self.trainer.evaluate(data, split)
