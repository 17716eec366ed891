"""TensorBoard's events: `train/loss`, `eval/loss` and every other number in a step's record."""

import time
from pathlib import Path

from curate.errors import CurateError, install_hint
from curate_train.loop.callbacks import Bystander, Record, TrainingRun
from curate_train.reporting.records import finite_numbers, so_far

_SUFFIX = ".curate"


class TensorBoardEvents(Bystander):
    def __init__(self, folder: Path) -> None:
        try:
            from tensorboard.compat.proto import event_pb2
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        except ImportError as error:
            raise CurateError(f"tensorboard=True needs TensorBoard. {install_hint('tensorboard')}") from error
        self._folder, self._messages, self._writer_type = folder, event_pb2, EventFileWriter

    def on_train_begin(self, run: TrainingRun) -> None:
        """Written anew from the checkpoint: a kill leaves steps that it undid, and loses those not yet flushed."""
        for earlier in self._folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
            earlier.unlink()
        self._writer = self._writer_type(str(self._folder), flush_secs=10, filename_suffix=_SUFFIX)
        # This makes a TensorBoard that is open forget what it has read.
        restart = self._messages.SessionLog(status=self._messages.SessionLog.START)
        clock = time.time() - sum(record["seconds"] for record in run.history)
        self._writer.add_event(self._messages.Event(wall_time=clock, step=0, session_log=restart))
        for record in so_far(run):
            clock += record.get("seconds", 0)
            self._write(record, clock)

    def on_evaluate(self, run: TrainingRun, figures: Record) -> None:
        if run.step == 0:
            self._write(figures, time.time())

    def on_step_end(self, run: TrainingRun, record: Record) -> None:
        self._write(record, time.time())

    def on_train_end(self, run: TrainingRun) -> None:
        self._writer.close()

    def _write(self, record: Record, clock: float) -> None:
        event = self._messages.Event(wall_time=clock, step=record["step"])
        for name, value in finite_numbers(record).items():
            if name != "step":
                tag = f"eval/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"train/{name}"
                event.summary.value.add(tag=tag, simple_value=value)
        self._writer.add_event(event)
