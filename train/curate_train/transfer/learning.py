"""Transfer learning: change what a model trains, and train it on labelled rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from curate.errors import SettingError
from curate.io.parts import DEFAULT_SPLIT
from curate_train.loop import ranks
from curate_train.loop.callbacks import Callback, Record, TrainingRun
from curate_train.loop.optimizer import check_optimizer
from curate_train.loop.run import Loop, OptimizerFactory
from curate_train.models.parts import evaluating, find_transformer
from curate_train.precision.policy import autocast, choose_dtype, master_weights, own_device
from curate_train.reporting import reporters
from curate_train.transfer import freezing
from curate_train.transfer.calling import Inputs, device_of, ordinary_attention, scores_of
from curate_train.transfer.config import FineTuneConfiguration
from curate_train.transfer.head import Head, replace_head
from curate_train.transfer.objective import Labelled, in_passes
from curate_train.transfer.opening import VALIDATION, has_validation, open_rows
from curate_train.transfer.order import find_extractor, layer_named, order_is_listed
from curate_train.transfer.rows import Rows, separate
from curate_train.transfer.steps import NumberedSteps


class TransferLearning:
    """Freezes a part of any torch module, gives it a new head, and trains it on labelled rows.

    It changes `model` in place. The methods that do so return this object, and can be chained. The keywords are those
    of `SFTTrainingPipeline`.
    """

    _input_count = 0

    def __init__(
        self,
        model: nn.Module,
        config: FineTuneConfiguration | None = None,
        *,
        tokenizer: Any = None,
        callbacks: Sequence[Callback] = (),
        optimizer: OptimizerFactory | None = None,
    ) -> None:
        self.model, self.config = model, FineTuneConfiguration() if config is None else config
        has_weights = isinstance(model, nn.Module) and any(each.is_floating_point() for each in model.parameters())
        are_callbacks = isinstance(callbacks, Sequence) and all(isinstance(each, Callback) for each in callbacks)
        for name, given, is_right, expected in (
            ("model", model, has_weights, "a torch module with weights"),
            ("config", config, isinstance(self.config, FineTuneConfiguration), "a FineTuneConfiguration"),
            ("tokenizer", tokenizer, tokenizer is None or callable(tokenizer), "one of transformers"),
            ("callbacks", callbacks, are_callbacks, "a list of curate_train.Callback objects"),
        ):
            if not is_right:
                raise SettingError(f"{type(self).__name__}: {name} must be {expected}, not a {type(given).__name__}.")
        if optimizer is not None:
            check_optimizer(type(self).__name__, optimizer, self.config)
        if tokenizer is not None and (transformer := find_transformer(model)) is not None:
            transformer.tokenizer = tokenizer
        self.callbacks, self._tokenizer, self._optimizer = list(callbacks), tokenizer, optimizer

    def set_feature_extractor(self, name: str, example: Any = None) -> Self:
        """Freeze the layer `name`, and all that runs before it.

        `example` is any data that `train` takes, or a batch of inputs. A Sequential needs none, nor does a text model
        of transformers.
        """
        layer_named(self.model, name)
        freezing.freeze_extractor(self.model, find_extractor(self.model, name, self._example(name, example)))
        return self

    def _example(self, name: str, example: Any) -> Inputs | None:
        if example is not None:
            return self._open(example, DEFAULT_SPLIT, labelled=False).read(np.zeros(2, np.int64))[0]
        if order_is_listed(self.model, name):
            return None
        if getattr(self.model, "main_input_name", None) == "input_ids":
            ids, end = torch.ones(1, 4, dtype=torch.long), getattr(self.model.config, "eos_token_id", None)
            ids[0, -1] = end if isinstance(end, int) and end < getattr(self.model.config, "vocab_size", 0) else 1
            return {"input_ids": ids}
        raise SettingError(
            f"To see what runs before {name}, the model must be run. Pass your data, or some inputs, as example=."
        )

    def freeze(self, pattern: str, /, *more: str) -> Self:
        """Freeze the layers and weights whose whole names match, such as "encoder.layer.[0-3]" or "*.bias"."""
        freezing.freeze(self.model, (pattern, *more))
        return self

    def unfreeze(self, *patterns: str) -> Self:
        """Let those that match train again. With no pattern, all."""
        freezing.unfreeze(self.model, patterns or ("*",))
        return self

    def replace_head(self, name: str, head: Head) -> Self:
        """A module takes the place of the layer `name`.

        A number of outputs, or a list of class names, renews the last linear or convolutional layer within it.
        """
        replace_head(self.model, name, head, self.config.seed)
        return self

    def train(self, data: Any, eval_data: Any = None) -> TrainingRun:
        """`data` is `(inputs, labels)`, a torch Dataset, an output folder, a Pipeline, or rows in memory.

        `eval_data` is by default its validation split, if it has one. False turns evaluation off.
        """
        rows = {"train": self._rows(data, DEFAULT_SPLIT)}
        if eval_data is None and has_validation(data):
            eval_data = data
        if eval_data is not None and eval_data is not False:
            rows["eval"] = self._rows(eval_data, _held_out(eval_data))
        self._check_checkpointing()
        steps = {key: NumberedSteps(each, key, self.config, training=key == "train") for key, each in rows.items()}
        loop = Loop(Labelled(self.model, self.config, rows), self.config, steps.get("eval"))
        callbacks = [*self.callbacks, *(reporters(self.config) if ranks.is_first() else ())]
        return loop.train(steps["train"], callbacks, self._optimizer)

    def evaluate(self, data: Any, split: str | None = None) -> Record:
        """The figures of one evaluation on `split`: by default the validation split if there is one, else train."""
        rows = self._rows(data, split or _held_out(data))
        steps = NumberedSteps(rows, "eval", self.config, training=False)
        return Loop(Labelled(self.model, self.config, {"eval": rows}), self.config, steps).evaluate()

    def predict(self, data: Any, split: str = DEFAULT_SPLIT) -> Tensor:
        """The model's logits for each row, in order. The rows need no labels."""
        rows, size = self._open(data, split, labelled=False), self.config.batch_size
        with self._inference():
            batches = np.split(np.argsort(-rows.lengths, kind="stable"), range(size, len(rows), size))
            passes = [
                x for each in batches for x in in_passes(rows, each, self.config.pass_tokens, device_of(self.model))
            ]
            scores = torch.cat([scores_of(rows.run(self.model, numbers)[0]).float().cpu() for numbers in passes])
        return scores[torch.from_numpy(np.argsort(np.concatenate(passes)))]

    def _open(self, data: Any, split: str, labelled: bool = True) -> Rows:
        if isinstance(data, Rows):
            raise SettingError("Features are for TransferLearningHelper's fit_featurized and evaluate. Pass the data.")
        if isinstance(data, tuple):
            count = len(separate(data, self.config.label_column, labelled=False)[0])
            if labelled:
                self._input_count = count
            elif count + 1 == self._input_count:  # Its last part is an input, and no label.
                data = (data,)
        return open_rows(data, split, self.model, self.config, self._tokenizer, labelled)

    def _rows(self, data: Any, split: str) -> Rows:
        """What the loop is given."""
        return self._open(data, split)

    @contextmanager
    def _inference(self) -> Iterator[None]:
        """On the device, and in the formats, that the loop uses."""
        device = own_device(self.config.device)
        dtype = choose_dtype(self.config.precision, device)
        with (
            master_weights(self.model.to(device), dtype, trains=False),
            torch.no_grad(),
            evaluating(self.model),
            ordinary_attention(),
            autocast(device, dtype),
        ):
            yield

    def _check_checkpointing(self) -> None:
        """A block that runs again, by itself, would not know that its first half is frozen."""
        for name, block in self.model.named_modules():
            is_split = isinstance(block, GradientCheckpointingLayer) and freezing.is_paused(block)
            if is_split and (self.config.gradient_checkpointing or block.gradient_checkpointing):
                raise SettingError(f"With gradient checkpointing, freeze through all of {name}, and not a part of it.")


def _held_out(data: Any) -> str:
    return VALIDATION if has_validation(data) else DEFAULT_SPLIT
