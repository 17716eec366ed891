"""Proximal policy optimisation, with a critic."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import pyarrow as pa
import torch
from torch import nn

from curate.errors import SettingError
from curate.settings import check_flags, check_number, check_positive
from curate_train.forward.frozen import check_apart
from curate_train.forward.scores import Scorer
from curate_train.loop.callbacks import Callback
from curate_train.loop.optimizer import OptimizerFactory
from curate_train.models.parts import transformer_of
from curate_train.models.scoring import give_scalar_head
from curate_train.objectives.actor_critic import ActorCritic, Critic, CriticSettings
from curate_train.objectives.policy_gradient import Surrogate
from curate_train.rollouts.interface import Rollouts
from curate_train.trainers.online import OnlineConfig, OnlineTrainer


@dataclass(frozen=True, kw_only=True)
class PPOConfig(OnlineConfig):
    """Proximal policy optimisation (Schulman et al., 2017), on one completion of each prompt.

    Args:
        clip_epsilon: How far a token's ratio to the policy that sampled it may move from 1.
        value_clip_epsilon: How far a value may move within a round.
        value_coeff: The weight of the critic's loss.
        entropy_coeff: The weight of the bonus for entropy.
        kl_coeff: Each token's reward falls by this times log π − log reference. At 0 there is no reference.
        gamma: The discount from one token to the next.
        gae_lambda: 1 takes advantages from the rewards that followed, and 0 from the critic's next value.
        whiten_advantages: Whether advantages are scaled to a mean of 0 and a deviation of 1 over the round.
        ppo_epochs: Passes over each round's completions.
        mini_batch_size: Completions in one optimizer step, over all ranks. None is a whole round.
    """

    clip_epsilon: float = 0.2
    value_clip_epsilon: float = 0.2
    value_coeff: float = 0.5
    entropy_coeff: float = 0.01
    gamma: float = 1.0
    gae_lambda: float = 0.95
    whiten_advantages: bool = True
    ppo_epochs: int = 4
    mini_batch_size: int | None = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self, "clip_epsilon", "value_clip_epsilon")
        check_number(self, "value_coeff", "entropy_coeff")
        check_number(self, "gamma", "gae_lambda", high=1)
        check_number(self, "ppo_epochs", low=1, whole=True)
        check_flags(self, "whiten_advantages")


class PPOTrainer(OnlineTrainer[PPOConfig]):
    """The critic is a head on the policy's own states, or `value_model`: a second model, such as a reward model's copy.

    It is kept as `critic`, and in checkpoints. It is no part of the policy's export.
    """

    config_type = PPOConfig

    def __init__(
        self,
        model: nn.Module,
        config: PPOConfig | None = None,
        *,
        reward: Any,
        reference: nn.Module | None = None,
        value_model: nn.Module | None = None,
        rollouts: Rollouts | None = None,
        tokenizer: Any = None,
        callbacks: Sequence[Callback] = (),
        optimizer: OptimizerFactory | None = None,
    ) -> None:
        super().__init__(
            model,
            config,
            reward=reward,
            reference=reference,
            rollouts=rollouts,
            tokenizer=tokenizer,
            callbacks=callbacks,
            optimizer=optimizer,
        )
        if value_model is not None:
            check_apart(model, value_model, "value model")
            for judge in self._reward._models():
                if not set(judge.parameters()).isdisjoint(value_model.parameters()):
                    raise SettingError("The value model trains, so it cannot be the reward's model. Load it twice.")
            give_scalar_head(value_model)
            if Scorer(value_model).outputs != 1 or not hasattr(transformer_of(value_model), "score"):
                raise SettingError("The value model must be a causal one, with no head or with one output.")
            self.critic = Critic(transformer_of(value_model).score, value_model)
        else:
            head = torch.nn.utils.skip_init(nn.Linear, transformer_of(model).get_output_embeddings().in_features, 1)
            for weight in head.parameters():
                nn.init.zeros_(weight)
            self.critic = Critic(head)

    def _objective(self) -> ActorCritic:
        config = self.config
        settings = CriticSettings(**{each.name: getattr(config, each.name) for each in fields(CriticSettings)})
        surrogate = Surrogate(clip=(config.clip_epsilon, config.clip_epsilon), mean_over="tokens")
        return ActorCritic(self.model, self.critic, settings, surrogate=surrogate, **self._for_objective())

    def _round(self) -> tuple[int, int]:
        return 1, self.config.ppo_epochs

    def _prepare(self, objective: ActorCritic, rows: pa.RecordBatch, is_reused: bool) -> pa.RecordBatch:
        return objective.prepare(rows)
