"""A second model that only judges: a reference, a reward model or a teacher."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from curate.errors import SettingError
from curate_train.forward.packed import PackedModel
from curate_train.forward.scores import Scorer
from curate_train.fused.swap import fused_layers
from curate_train.models.parts import evaluating, transformer_of
from curate_train.models.tokenizer import tokenizer_of
from curate_train.precision.policy import compute_dtype, master_weights


@contextmanager
def frozen(model: PackedModel | Scorer, device: torch.device, fuse: bool) -> Iterator[None]:
    """On `device`, in the format of the autocast that is in force. All but the move is undone afterwards."""
    with ExitStack() as stack:
        for weight in model.model.to(device).parameters():
            stack.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(False)
        stack.enter_context(master_weights(model.model, compute_dtype(torch.empty(0, device=device)), trains=False))
        stack.enter_context(evaluating(model.model))
        if fuse:
            stack.enter_context(fused_layers(model.model))
        stack.enter_context(model.active())
        yield


def check_apart(trained: nn.Module, other: nn.Module, role: str) -> None:
    """Refuse a model that would change along with the trained one, or that reads its ids as other words."""
    check_unshared(trained, other, role)
    if not same_vocabulary(trained, other):
        raise SettingError(f"The {role} has another vocabulary than the model that trains. It must have the same.")


def check_unshared(trained: nn.Module, other: nn.Module, role: str) -> None:
    if transformer_of(other) is transformer_of(trained) or not set(other.parameters()).isdisjoint(
        weight for weight in trained.parameters() if weight.requires_grad
    ):
        raise SettingError(
            f"The {role} shares weights with the model that trains, so it would change too. Adapters go into a model "
            "in place. Load a second copy."
        )


def same_vocabulary(*models: nn.Module) -> bool:
    """If one of two has no tokenizer, only the sizes can be compared."""
    ours, theirs = map(tokenizer_of, models)
    sizes = {transformer_of(model).get_input_embeddings().weight.shape[0] for model in models}
    return len(sizes) == 1 if ours is None or theirs is None else bool(ours.get_vocab() == theirs.get_vocab())
