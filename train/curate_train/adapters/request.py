"""One call of a model with `adapter_names`: what may share a batch, and what is refused."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from curate.errors import SettingError
from curate_train.adapters.companion import Companion
from curate_train.adapters.layer import AdaptedLayer
from curate_train.adapters.routing import Parts, Route, following

if TYPE_CHECKING:
    from curate_train.adapters.model import PeftModel

_INPUTS = ("input_ids", "inputs", "inputs_embeds")


class Choice(NamedTuple):
    """An adapter that is ready to run on one model."""

    parts: Parts
    companion: Companion | None = None


BASE = Choice({})


class Request:
    """`names` has an entry for each row, or is one entry for all. `find` is asked once for each, and not for None."""

    def __init__(
        self, model: nn.Module, paths: Mapping[AdaptedLayer, str], names: Any, find: Callable[[Any], Choice]
    ) -> None:
        self._model, self._paths = model, paths
        is_list = isinstance(names, Sequence) and not isinstance(names, str)
        rows = list(names) if is_list else [names]
        self._count = len(rows) if is_list else None
        try:
            numbers = {name: number for number, name in enumerate(dict.fromkeys(rows))}
        except TypeError:
            numbers = {}
        if not numbers:
            raise SettingError(f"adapter_names must be a name, or a list with a name or None for each row: {names!r}.")
        self._owners = [numbers[name] for name in rows]
        self._choices = [BASE if name is None else find(name) for name in numbers]
        for name, choice in zip(numbers, self._choices, strict=True):
            if len(numbers) > 1 and _takes_the_call(choice.companion):
                raise SettingError(f"The adapter {name!r} has virtual tokens, so it needs a batch of its own.")

    def call(self, *arguments: Any, **keywords: Any) -> Any:
        self._check_count(arguments, keywords)
        # Its second run comes in the backward pass, when the rows' adapters are forgotten.
        trains = self._model.training and torch.is_grad_enabled()
        if trains and any(vars(each).get("gradient_checkpointing") for each in self._model.modules()):
            raise SettingError("adapter_names needs model.eval() while transformers' gradient checkpointing is on.")
        with following(self.route(repeated=False)), ExitStack() as stack:
            for companion in filter(None, (choice.companion for choice in self._choices)):
                companion.before_call()
                stack.callback(companion.after_call)
            return (self._choices[0].companion or Companion()).call(self._model, *arguments, **keywords)

    def generate(self, *arguments: Any, **keywords: Any) -> Any:
        self._check_count(arguments, keywords)
        with following(self.route(repeated=True)):
            return (self._choices[0].companion or Companion()).generate(self._model, *arguments, **keywords)

    def route(self, repeated: bool) -> Route:
        return Route(self._model, self._paths, [choice.parts for choice in self._choices], self._owners, repeated)

    def _check_count(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        given = (*arguments[:1], *map(keywords.get, _INPUTS), *arguments[1:], *keywords.values())
        # With no input, `generate` begins one row.
        rows = next((len(each) for each in given if isinstance(each, Tensor) and each.ndim), 1)
        if self._count not in (None, rows):
            raise SettingError(
                f"adapter_names has {self._count} entries, and the batch has {rows} rows. Give one for each row, "
                "whatever the number of beams, or one name and no list."
            )


def _takes_the_call(companion: Companion | None) -> bool:
    kind = Companion if companion is None else type(companion)
    return kind.call is not Companion.call or kind.generate is not Companion.generate


def request_of(model: "PeftModel", names: str | Sequence[str | None]) -> Request:
    """With the model's own adapters."""

    def find(name: str) -> Choice:
        return Choice(model._adapters(model._check_name(name)), model._companion(name))

    request = Request(model.wrapped, {layer: path for path, layer in model._layers.items()}, names, find)
    # The model's own weights are those of the active adapter, for every row.
    if (named := {names} if isinstance(names, str) else set(names)) != {model.active_adapter}:
        for name in named | {model.active_adapter}:
            if name is not None and model._own_weights.of(name):
                raise SettingError(
                    f"The adapter {name!r} trains biases or whole modules, which all rows share. It runs only as the "
                    "active adapter, and while it is active no other does: use set_active_adapter."
                )
    return request
