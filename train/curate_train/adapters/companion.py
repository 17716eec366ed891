"""The part of an adapter that belongs to no single layer: virtual tokens, shared matrices, or a schedule."""

from typing import Any

from torch import Tensor, nn

from curate_train.loop.hooks import StepHooks


class Companion(nn.Module, StepHooks):
    def _stored(self) -> dict[str, Tensor]:
        """Its own tensors, by their whole keys in peft's files."""
        return {}

    def before_call(self) -> None:
        """Before each forward pass of the `PeftModel`, while this adapter is active."""

    def after_call(self) -> None:
        """Whatever became of it."""

    def call(self, model: Any, *arguments: Any, **keywords: Any) -> Any:
        """The wrapped model's forward pass, while this adapter is active."""
        return model(*arguments, **keywords)

    def generate(self, model: Any, *arguments: Any, **keywords: Any) -> Any:
        return model.generate(*arguments, **keywords)
