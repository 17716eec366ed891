import io
import json
import math
import sys

import pyarrow as pa
import pytest
import torch
from matplotlib.image import imread
from rich.console import Console
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import LlamaConfig, LlamaForCausalLM

from curate import CurateError
from curate_train import Callback, SFTConfig, SFTTrainingPipeline, TrainingRun
from curate_train.reporting import plot
from curate_train.reporting.progress import ProgressBar, status


class Interrupt(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, run, record):
        if run.step == self.step:
            raise KeyboardInterrupt


@pytest.fixture
def train(tmp_path):
    ids = torch.randint(32, (8, 6), generator=torch.Generator().manual_seed(0)).tolist()
    rows = pa.table({"input_ids": ids, "loss_mask": [[True] * 6] * 8})

    def run(*callbacks, **settings):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes))
        usual = {"batch_size": 2, "max_steps": 6, "save_every_n_steps": 2, "checkpoint_dir": tmp_path}
        return SFTTrainingPipeline(model, SFTConfig(**usual | settings), callbacks=callbacks).train(rows, rows)

    return run


def logged(folder):
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert {record.pop("format_version") for record in records} <= {1}
    return records


def scalars(events, tag):
    return [(event.step, event.value) for event in events.Reload().Scalars(tag)]


def test_after_an_interrupt_and_a_resume_each_step_stands_once_everywhere(train, tmp_path, capsys):
    with pytest.raises(KeyboardInterrupt):
        train(Interrupt(4), tensorboard=True)
    assert imread(tmp_path / "curves.png").std() > 0
    assert [line["step"] for line in logged(tmp_path)] == [0, 1, 2, 3]
    assert [step for step, _ in scalars(EventAccumulator(str(tmp_path)), "train/loss")] == [1, 2, 3]
    capsys.readouterr()

    run = train(tensorboard=True)
    assert run.resumed_from.name == "step-00000002"
    assert logged(tmp_path) == [run.evaluations[0], *run.history]
    assert [line["step"] for line in logged(tmp_path)] == list(range(7))
    events = EventAccumulator(str(tmp_path), purge_orphaned_data=False)
    assert scalars(events, "train/loss") == [(r["step"], pytest.approx(r["loss"])) for r in run.history]
    assert scalars(events, "eval/loss") == [(r["step"], pytest.approx(r["eval_loss"])) for r in run.evaluations]
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("step")]
    assert lines[0].startswith(f"step 2/6  loss {run.history[1]['loss']:.4f}")
    assert lines[-1].startswith(f"step 6/6  loss {run.history[5]['loss']:.4f}  eval {run.history[5]['eval_loss']:.4f}")


def test_nothing_is_shown_or_written_unless_asked_for(train, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert train(checkpoint_dir=None, progress=False).step == 6
    assert capsys.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


def test_a_missing_tensorboard_is_an_error_before_the_first_step(train, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto", None)
    with pytest.raises(CurateError, match=r"pip install '\.\[tensorboard\]'"):
        train(tensorboard=True)
    assert not list(tmp_path.iterdir())


def test_a_failing_plot_hides_neither_an_error_nor_a_result(train, monkeypatch, caplog):
    monkeypatch.setattr(plot, "draw_curves", lambda *_: 1 / 0)
    with pytest.raises(KeyboardInterrupt):
        train(Interrupt(3))
    assert train().step == 6
    assert caplog.text.count("curves.png was not drawn: division by zero") == 2


def test_a_log_folder_that_cannot_be_made_is_named(train, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CurateError, match="Choose another log_dir"):
        train(log_dir=tmp_path / "file")


def test_the_bar_of_a_resumed_run_starts_with_its_figures():
    history = [{"step": step, "loss": 2.5, "tokens": 3000, "seconds": 2.0} for step in range(1, 11)]
    run = TrainingRun(None, None, 2000, history, [{"step": 5, "eval_loss": 2.75}])
    expected = "step 10/2000  loss 2.5000  eval 2.7500  1,500 tokens/s  1:06:20 left"
    screen = io.StringIO()
    bar = ProgressBar(Console(file=screen, force_terminal=True, width=80))
    bar.on_train_begin(run)
    bar.on_train_end(run)
    assert expected in screen.getvalue()
    history.append({"step": 11, "loss": None, "tokens": 0, "seconds": 2.0, "skipped": "no row has a target"})
    assert status(run).startswith("step 11/2000  skipped")


def test_every_numeric_metric_has_a_panel_and_bad_values_leave_gaps(tmp_path):
    history = [
        {"step": 1, "epoch": 0, "loss": 3.0, "grad_norm": 1.0, "$kl^$": 0.1, "note": "text"},
        {"step": 2, "loss": math.nan, "grad_norm": None, "skipped": "the loss is not finite", "origins": ["a:1"]},
        {"step": 3, "loss": 2.0, "grad_norm": math.inf, "eval_loss": 2.5, "eval_accuracy": 0.5},
    ]
    evaluations = [{"step": 0, "eval_loss": None}, {"step": 3, "eval_loss": 2.5, "eval_accuracy": 0.5}]
    panels = {axes.get_title("left"): axes for axes in plot.draw_curves(history, evaluations).axes}
    assert list(panels) == ["loss", "learning rate", "gradient norm", "tokens/s", "$kl^$", "accuracy"]
    trained, held_out, skipped = panels["loss"].lines
    assert list(trained.get_ydata()) == pytest.approx([3.0, math.nan, 2.0], nan_ok=True)
    assert held_out.get_xydata().tolist() == [[3, 2.5]]
    assert list(skipped.get_xdata()) == [2]
    plot.plot_curves(history, evaluations, tmp_path / "new" / "curves.svg")
    assert "<svg" in (tmp_path / "new" / "curves.svg").read_text()
    with pytest.raises(CurateError, match="must end in the name of a format"):
        plot.plot_curves([], [], tmp_path / "curves")
