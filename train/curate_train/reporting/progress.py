"""Progress on stderr: a bar on a terminal, and elsewhere a plain line now and then."""

import sys
import time
from statistics import fmean
from typing import TYPE_CHECKING

from curate_train.loop.callbacks import Bystander, Callback, Record, TrainingRun
from curate_train.reporting.records import losses_by_set

if TYPE_CHECKING:
    from rich.console import Console

_RECENT_STEPS = 20
_LINE_EVERY_SECONDS = 30


def progress_display() -> Callback:
    try:
        from rich.console import Console
    except ImportError:
        return ProgressLines()
    console = Console(stderr=True)
    return ProgressBar(console) if console.is_interactive and console.file.isatty() else ProgressLines()


def status(run: TrainingRun) -> str:
    """From the run's records alone, so that it is right from the moment of a resume. Evaluations are not timed."""
    parts = [f"step {run.step}/{run.total_steps}"]
    last, held_out = (records[-1] if records else {} for records in (run.history, run.evaluations))
    # The loss of a policy gradient stays near 0, and tells nothing.
    name = "reward" if "reward" in last or "eval_reward" in held_out else "loss"
    if last:
        parts.append("skipped" if "skipped" in last or last[name] is None else f"{name} {last[name]:.4f}")
    if by_set := losses_by_set(held_out):
        parts += [f"{part} {loss:.4f}" for part, loss in by_set.items()]
    elif (figure := held_out.get(f"eval_{name}")) is not None:
        parts.append(f"eval {figure:.4f}")
    if (accuracy := held_out.get("eval_accuracy")) is not None:
        parts.append(f"accuracy {accuracy:.1%}")
    if recent := run.history[-_RECENT_STEPS:]:
        seconds = fmean(record["seconds"] for record in recent)
        parts.append(f"{fmean(record['tokens'] for record in recent) / seconds:,.0f} tokens/s")
        minutes, rest = divmod(round(seconds * (run.total_steps - run.step)), 60)
        parts.append(f"{minutes // 60}:{minutes % 60:02}:{rest:02} left")
    return "  ".join(parts)


class ProgressBar(Bystander):
    def __init__(self, console: "Console") -> None:
        from rich.progress import BarColumn, Progress, TextColumn
        from rich.table import Column

        text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
        # What a callback prints must stay on stdout when that is a file.
        self._bar = Progress(
            BarColumn(), text, console=console, refresh_per_second=2, redirect_stdout=sys.stdout.isatty()
        )

    def on_train_begin(self, run: TrainingRun) -> None:
        self._task = self._bar.add_task(status(run), total=run.total_steps, completed=run.step)
        self._bar.start()

    def on_evaluate(self, run: TrainingRun, figures: Record) -> None:
        self.on_step_end(run, figures)

    def on_step_end(self, run: TrainingRun, record: Record) -> None:
        self._bar.update(self._task, description=status(run), completed=run.step)

    def on_train_end(self, run: TrainingRun) -> None:
        self._bar.stop()


class ProgressLines(Bystander):
    """At the start, after the first step and the last, and in between at most twice a minute."""

    def on_train_begin(self, run: TrainingRun) -> None:
        self._first = run.step + 1
        self._show(run)

    def on_evaluate(self, run: TrainingRun, figures: Record) -> None:
        if run.step == 0:
            self._show(run)

    def on_step_end(self, run: TrainingRun, record: Record) -> None:
        if run.step == self._first or time.monotonic() - self._shown_at >= _LINE_EVERY_SECONDS:
            self._show(run)

    def on_train_end(self, run: TrainingRun) -> None:
        if run.step != self._shown_step:
            self._show(run)

    def _show(self, run: TrainingRun) -> None:
        print(status(run), file=sys.stderr, flush=True)
        self._shown_at, self._shown_step = time.monotonic(), run.step
