"""What the named trainers share: checking their arguments, opening the data, and starting the loop."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any, ClassVar, Generic, TypeVar

from torch import nn

from curate.errors import SettingError
from curate_train.adapters.base_check import forget_source
from curate_train.data.feed import Feed, Position, Source, has_split, open_feed
from curate_train.data.iteration import Batches
from curate_train.loop import ranks
from curate_train.loop.callbacks import Bystander, Callback, Record, TrainingRun
from curate_train.loop.config import LoopConfig
from curate_train.loop.optimizer import OptimizerFactory, check_optimizer
from curate_train.loop.run import Loop
from curate_train.models.parts import transformer_of
from curate_train.models.tokenizer import adopt_template, check_vocabulary
from curate_train.objectives.objective import Objective
from curate_train.reporting import reporters

log = logging.getLogger("curate")
Config = TypeVar("Config", bound=LoopConfig)
_VALIDATION = "validation"


class Trainer(ABC, Generic[Config]):
    """`tokenizer` takes the place of the model's own. `optimizer` makes one from parameter groups, instead of AdamW."""

    config_type: ClassVar[type[LoopConfig]]
    _sees_images: ClassVar[bool] = False

    def __init__(
        self,
        model: nn.Module,
        config: Config | None = None,
        *,
        tokenizer: Any = None,
        callbacks: Sequence[Callback] = (),
        optimizer: OptimizerFactory | None = None,
    ) -> None:
        name, transformer = type(self).__name__, transformer_of(model)
        settings: Any = self.config_type() if config is None else config
        if not isinstance(settings, self.config_type):
            raise SettingError(f"{name} takes a {self.config_type.__name__}, not a {type(config).__name__}.")
        if not isinstance(callbacks, Sequence) or not all(isinstance(each, Callback) for each in callbacks):
            raise SettingError(f"{name}: callbacks must be a list of curate_train.Callback objects.")
        if optimizer is not None:
            check_optimizer(name, optimizer, settings)
        if tokenizer is not None:
            if not hasattr(tokenizer, "apply_chat_template"):
                raise SettingError(f"{name}: tokenizer must be one of transformers, not a {type(tokenizer).__name__}.")
            transformer.tokenizer = tokenizer
        self.model, self.callbacks, self._optimizer = model, list(callbacks), optimizer
        self.config: Config = settings  # type: ignore[assignment]

    @abstractmethod
    def _objective(self) -> Objective[Any]: ...

    def _source(self, objective: Any, feed: Feed, data: Any) -> Source:
        """A trainer that makes its own rows makes them from those of the feed."""
        return feed

    def train(self, data: Any, eval_data: Any = None) -> TrainingRun:
        """Train the model in place, going on from a checkpoint if the config's `checkpoint_dir` has one.

        Args:
            data: An output folder, a Pipeline, a `datasets.Dataset`, a list of dicts or a loader.
            eval_data: By default the validation split of `data`, if it has one. False turns evaluation off.
        """
        with ExitStack() as stack:
            feed = stack.enter_context(closing(self._open(data, training=True)))
            if eval_data is None and has_split(data, _VALIDATION):
                eval_data = data
            _warn_of_surprises(data, eval_data)
            eval_feed = None if eval_data is None or eval_data is False else self._open(eval_data, training=False)
            self._admit(feed)
            objective = self._objective()
            loop = Loop(objective, self.config, eval_feed and self._source(objective, eval_feed, eval_data))
            return self._fit(loop, self._source(objective, feed, data))

    def _admit(self, feed: Feed) -> None:
        if "images" in feed.schema.names and not self._sees_images:
            log.warning(f"The data has images, which {type(self).__name__} leaves out. VlmGRPOTrainer reads them.")
        self._adopt_template(feed)

    def _fit(self, loop: Loop, source: Source) -> TrainingRun:
        callbacks = [*self.callbacks, *(reporters(self.config) if ranks.is_first() else ())]
        if not hasattr(self.model, "peft_config"):
            callbacks.append(_LeavesItsSource())
        return loop.train(source, callbacks, self._optimizer)

    def evaluate(self, data: Any, split: str | None = None) -> Record:
        """The figures of one evaluation on `split`: by default the validation split if there is one, else train."""
        objective, feed = self._objective(), self._open(data, training=False, split=split)
        return Loop(objective, self.config, self._source(objective, feed, data)).evaluate()

    def _open(self, data: Any, training: bool, split: str | None = None) -> Feed:
        config = self.config
        feed = open_feed(
            data,
            split=split or (_VALIDATION if not training and has_split(data, _VALIDATION) else "train"),
            batch_size=config.batch_size,
            accumulation=config.gradient_accumulation_steps if training else 1,
            seed=config.seed,
            shuffle=config.shuffle and training,
            rank=ranks.rank(config.tensor_parallel),
            world_size=ranks.world_size(config.tensor_parallel),
        )
        for name, facts in feed.token_facts:
            check_vocabulary(self.model, name, facts)
        return feed

    def _adopt_template(self, feed: Feed) -> None:
        templates = {name: facts["chat_template"] for name, facts in feed.token_facts if "chat_template" in facts}
        if len(set(templates.values())) == 1:
            adopt_template(self.model, next(iter(templates.values())))


class _LeavesItsSource(Bystander):
    """An adapter that is later put on a tuned model must not name the untuned one as its base."""

    def on_train_end(self, run: TrainingRun) -> None:
        if run.step:
            forget_source(run.model)


def _warn_of_surprises(data: Any, eval_data: Any) -> None:
    is_same = eval_data is data or (isinstance(data, str | os.PathLike) and str(eval_data) == str(data))
    if is_same and not has_split(data, _VALIDATION):
        log.warning("eval_data is the training data and has no validation split, so nothing is held out.")
    warn_if_moved(data)


def warn_if_moved(data: Any) -> None:
    if isinstance(data, Batches) and data._position != Position():
        log.warning("The trainer starts at the loader's first row, and not where a loop has left it.")
