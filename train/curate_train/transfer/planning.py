"""Finding, on a few rows, what crosses the frozen boundary, and proving that the rest needs nothing else.

A tensor is left out only if the model's output is the same with NaN in its place and with zeros, in both modes. So a
skip connection is stored even while the gate on it is still zero.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from curate.errors import SettingError
from curate_train.models.parts import agree, evaluating
from curate_train.precision.policy import compute_dtype
from curate_train.transfer.calling import Inputs, call, device_of, scores_of
from curate_train.transfer.cut import ROWS, TOKENS, Cut, Flat, Form, Pattern, watch
from curate_train.transfer.order import Extractor
from curate_train.transfer.rows import Rows
from curate_train.transfer.store import Numbers

_WAY_OUT = "Choose another layer, or train with TransferLearning, which caches nothing."


@contextmanager
def _on_trial(model: nn.Module) -> Iterator[None]:
    """Trials leave no trace in the statistics or the generators. A head that starts at zero would pass any of them."""
    device = device_of(model)
    zeros = [weight for weight in model.parameters() if weight.requires_grad and not weight.any()]
    saved = [(tensor, tensor.detach().clone()) for tensor in (*zeros, *model.buffers())]
    with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []), evaluating(model):
        try:
            torch.manual_seed(0)
            for weight in zeros:
                weight.normal_(std=0.05)
            yield
        finally:
            for tensor, value in saved:
                tensor.copy_(value)


def _trial_rows(rows: Rows) -> tuple[Numbers, Numbers]:
    """Two batches that differ in their number of rows and, if they can, in their length. The first has padding."""
    order = np.argsort(rows.lengths, kind="stable")
    longer = order[rows.lengths[order] > rows.lengths[order[0]]]
    other = longer[len(longer) // 2] if len(longer) else order[-1]
    return np.array([other, order[0]]), order[[0, 0, 0]]


def _form(one: Tensor, other: Any, sizes: dict[tuple[int, int], int]) -> Form | None:
    if not isinstance(other, Tensor) or (one.ndim, one.dtype) != (other.ndim, other.dtype) or not one.numel():
        return None
    found = tuple(a if a == b else sizes.get((a, b), 0) for a, b in zip(one.shape, other.shape, strict=True))
    layout = tuple(sorted(range(one.ndim), key=lambda axis: -one.stride()[axis]))
    return Form(found, one.dtype, layout) if found.count(ROWS) == 1 and found.count(TOKENS) < 2 and all(found) else None


def _pattern(name: str, one: Flat, other: Flat, sizes: dict[tuple[int, int], int]) -> Pattern | None:
    """None for what cannot be stored by row, such as positions that all rows share."""
    if one[1] != other[1]:
        return None
    leaves: list[Any] = []
    for a, b in zip(one[0], other[0], strict=True):
        if isinstance(a, Tensor) and (form := _form(a, b, sizes)):
            leaves.append(form)
        elif isinstance(a, int | float | str | None) and not isinstance(b, Tensor) and a == b:
            leaves.append(a)
        else:
            return None
    return Pattern(name, leaves, one[1])


def _outlines(model: nn.Module, extractor: Extractor, inputs: Inputs) -> list[Flat]:
    seen: list[Flat] = []

    def see(number: int, flat: Flat) -> None:
        seen.append(([x.to("meta") if isinstance(x, Tensor) else x for x in flat[0]], flat[1]))

    watch(model, extractor, inputs, see)
    return seen


def _patterns(model: nn.Module, extractor: Extractor, rows: Rows) -> list[Pattern | None]:
    batches = _trial_rows(rows)
    one, other = (_outlines(model, extractor, rows.read(numbers)[0]) for numbers in batches)
    longest, shortest = (int(rows.lengths[numbers].max()) for numbers in batches)
    sizes = {(2, 3): ROWS, (longest, shortest): TOKENS}
    paths = {module: name for name, module in model.named_modules()}
    names = ["inputs", *(f"{number} {paths[module]}" for number, module in enumerate(extractor.calls))]
    patterns = [_pattern(name, a, b, sizes) for name, a, b in zip(names, one, other, strict=True)]
    if patterns[0] is None:
        raise SettingError("Features can be cached only for rows of one shape, or of text. Resize or pad the rows.")
    if patterns[-1] is None:
        raise SettingError(f"What {extractor.name} returns cannot be stored row by row. {_WAY_OUT}")
    return patterns


class _Trial:
    def __init__(self, model: nn.Module, whole: Cut, rows: Rows) -> None:
        self._model, self._numbers = model, _trial_rows(rows)[0]
        self._lengths, inputs = rows.lengths[self._numbers], rows.read(self._numbers)[0]
        self._size = len(self._numbers), int(self._lengths.max())
        self.features = whole.record(model, inputs, *self._size)
        self._outputs = {}
        for training in (False, True):
            with self._in_mode(training):
                self._outputs[training] = scores_of(call(model, {name: x.clone() for name, x in inputs.items()}))
        if not self._outputs[False].isfinite().all():
            raise SettingError(f"The model's output is not finite on {' or '.join(rows.origins(self._numbers))}.")

    @contextmanager
    def _in_mode(self, training: bool) -> Iterator[None]:
        before = [(buffer, buffer.clone()) for buffer in self._model.buffers()] if training else []
        torch.manual_seed(0)
        try:
            with evaluating(self._model, training):
                yield
        finally:
            for buffer, value in before:
                buffer.copy_(value)

    def passes(self, cut: Cut, features: Inputs | None = None) -> bool:
        for training, filler in ((False, math.nan), (False, 0.0), (True, math.nan)):
            copies = {name: (features or self.features)[name].clone() for name in cut.kept}
            try:
                with self._in_mode(training):
                    ours = scores_of(cut.replay(self._model, copies, *self._size, filler)).float()
            except Exception:  # The model's own code may refuse a filler in any way.
                return False
            theirs = self._outputs[training]
            tolerance = 1e-4 if compute_dtype(theirs).itemsize >= 4 else 1e-2
            if ours.shape != theirs.shape or not (ours - theirs).abs().max() <= tolerance * theirs.abs().max():
                return False
        return True

    def padded_as_stored(self, cut: Cut) -> Inputs:
        """Padding is not stored. It comes back as zeros, or for the inputs as it was."""
        padding = torch.from_numpy(np.arange(self._size[1]) >= self._lengths[:, None])
        features = {name: self.features[name].clone() for name in cut.kept}
        for name, form in cut.kept.items():
            if TOKENS in form.sizes and not name.startswith("inputs#"):
                features[name][padding] = 0
        return features

    def is_by_row(self, cut: Cut, rows: Rows) -> bool:
        """Whether the shorter row has the same features beside itself as beside the other."""
        length = int(self._lengths[1])
        alone = cut.record(self._model, rows.read(self._numbers[[1, 1]])[0], 2, length)
        beside = {
            name: self.features[name][1:, :length] if TOKENS in form.sizes else self.features[name][1:]
            for name, form in cut.kept.items()
        }
        with torch.autocast("cpu", enabled=torch.is_autocast_enabled(device_of(self._model).type)):
            return all(agree(alone[name][1:], beside[name]) for name in alone)


def _may_go(name: str, form: Form, inputs: dict[str, Form]) -> bool:
    """Ids and masks cost little, and a trial row may not show what they do."""
    is_small_input = name in inputs and len(inputs) > 1 and len(form.sizes) <= 2
    return (form.dtype.is_floating_point or form.dtype == torch.uint8) and not is_small_input


def plan_cut(model: nn.Module, extractor: Extractor, rows: Rows) -> Cut:
    with _on_trial(model):
        patterns = _patterns(model, extractor, rows)
        forms = {name: form for pattern in patterns if pattern for name, form in pattern.forms().items()}
        assert patterns[0] is not None and patterns[-1] is not None
        inputs, last = patterns[0].forms(), patterns[-1].forms()
        whole = Cut(extractor, patterns, forms, solid=True)
        trial = _Trial(model, whole, rows)
        usual = {name: form for name, form in forms.items() if name in last or not _may_go(name, form, inputs)}
        cut = next((cut for cut in (replace(whole, kept=usual), whole) if trial.passes(cut)), None)
        if cut is None:
            raise SettingError(
                f"The layers up to {extractor.name} do more than return tensors, or give other ones each time: with "
                f"their outputs put back, the model's differs. {_WAY_OUT}"
            )
        for name in [name for name, form in cut.kept.items() if _may_go(name, form, inputs)]:
            fewer = replace(cut, kept={other: form for other, form in cut.kept.items() if other != name})
            cut = fewer if fewer.kept and trial.passes(fewer) else cut
        cut = thin if trial.passes(thin := replace(cut, solid=False)) else cut
        if not trial.is_by_row(cut, rows):
            raise SettingError(
                f"Up to {extractor.name}, a row's features depend on the other rows of its batch or on its padding, "
                f"as with a batch norm that keeps no statistics, or a model that takes no attention_mask. {_WAY_OUT}"
            )
        if not trial.passes(cut, trial.padded_as_stored(cut)):
            raise SettingError(f"The layers after {extractor.name} read the padding, which is not cached. {_WAY_OUT}")
    return cut
