"""One label for each row: loss = Σ the rows' losses / number of rows."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from curate.errors import InputError, SettingError
from curate_train.models.parts import evaluating
from curate_train.objectives.objective import CPU_PASS_TOKENS, Loss, Objective, Pass
from curate_train.transfer.calling import device_of, ordinary_attention, scores_of
from curate_train.transfer.config import FineTuneConfiguration
from curate_train.transfer.freezing import is_held
from curate_train.transfer.head import class_names
from curate_train.transfer.rows import Labels, Rows, digest_of
from curate_train.transfer.store import Numbers

Work = tuple[Rows, Numbers]


def in_passes(rows: Rows, numbers: Numbers, pass_tokens: int | None, device: torch.device) -> list[Numbers]:
    """Rows of like length go together, which saves padding. The limit counts the padding too."""
    limit = pass_tokens or (CPU_PASS_TOKENS if rows.is_ragged and device.type == "cpu" else None)
    numbers = numbers[np.argsort(-rows.lengths[numbers], kind="stable")]
    passes = []
    while len(numbers):
        size = max(1, limit // int(rows.lengths[numbers[0]])) if limit else len(numbers)
        passes.append(numbers[:size])
        numbers = numbers[size:]
    return passes


class Labelled(Objective[Work]):
    """`rows` has the rows behind each key of the steps."""

    can_spread = False

    def __init__(self, model: nn.Module, config: FineTuneConfiguration, rows: Mapping[str, Rows]) -> None:
        self.model, self._config, self._rows = model, config, rows
        self._classes = {name: number for number, name in enumerate(class_names(model) or ())}
        self._norms = [each for each in model.modules() if isinstance(each, _BatchNorm) and not is_held(each)]

    def active(self) -> AbstractContextManager[Any]:
        return ordinary_attention()

    def identity(self) -> dict[str, Any]:
        held = [name for name, module in self.model.named_modules() if is_held(module)]
        return {"hash of the frozen layers' names": digest_of(held)[:16], "the list of classes": list(self._classes)}

    def passes(self, micro_batches: Sequence[pa.RecordBatch]) -> list[Pass[Work]]:
        passes = []
        for batch in filter(len, micro_batches):
            rows, numbers = self._rows[batch.schema.names[0]], np.array(batch[0])
            # To cut a micro-batch would change the statistics of a batch norm.
            is_whole = any(norm.training for norm in self._norms)
            parts = [numbers] if is_whole else in_passes(rows, numbers, self._config.pass_tokens, device_of(self.model))
            passes += [Pass((rows, x), len(x), int(rows.lengths[x].sum()), rows.origins(x)) for x in parts]
        return passes

    def loss(self, data: Work) -> Loss:
        rows, numbers = data
        with ExitStack() as stack:
            # The one row that an epoch may leave over has no statistics of its own.
            for norm in self._norms if len(numbers) == 1 < self._config.batch_size else ():
                stack.enter_context(evaluating(norm))
            output, labels = rows.run(self.model, numbers)
        scores = self._checked(scores_of(output), len(numbers))
        targets = self._targets(labels, scores, data).to(scores.device)
        if self._config.loss == "mse":
            return Loss(functional.mse_loss(scores, targets, reduction="none").mean(1))
        if self._config.loss == "cross_entropy":
            losses, right = functional.cross_entropy(scores, targets, reduction="none"), scores.argmax(1) == targets
        else:
            losses = functional.binary_cross_entropy_with_logits(scores, targets, reduction="none").mean(1)
            right = ((scores > 0) == (targets > 0.5)).all(1)
        return Loss(losses, {"accuracy": (right.sum(), len(numbers))})

    def _checked(self, scores: Tensor, count: int) -> Tensor:
        loss = self._config.loss
        if scores.ndim not in (1, 2) or len(scores) != count:
            raise SettingError(
                f"The model must give a vector for each row, and gives {list(scores.shape)} for {count}."
            )
        if loss != "mse" and type(scores.grad_fn).__name__.startswith(("SoftmaxBackward", "SigmoidBackward")):
            raise SettingError(f"The model ends in a softmax or a sigmoid, and {loss} takes logits. Leave that out.")
        scores = scores.reshape(count, -1).float()
        if loss == "cross_entropy" and scores.shape[1] == 1:
            raise SettingError("The head has one output. Give it one for each class, or choose another loss.")
        return scores

    def _targets(self, labels: Labels, scores: Tensor, data: Work) -> Tensor:
        loss, width = self._config.loss, scores.shape[1]

        def refuse_first(wrong: Tensor, problem: str) -> None:
            if wrong.any():
                assert labels is not None
                place = int(wrong.nonzero()[0, 0])
                label = labels[place] if isinstance(labels, list) else labels[place].tolist()
                raise InputError(f"{data[0].origins(data[1])[place]}: the label {label!r} {problem}")

        if isinstance(labels, list):
            targets = torch.tensor([self._classes.get(name, -1) for name in labels])
            known = ", ".join(list(self._classes)[:20]) or "they have no names"
            refuse_first(targets < 0, f"is none of the head's classes ({known}). Give replace_head the list of names.")
            if loss != "cross_entropy":
                raise SettingError(f"The labels are names of classes, and {loss} takes numbers. Use cross_entropy.")
        else:
            assert labels is not None
            targets = labels.reshape(len(labels), -1)
            if targets.shape[1] != (wanted := 1 if loss == "cross_entropy" else width):
                raise InputError(f"With this head, {loss} takes {wanted} for a row's label, not {targets.shape[1]}.")
        if loss == "cross_entropy":
            targets = targets.reshape(-1)
            wrong = (targets.long() != targets) | (targets < 0) | (targets.long() >= width)
            refuse_first(wrong, f"is not a class from 0 to {width - 1}. Use replace_head, or another loss.")
            return targets.long()
        if loss == "binary_cross_entropy":
            refuse_first((targets.float() < 0) | (targets.float() > 1), "is not between 0 and 1.")
        return targets.float()
