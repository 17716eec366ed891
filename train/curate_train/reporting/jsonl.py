"""metrics.jsonl: one line for each optimizer step, after one for the evaluation at the start."""

import json
import math
from contextlib import suppress
from itertools import count
from pathlib import Path

from curate.errors import CurateError
from curate_train.loop.callbacks import Bystander, Record, TrainingRun
from curate_train.reporting.records import so_far

FORMAT_VERSION = 1


class MetricsFile(Bystander):
    def __init__(self, folder: Path) -> None:
        self._path = folder / "metrics.jsonl"

    def on_train_begin(self, run: TrainingRun) -> None:
        """Written anew from the checkpoint, so that the steps which a kill undid do not stand twice."""
        if run.resumed_from is None:
            self._set_aside()
        self._write(so_far(run), "w")

    def on_evaluate(self, run: TrainingRun, figures: Record) -> None:
        if run.step == 0:
            self.on_step_end(run, figures)

    def on_step_end(self, run: TrainingRun, record: Record) -> None:
        self._write([record], "a")

    def _set_aside(self) -> None:
        """A file that is there already is another run's, or the user's."""
        with suppress(OSError):  # Writing reports it.
            if self._path.stat().st_size:
                names = (self._path.with_suffix(f".{number}.jsonl") for number in count(1))
                self._path.rename(next(name for name in names if not name.exists()))

    def _write(self, records: list[Record], mode: str) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open(mode) as file:
                file.writelines(map(_line, records))
        except OSError as error:
            raise CurateError(f"{self._path} cannot be written ({error}). Choose another log_dir.") from error


def _line(record: Record) -> str:
    """JSON has no NaN. Each line has the version, as a reader may see only the end of the file."""
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
    return json.dumps(finite | {"format_version": FORMAT_VERSION}) + "\n"
