"""metrics.jsonl: one line for each optimizer step, after one for the evaluation at the start."""

import json
import math
from pathlib import Path

from curate_train.loop.callbacks import Callback, Record, TrainingRun


class MetricsFile(Callback):
    def __init__(self, folder: Path) -> None:
        self._path = folder / "metrics.jsonl"

    def on_train_begin(self, run: TrainingRun) -> None:
        """Written anew from the checkpoint, so that the steps which a kill undid do not stand twice."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        first = [figures for figures in run.evaluations if figures["step"] == 0]
        self._path.write_text("".join(map(_line, first + run.history)))

    def on_evaluate(self, run: TrainingRun, figures: Record) -> None:
        if run.step == 0:
            self.on_step_end(run, figures)

    def on_step_end(self, run: TrainingRun, record: Record) -> None:
        with self._path.open("a") as file:
            file.write(_line(record))


def _line(record: Record) -> str:
    """JSON has no NaN."""
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
    return json.dumps(finite) + "\n"
