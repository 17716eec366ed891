"""Training an attribute predictor, and loading one with its attributes."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from curate.errors import InputError, SchemaError, SettingError
from curate.schema import user_columns
from curate.settings import check_number, refuse
from curate_train.data.feed import Feed
from curate_train.data.lengths import check_lengths
from curate_train.forward.scores import Scorer
from curate_train.loop.callbacks import Callback
from curate_train.loop.config import LoopConfig
from curate_train.loop.optimizer import OptimizerFactory
from curate_train.models.parts import transformer_of
from curate_train.models.scoring import give_scalar_head, load_reward_model
from curate_train.models.tokenizer import tokenizer_of
from curate_train.steering.attributes import NAME_RULE, is_name, is_number, values_of
from curate_train.steering.regression import Regression
from curate_train.trainers.trainer import Trainer

FORMAT_VERSION = 1
_NOTE = "curate_attributes"
# For each output, in order: the lowest and the highest label that it was trained on.
Ranges = dict[str, tuple[float, float]]


@dataclass(frozen=True, kw_only=True)
class AttributePredictorConfig(LoopConfig):
    """SteerLM's attribute predictor, by squared error.

    Args:
        attributes: The numeric columns to predict. A null is left out of the loss.
        max_seq_length: A longer sequence is an error, and is never cut silently.
    """

    attributes: tuple[str, ...] = ("quality", "helpfulness", "toxicity")
    max_seq_length: int | None = 2048

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "max_seq_length", low=2, whole=True, optional=True)
        names = self.attributes
        if not (isinstance(names, list | tuple) and names and all(map(is_name, names))) or len(set(names)) < len(names):
            refuse(self, "attributes", f"a list of different column names ({NAME_RULE})")
        object.__setattr__(self, "attributes", tuple(names))


class AttributePredictorTrainer(Trainer[AttributePredictorConfig]):
    """Trains a model with one output for each attribute, on `input_ids` and the attributes' columns.

    A causal language model is turned into one in place: its output head makes way for a new one.
    """

    config_type = AttributePredictorConfig

    def __init__(
        self,
        model: nn.Module,
        config: AttributePredictorConfig | None = None,
        *,
        tokenizer: Any = None,
        callbacks: Sequence[Callback] = (),
        optimizer: OptimizerFactory | None = None,
    ) -> None:
        super().__init__(model, config, tokenizer=tokenizer, callbacks=callbacks, optimizer=optimizer)
        names = self.config.attributes
        give_scalar_head(model, len(names))
        self._known = ranges_of(model, "This model") or {}
        if self._known and tuple(self._known) != names:
            raise SettingError(f"This model predicts {list(self._known)}, so attributes must be those, in that order.")
        if (outputs := Scorer(model).outputs) != len(names):
            raise SettingError(
                f"There are {len(names)} attributes, and the model has {outputs} outputs. Load it with "
                f"num_labels={len(names)}."
            )

    def _objective(self) -> Regression:
        return Regression(self.model, self.config.attributes, self.config.max_seq_length, self.config.pass_tokens)

    def _open(self, data: Any, training: bool, split: str | None = None) -> Feed:
        feed, names = super()._open(data, training, split), self.config.attributes
        found = _ranges_in(feed, names)
        lacking = [name for name in names if name not in found and name not in self._known]
        if not found or (training and lacking):
            raise SchemaError(
                f"No {'training' if training else 'held-out'} row has a value for {', '.join(lacking or names)}. The "
                f"columns are: {', '.join(user_columns(feed.schema))}. Name yours as attributes=, and do not pack rows."
            )
        if self.config.max_seq_length is not None:
            check_lengths(feed.order.catalog, self.config.max_seq_length)
        if training:
            ends = {name: (*found.get(name, ()), *self._known.get(name, ())) for name in names}
            self._known = {name: (min(own), max(own)) for name, own in ends.items()}
            _note(self.model, self._known)
        return feed


def _ranges_in(feed: Feed, names: tuple[str, ...]) -> Ranges:
    """Reads every label, so that a wrong one is found before the first step."""
    low, high = np.full(len(names), np.inf), np.full(len(names), -np.inf)
    for rows in feed.order.catalog.columns(names):
        values = values_of(rows, names)
        low, high = np.fmin(low, np.fmin.reduce(values)), np.fmax(high, np.fmax.reduce(values))
    return {name: (a, b) for name, a, b in zip(names, low.tolist(), high.tolist(), strict=True) if a <= b}


def _name_outputs(model: nn.Module, ranges: Ranges) -> dict[str, Any]:
    config = transformer_of(model).config
    config.id2label, config.label2id = dict(enumerate(ranges)), {name: n for n, name in enumerate(ranges)}
    config.problem_type = "regression"
    note = {"format_version": FORMAT_VERSION, "outputs": [[name, *ends] for name, ends in ranges.items()]}
    setattr(config, _NOTE, note)
    return note


def _note(model: nn.Module, ranges: Ranges) -> None:
    """An adapter's folder has no model config, but it has the tokenizer's."""
    note = _name_outputs(model, ranges)
    if (tokenizer := tokenizer_of(model)) is not None:
        own = transformer_of(model).tokenizer = copy.copy(tokenizer)  # Another predictor may have the same one.
        own.init_kwargs = {**tokenizer.init_kwargs, _NOTE: note}


def ranges_of(model: nn.Module, owner: str) -> Ranges | None:
    return _read(getattr(transformer_of(model).config, _NOTE, None), owner)


def _read(note: Any, owner: str) -> Ranges | None:
    if note is None:
        return None
    try:
        is_newer = note["format_version"] > FORMAT_VERSION
        ranges = {} if is_newer else {name: (low, high) for name, low, high in note["outputs"]}
    except (KeyError, TypeError, ValueError):
        is_newer, ranges = False, {}
    if is_newer:
        raise InputError(f"{owner} was written by a newer version of curate. Upgrade to use it.")
    if not ranges or not all(is_name(name) and all(map(is_number, ends)) for name, ends in ranges.items()):
        raise InputError(f"{owner}: {_NOTE} is damaged: {note!r:.200}.")
    return ranges


def load_attribute_predictor(
    name: str | os.PathLike[str], *, dtype: torch.dtype | None = None, device: str = "cpu"
) -> Any:
    """A saved predictor, or an adapter's folder for one. `model.config.id2label` names its outputs."""
    advice = (
        "AttributePredictorTrainer trains one. An adapter keeps its attributes with its tokenizer, so it needs one."
    )
    try:
        model = load_reward_model(name, dtype=dtype, device=device)
    except InputError as error:
        cause = str(error).partition(", so it is no ")[0].removesuffix(".")
        raise InputError(f"Found no attribute predictor: {cause}. {advice}") from error
    holder = getattr(model.tokenizer, "init_kwargs", {}) if hasattr(model, "peft_config") else {}
    ranges = _read(holder.get(_NOTE), str(name)) or ranges_of(model, str(name))
    if ranges is None or len(ranges) != model.config.num_labels:
        raise InputError(f"Found no attribute predictor: {name} does not name an attribute for each output. {advice}")
    _name_outputs(model, ranges)
    return model.eval()
