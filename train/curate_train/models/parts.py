"""Finding one's way in a model that may be wrapped."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from curate.errors import SettingError
from curate_train.precision.policy import compute_dtype

CLASSIFIERS = ("score", "classifier")


def find_transformer(model: nn.Module) -> Any:
    """The outermost transformers model within `model`, or None."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def transformer_of(model: object) -> Any:
    if not isinstance(model, nn.Module) or (transformer := find_transformer(model)) is None:
        raise SettingError(
            f"The model must be a transformers model, wrapped or not, and not {type(model).__name__}. "
            "load_model(name) gives one."
        )
    return transformer


def heads_of(model: nn.Module) -> list[Any]:
    """The output head and a classifier's, as they stand in the model. Those that it lacks are None."""
    if (transformer := find_transformer(model)) is None:
        return []
    return [transformer.get_output_embeddings(), *map(transformer._modules.get, CLASSIFIERS)]


def is_classifier(model: nn.Module) -> bool:
    return type(transformer_of(model)).__name__.endswith("ForSequenceClassification")


@contextmanager
def evaluating(model: nn.Module, training: bool = False) -> Iterator[None]:
    """Afterwards each module has the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def agree(ours: Tensor, theirs: Tensor) -> bool:
    """Whether two results differ by no more than rounding in the format that computed them would explain."""
    if ours.shape != theirs.shape:
        return False
    narrow = min(part.itemsize for part in (compute_dtype(theirs), ours.dtype, theirs.dtype)) < 4
    error = torch.linalg.vector_norm(ours.float() - theirs.float())
    return bool(error <= (0.05 if narrow else 1e-3) * torch.linalg.vector_norm(theirs.float()))
