"""Running a model without its frozen part.

The model's own `forward` runs, so nothing is traced or exported. Each frozen call returns at once: with stored features
where the rest needs its output, and with a filler of the right shape where it does not.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from curate.errors import SettingError
from curate_train.forward.blocks import forwarding
from curate_train.transfer.calling import Inputs, call, device_of
from curate_train.transfer.order import Extractor

# The sizes in a form that differ from batch to batch.
ROWS, TOKENS = -1, -2
Flat = tuple[list[Any], TreeSpec]


@dataclass(frozen=True)
class Form:
    """Of a tensor that has one axis for the rows, and at most one for their tokens."""

    sizes: tuple[int, ...]
    dtype: torch.dtype
    layout: tuple[int, ...]  # The axes from the outermost in memory. Views and dropout's masks depend on it.

    @property
    def axes(self) -> list[int]:
        return [self.sizes.index(size) for size in (ROWS, TOKENS) if size in self.sizes]

    def shape(self, rows: int, tokens: int) -> list[int]:
        return [{ROWS: rows, TOKENS: tokens}.get(size, size) for size in self.sizes]

    def rows_first(self, tensor: Tensor) -> Tensor:
        return tensor.movedim(self.axes, list(range(len(self.axes))))

    def restored(self, tensor: Tensor) -> Tensor:
        return self.laid_out(tensor.movedim(list(range(len(self.axes))), self.axes))

    def laid_out(self, tensor: Tensor) -> Tensor:
        return tensor.permute(self.layout).contiguous().movedim(tuple(range(tensor.ndim)), self.layout)


@dataclass(frozen=True)
class Pattern:
    """The inputs, or a call's output. A leaf is the form of a tensor, or a constant."""

    name: str
    leaves: list[Any]
    structure: TreeSpec

    def forms(self) -> dict[str, Form]:
        return {f"{self.name}#{place}": leaf for place, leaf in enumerate(self.leaves) if isinstance(leaf, Form)}


class _Passed(BaseException):
    """Ends a pass at the boundary, whatever the model catches."""


def _irregular(name: str) -> SettingError:
    return SettingError(
        f"Up to {name}, the model takes another path or gives other shapes for some rows than for others, so its "
        "features cannot be cached there. Choose another layer, or train with TransferLearning."
    )


@contextmanager
def _intercepted(extractor: Extractor, answer: Callable[[int, Callable[[], Any]], Any]) -> Iterator[None]:
    """`answer` stands in for each frozen call. It gets the call's number, and a way to make it."""
    calls, done, inside = extractor.calls, 0, False

    def forward(module: nn.Module, real: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        nonlocal done, inside
        if inside or done == len(calls):
            return real(*arguments, **keywords)
        if calls[done] is not module:
            raise _irregular(extractor.name)
        done, inside = done + 1, True
        result = answer(done - 1, partial(real, *arguments, **keywords))
        inside = False
        return result

    with forwarding({module: partial(forward, module, module.forward) for module in calls}):
        yield
    if done < len(calls):
        raise _irregular(extractor.name)


def watch(model: nn.Module, extractor: Extractor, inputs: Inputs, see: Callable[[int, Flat], None]) -> None:
    """Run the frozen part alone. `see` gets the inputs as number 0, and then each call's output.

    It must copy what it keeps, as the next layer may work in place.
    """

    def answer(number: int, run: Callable[[], Any]) -> Any:
        see(number + 1, tree_flatten(output := run()))
        if number == len(extractor.calls) - 1:
            raise _Passed
        return output

    see(0, tree_flatten(inputs))
    with suppress(_Passed), _intercepted(extractor, answer):
        call(model, {name: x.clone() for name, x in inputs.items()})


@dataclass(frozen=True)
class Cut:
    """`patterns` are those of the inputs and of each call, or None for a call that has to run. `kept` is stored."""

    extractor: Extractor
    patterns: Sequence[Pattern | None]
    kept: dict[str, Form]
    solid: bool  # Whether fillers need memory of their own, as the model writes to them or takes views.

    def record(self, model: nn.Module, inputs: Inputs, rows: int, tokens: int) -> Inputs:
        """The features of a batch, with the rows on the first axis and any tokens on the second."""
        features = {}

        def see(number: int, flat: Flat) -> None:
            if (pattern := self.patterns[number]) is None:
                return
            if flat[1] != pattern.structure:
                raise _irregular(self.extractor.name)
            for place, (leaf, value) in enumerate(zip(pattern.leaves, flat[0], strict=True)):
                if not isinstance(leaf, Form):
                    fits = type(value) is type(leaf) and value == leaf
                else:
                    fits = isinstance(value, Tensor) and value.dtype == leaf.dtype
                    fits = fits and list(value.shape) == leaf.shape(rows, tokens)
                if not fits:
                    raise _irregular(self.extractor.name)
                if (name := f"{pattern.name}#{place}") in self.kept:
                    features[name] = leaf.rows_first(value).to("cpu", copy=True)

        watch(model, self.extractor, inputs, see)
        return features

    def replay(self, model: nn.Module, features: Inputs, rows: int, tokens: int, filler: float = math.nan) -> Any:
        """The model's output. NaN as the filler makes any use of it show. The model may write to `features`."""
        device = device_of(model)

        def value(name: str, leaf: Any) -> Any:
            if not isinstance(leaf, Form):
                return leaf
            if name in self.kept:
                return leaf.restored(features[name].to(device))
            fill = filler if leaf.dtype.is_floating_point else int(filler != 0)
            thin = torch.full((), fill, dtype=leaf.dtype, device=device).expand(leaf.shape(rows, tokens))
            return leaf.laid_out(thin) if self.solid else thin

        def built(pattern: Pattern) -> Any:
            leaves = [value(f"{pattern.name}#{place}", leaf) for place, leaf in enumerate(pattern.leaves)]
            return tree_unflatten(leaves, pattern.structure)

        def answer(number: int, run: Callable[[], Any]) -> Any:
            pattern = self.patterns[number + 1]
            return run() if pattern is None else built(pattern)

        assert self.patterns[0] is not None
        with _intercepted(self.extractor, answer):
            return call(model, built(self.patterns[0]))
