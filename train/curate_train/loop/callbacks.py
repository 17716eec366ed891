"""What a run shows of itself: to callbacks while it goes on, and to the caller when it has ended."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from curate.errors import SettingError
from curate_train.loop.config import LoopConfig

Record = dict[str, Any]


@dataclass
class TrainingRun:
    """A run as callbacks see it, and as `train` returns it. Its records include those from before a resume.

    Args:
        model: The model that trains.
        config: The trainer's settings.
        total_steps: The optimizer steps that the run is to take.
        history: One dict for each optimizer step, with `step`, `loss` and the other figures.
        evaluations: One dict for each evaluation, with its `step`.
        resumed_from: The checkpoint that it went on from, if any.
        last_checkpoint: The newest checkpoint.
        best_checkpoint: The one with the best `best_metric`, once the run has ended.
        stopped: None, "early" or "requested".
    """

    model: nn.Module = field(repr=False)
    config: LoopConfig = field(repr=False)
    total_steps: int
    history: list[Record] = field(default_factory=list, repr=False)
    evaluations: list[Record] = field(default_factory=list, repr=False)
    resumed_from: Path | None = None
    last_checkpoint: Path | None = None
    best_checkpoint: Path | None = None
    stopped: str | None = None

    @property
    def step(self) -> int:
        """The optimizer steps so far."""
        return len(self.history)

    def stop(self) -> None:
        """End after this step, with a checkpoint from which the same command goes on."""
        self.stopped = "requested"

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the curves, in the format that the file's suffix names."""
        from curate_train.reporting.plot import plot_curves

        plot_curves(self.history, self.evaluations, Path(path).expanduser())


class Callback:
    """Watches or stops a run. Override the methods that you need, and give the trainer `callbacks=[...]`.

    Every rank calls its own callbacks, with the same figures. Within them `run.model` is in evaluation mode and under
    the run's autocast, so it can be called, or generate.
    """

    def on_train_begin(self, run: TrainingRun) -> None:
        """Called before the first step, and after any resume."""

    def on_evaluate(self, run: TrainingRun, figures: Record) -> None:
        """Numbers added to `figures`, under names that begin with `eval_`, are recorded and can be `best_metric`."""

    def on_step_end(self, run: TrainingRun, record: Record) -> None:
        """Called with the step's record: after its evaluation, if it has one, and before its checkpoint."""

    def on_train_end(self, run: TrainingRun) -> None:
        """Called last, also when the run fails or is interrupted."""


class Bystander(Callback):
    """Does not call the model after a step, so that the loop need not switch its mode while a GPU stands idle."""


def make_plain(record: Record, author: Callback) -> None:
    """Records go into logs and checkpoints as JSON, and callbacks add tensors and NumPy's numbers to them."""
    for name, value in record.items():
        if isinstance(value, Tensor | np.ndarray | np.generic):
            record[name] = value = value.tolist()
        try:
            json.dumps(value)
        except (TypeError, ValueError) as error:
            raise SettingError(f"{type(author).__name__} recorded {name!r}, which is not JSON ({error}).") from None
