"""Models whose head scores a sequence: loading one, and making one out of a language model."""

import logging
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoConfig, AutoModelForSequenceClassification
from transformers.utils import logging as transformers_logging

from curate.errors import InputError, SettingError
from curate.models.loading import _quiet
from curate_train.adapters import files
from curate_train.adapters.model import PeftModel
from curate_train.models.parts import is_classifier, transformer_of
from curate_train.models.reading import dtype_named, explained, own_tokenizer, read_base, read_model
from curate_train.models.tokenizer import load_tokenizer
from curate_train.precision.policy import own_device

_HEAD = "score"


def give_scalar_head(model: nn.Module, outputs: int = 1) -> None:
    """A causal language model becomes transformers' classifier of its kind, with a head of zeros. Others stay."""
    transformer = transformer_of(model)
    if is_classifier(model):
        return
    kind: Any = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(transformer.config), None)
    with torch.device("meta"):
        pattern = kind and kind(transformer.config)
    old = [name for name in transformer._modules if name != transformer.base_model_prefix]
    is_plain = old == ["lm_head"] and type(transformer.lm_head) is nn.Linear
    is_wrapped_by_others = model is not transformer and not isinstance(model, PeftModel)
    if (
        not pattern
        or set(pattern._modules) != {transformer.base_model_prefix, _HEAD}
        or not is_plain
        or is_wrapped_by_others
    ):
        raise SettingError(
            f"This {type(transformer).__name__} has no head that scores a sequence, and cannot be given one. Load it "
            f"with AutoModelForSequenceClassification and num_labels={outputs}, and add any adapter after that."
        )
    logging.getLogger("curate").info(f"The {type(transformer).__name__} becomes a {kind.__name__}.")
    like = transformer.lm_head.weight
    head = torch.nn.utils.skip_init(nn.Linear, like.shape[1], outputs, bias=False, device=like.device, dtype=like.dtype)
    nn.init.zeros_(head.weight)
    del transformer.lm_head
    transformer.__class__, transformer.score = kind, head
    transformer.num_labels = transformer.config.num_labels = outputs
    transformer.all_tied_weights_keys = pattern.all_tied_weights_keys
    if isinstance(model, PeftModel):
        model._train_whole(_HEAD)


def load_reward_model(name: str | os.PathLike[str], *, dtype: torch.dtype | None = None, device: str = "cpu") -> Any:
    """A trained sequence classifier, or an adapter's folder for one, with its tokenizer as `model.tokenizer`."""
    name, dtype = os.fspath(name), dtype_named(dtype, "load_reward_model")
    folder = Path(name).expanduser()
    if (folder / files.CONFIG).is_file() and not (folder / "config.json").is_file():
        return _load_adapted(folder, dtype, device)
    model, missing = _load_classifier(name, device, dtype=dtype)
    if missing:
        raise InputError(
            f"{name} lacks {missing[0]}, so it is no trained reward model. To train one, give load_model({name!r}) to "
            "RewardModelTrainer."
        )
    return model


def _load_classifier(
    name: str | Path, device: str, outputs: int | None = None, revision: str | None = None, **settings: Any
) -> tuple[Any, list[str]]:
    source = str(folder.absolute() if (folder := Path(name).expanduser()).is_dir() else name)
    head = {} if outputs is None else {"num_labels": outputs}
    with explained(f"{source} could not be loaded as a sequence classifier"):
        config = AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False, **head)
        model, missing = read_model(AutoModelForSequenceClassification, source, config, revision=revision, **settings)
    model.tokenizer = load_tokenizer(source, revision)
    return model.to(own_device(device)), missing


def _load_adapted(folder: Path, dtype: torch.dtype | None, device: str) -> PeftModel:
    saved = files.read_adapter(folder)
    heads = [tensor for key, tensor in saved.tensors.items() if key.split(".")[2:3] in (["score"], ["classifier"])]
    if not heads:
        raise InputError(f"{folder} is an adapter with no head that scores, so it is no reward model.")

    def load(base: str | Path, **settings: Any) -> Any:
        with _quiet(transformers_logging):  # It would report the head as missing.
            model, missing = _load_classifier(base, device, min(map(len, heads)), **settings)
        for name in missing:
            if not any(key.endswith(f".{name}") for key in saved.tensors):
                raise InputError(
                    f"Neither {base} nor {folder} has {name}. Train it with the adapter's modules_to_save."
                )
            # It stays behind the adapter's copy. Left random, it would make each load look like another model.
            nn.init.zeros_(model.get_parameter(name))
        return model

    model = read_base(load, folder, saved, dtype=dtype)
    model.tokenizer = own_tokenizer(folder) or model.tokenizer
    return PeftModel.from_pretrained(model, folder)
