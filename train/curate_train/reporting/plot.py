"""The curves of a run, as one picture with a panel for each metric."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from curate.errors import CurateError, SettingError, install_hint
from curate_train.loop.callbacks import Bystander, Record, TrainingRun
from curate_train.reporting.records import finite_numbers

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Series = dict[int, float]
_FIRST = {
    "loss": "loss",
    "learning_rate": "learning rate",
    "grad_norm": "gradient norm",
    "tokens_per_second": "tokens/s",
}
_BOOKKEEPING = r"step|epoch|seconds|tokens(_(?!per_).+)?"
_SMOOTH_FROM_STEPS = 200


class CurvesFile(Bystander):
    def __init__(self, folder: Path) -> None:
        self._path = folder / "curves.png"

    def on_train_end(self, run: TrainingRun) -> None:
        try:
            if run.history:
                plot_curves(run.history, run.evaluations, self._path)
        except Exception as error:  # It would take the place of the run's own error, or of its result.
            logging.getLogger("curate").warning(f"{self._path} was not drawn: {error}")


def plot_curves(history: Sequence[Record], evaluations: Sequence[Record], path: Path) -> None:
    """In the format that the suffix names. A value that is missing or not finite leaves a gap."""
    figure = draw_curves(history, evaluations)
    if (kind := path.suffix[1:].lower()) not in (kinds := figure.canvas.get_supported_filetypes()):
        raise SettingError(f"{path} must end in the name of a format: {', '.join(kinds)}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, format=kind)
    except OSError as error:
        raise CurateError(f"{path} cannot be written ({error}).") from error


def draw_curves(history: Sequence[Record], evaluations: Sequence[Record]) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise CurateError(f"Plots need matplotlib. {install_hint('train')}") from error

    trained = {name: series for name, series in _series(history).items() if not name.startswith("eval_")}
    held_out = {name.removeprefix("eval_"): series for name, series in _series(evaluations).items()}
    names = [name for name in _FIRST | trained | held_out if not re.fullmatch(_BOOKKEEPING, name)]
    columns = 2 if len(names) <= 6 else 3
    rows = -(-len(names) // columns)
    figure = Figure(figsize=(5 * columns, 3 * rows), dpi=100, layout="constrained")
    steps = [record["step"] for record in history]
    skipped = [record["step"] for record in history if "skipped" in record]
    for place, name in enumerate(names):
        axes = figure.add_subplot(rows, columns, place + 1, sharex=figure.axes[0] if place else None)
        _panel(axes, steps, trained.get(name, {}), held_out.get(name, {}), smooth=name != "learning_rate")
        axes.set_title(_FIRST.get(name, name), loc="left", parse_math=False)
        if name == "loss" and skipped:
            along_the_foot = axes.get_xaxis_transform()
            axes.plot(skipped, [0.03] * len(skipped), "x", color="C3", label="skipped", transform=along_the_foot)
        if name in held_out or (name == "loss" and skipped):
            axes.legend(frameon=False, loc="upper right")
        if name in _FIRST and name != "loss":
            axes.set_ylim(0, 1.05 * max(trained.get(name, {}).values(), default=0) or 1)
    return figure


def _series(records: Sequence[Record]) -> dict[str, Series]:
    found: dict[str, Series] = defaultdict(dict)
    for record in records:
        for name, value in finite_numbers(record).items():
            found[name][record["step"]] = value
    return found


def _panel(axes: "Axes", steps: list[int], trained: Series, held_out: Series, smooth: bool) -> None:
    smooth = smooth and len(trained) >= _SMOOTH_FROM_STEPS
    if trained:
        values = [trained.get(step, np.nan) for step in steps]
        # The dots show a value between two gaps, which has no line.
        axes.plot(steps, values, "-" if smooth else ".-", color="C0", alpha=0.25 if smooth else 1, ms=3, label="train")
    if smooth:
        window = np.full(len(trained) // 50, 1 / (len(trained) // 50))
        axes.plot(*(np.convolve(list(part), window, "valid") for part in (trained, trained.values())), color="C0")
    if held_out:
        axes.plot(list(held_out), list(held_out.values()), "o--", color="C1", ms=4, label="held out")
    axes.set_xlabel("step")
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
