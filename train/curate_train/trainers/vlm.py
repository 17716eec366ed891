"""GRPO for vision-language models: the same loss and rounds, on prompts with images."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from curate.errors import SettingError
from curate.settings import check_flags, check_number, refuse
from curate_train.data.feed import Feed
from curate_train.loop.callbacks import Callback
from curate_train.loop.optimizer import OptimizerFactory
from curate_train.models.parts import transformer_of
from curate_train.models.processor import processor_of, require_pillow
from curate_train.models.tokenizer import tokenizer_of
from curate_train.rewards.composite import CompositeRewardFunction, one_reward
from curate_train.rollouts.interface import Rollouts
from curate_train.trainers.grpo import GroupTrainer, GRPOConfig
from curate_train.vision.exploring import Blind, VisionExplorer
from curate_train.vision.objective import VisionPolicyGradient
from curate_train.vision.prompts import ImagePrompts

log = logging.getLogger("curate")


@dataclass(frozen=True, kw_only=True)
class VlmGRPOConfig(GRPOConfig):
    """GRPO on prompts with images. The reward is image_reward_coeff × reward + text_reward_coeff × text_reward.

    Args:
        group_size: Completions of each prompt.
        image_reward_coeff: The weight of the trainer's `reward`, which is given the images.
        text_reward_coeff: The weight of its `text_reward`, which is not.
        image_root: Where relative paths of images start. By default, the folder of the file that a row was read from.
        image_splitting: Whether the processor also cuts an image into tiles. None leaves it as it is.
    """

    group_size: int = 4
    image_reward_coeff: float = 0.5
    text_reward_coeff: float = 0.5
    image_root: str | Path | None = None
    image_splitting: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "image_reward_coeff", "text_reward_coeff")
        if self.image_splitting is not None:
            check_flags(self, "image_splitting")
        if not isinstance(self.image_root, str | os.PathLike | None):
            refuse(self, "image_root", "a folder, or None")


class VlmGRPOTrainer(GroupTrainer[VlmGRPOConfig]):
    """Samples completions of each row's `prompt` and `images`. `reward` gets those as Pillow images.

    `text_reward` judges without them. `processor` takes the place of the model's own.
    """

    config_type = VlmGRPOConfig
    _sees_images = True

    def __init__(
        self,
        model: nn.Module,
        config: VlmGRPOConfig | None = None,
        *,
        reward: Any,
        text_reward: Any = None,
        reference: nn.Module | None = None,
        processor: Any = None,
        rollouts: Rollouts | None = None,
        tokenizer: Any = None,
        callbacks: Sequence[Callback] = (),
        optimizer: OptimizerFactory | None = None,
    ) -> None:
        require_pillow()
        for each in (model, reference):
            if each is not None:
                _check_sees(transformer_of(each))
        transformer = transformer_of(model)
        if not hasattr(processor := processor or processor_of(model), "image_processor"):
            raise SettingError(f"{type(transformer).__name__} has no processor for images. Give one as processor=.")
        transformer.processor, transformer.tokenizer = processor, tokenizer_of(model) or processor.tokenizer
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
        self._reward, self._second = self._weighted(text_reward), reference
        if (splitting := self.config.image_splitting) is not None:
            if not hasattr(processor.image_processor, "do_image_splitting"):
                refuse(
                    self.config, "image_splitting", f"None with {type(processor).__name__}, which has no such switch"
                )
            # On the processor itself, so that a saved model sees images as it was trained to.
            processor.image_processor.do_image_splitting = splitting

    def _weighted(self, text_reward: Any) -> CompositeRewardFunction:
        config = self.config
        total = CompositeRewardFunction().add(self._reward, config.image_reward_coeff, "image")
        if text_reward is not None:
            total.add(Blind(one_reward(text_reward)), config.text_reward_coeff, "text")
        elif config.text_reward_coeff not in (0, VlmGRPOConfig.text_reward_coeff):
            refuse(config, "text_reward_coeff", "left out when the trainer has no text_reward")
        if not config.image_reward_coeff and (text_reward is None or not config.text_reward_coeff):
            refuse(config, "image_reward_coeff", "above 0, unless a text_reward has some weight")
        return total

    def _objective(self) -> VisionPolicyGradient:
        prompts = ImagePrompts(processor_of(self.model), tokenizer_of(self.model))
        surrogate = self.config._surrogate()
        return VisionPolicyGradient(self.model, self._second, prompts, surrogate=surrogate, **self._for_objective())

    def _explorer(self, objective: VisionPolicyGradient) -> VisionExplorer:
        root = None if self.config.image_root is None else Path(self.config.image_root).expanduser()
        return VisionExplorer(objective, self._rollouts, self._reward, self.config.max_seq_length, root)

    def _templates(self, feed: Feed) -> list[str]:
        return [own] if isinstance(own := processor_of(self.model).chat_template, str) else []

    def _adopt_template(self, feed: Feed) -> None:
        own = processor_of(self.model).chat_template, tokenizer_of(self.model).chat_template
        for name, facts in feed.token_facts:
            if facts.get("chat_template", own[0]) not in own:
                log.warning(f"{name} was tokenised with another chat template. VlmGRPOTrainer uses the processor's.")


def _check_sees(transformer: Any) -> None:
    name = type(transformer).__name__
    if not hasattr(transformer, "get_image_features"):
        raise SettingError(f"VlmGRPOTrainer needs a model that turns images into tokens, and {name} does not.")
    # In BF16, a trial might take the difference for rounding.
    if hasattr(transformer.base_model, "get_rope_index"):
        raise SettingError(f"VlmGRPOTrainer does not support {name}, which gives images positions in several axes.")
