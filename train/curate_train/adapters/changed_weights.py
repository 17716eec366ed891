"""Weights of the base model that changed without any adapter's settings saying so: unfrozen ones, and resized
embeddings. A folder without them would load, and be another model. So they are written as `modules_to_save`.
"""

from contextlib import suppress
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import AutoConfig

from curate.errors import SettingError
from curate_train.adapters.config import Saved
from curate_train.adapters.own_weights import whole_modules
from curate_train.adapters.targets import plain_modules
from curate_train.models.parts import find_transformer
from curate_train.models.tokenizer import source_of

if TYPE_CHECKING:
    from curate_train.adapters.model import PeftModel

VOCABULARY = "vocab_size"


def vocabulary_of(model: nn.Module) -> int | None:
    transformer = find_transformer(model)
    return None if transformer is None else getattr(transformer.config.get_text_config(), VOCABULARY, None)


def is_resized(model: "PeftModel") -> bool:
    """Since it was loaded or, where its source cannot tell, since it was wrapped."""
    sizes = {model._first_vocabulary, vocabulary_of(model)}
    if source := source_of(model):
        with suppress(OSError, ValueError):
            config = AutoConfig.from_pretrained(source, local_files_only=True, trust_remote_code=False)
            sizes.add(getattr(config.get_text_config(), VOCABULARY, None))
    return len(sizes) > 1


def resize_for(saved: Saved, model: nn.Module) -> None:
    """The saved embeddings then take the place of these."""
    if (size := saved.notes.get(VOCABULARY)) and vocabulary_of(model) not in (None, size):
        with torch.random.fork_rng([]):
            find_transformer(model).resize_token_embeddings(size, mean_resizing=False)


def changed_modules(model: "PeftModel", name: str, resized: bool) -> dict[str, dict[str, Tensor]]:
    """The modules that the adapter `name` must be saved with, and all their weights, by path."""
    modules, originals = dict(plain_modules(model.wrapped)), model._own_weights.originals
    changed = set(model._note_unfrozen())
    if resized:
        transformer = find_transformer(model)
        ends = filter(None, (transformer.get_input_embeddings(), transformer.get_output_embeddings()))
        layers = [getattr(each, "base_layer", each) for each in ends]
        changed |= {f"{path}.weight" for path, module in modules.items() if module in layers}
    found, adapted = {}, model._adapters(name)
    for path in sorted(changed - model._own_weights.of(name).keys()):
        owner = path.rpartition(".")[0]
        if not owner or any(f"{each}.".startswith(f"{owner}.") for each in adapted):
            raise SettingError(
                f"{path} of the base model was unfrozen or resized, and an adapter's folder has no place for it. Keep "
                "the whole model with save_model(model.merge_and_unload(), folder)."
            )
        weights = {}
        for each in whole_modules(model.wrapped, [owner]):
            parent, _, leaf = each.rpartition(".")
            weight = model._own_weights.of(name).get(each, originals.get(each, getattr(modules[parent], leaf)))
            # Tied weights are one tensor, which safetensors does not write twice.
            weights[each] = weight.detach().clone()
        found[owner] = weights
    return found
