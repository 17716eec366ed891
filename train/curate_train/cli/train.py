"""What every training command does: check, load, train, write the result, and say where it is."""

import os
import shlex
import signal
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import torch
from torch import nn
from transformers.utils.logging import disable_progress_bar

import curate_train
from curate.cli.terminal import show
from curate.errors import SettingError
from curate_train.adapters.config import PeftConfig
from curate_train.adapters.files import relocate
from curate_train.adapters.model import PeftModel
from curate_train.adapters.qlora import QLoraConfig
from curate_train.cli import output
from curate_train.cli.commands import Training
from curate_train.cli.data import check_exists, check_kind
from curate_train.cli.general import describe_mix
from curate_train.cli.launch import joined
from curate_train.cli.options import Job, Options, parse_options
from curate_train.loop import ranks
from curate_train.loop.callbacks import Bystander, Record, TrainingRun
from curate_train.loop.checkpoints import CheckpointManager
from curate_train.models.loading import load_model, save_model
from curate_train.models.parts import is_classifier
from curate_train.reporting.records import losses_by_set

_DTYPES = {"auto": None, "bf16": torch.bfloat16, "fp32": torch.float32}


def run_command(command: str, training: Training, arguments: list[str]) -> None:
    trainer_type, options = getattr(curate_train, training.trainer), parse_options(command, training, arguments)
    with joined(options.config.device):
        _run(command, trainer_type, options)


def _run(command: str, trainer_type: Any, options: Options) -> None:
    """Every process trains, and the first alone owns the folder."""
    job, config, out = options.job, options.config, Path(options.job.out).expanduser()
    source = output.model_in(job.model)
    _check(command, options, source, out)
    hide_bars_in_logs()
    with ExitStack() as stack:
        ranks.on_first(lambda: stack.enter_context(output.claimed(out)))
        resumes = config.checkpoint_dir is not None and CheckpointManager(config.checkpoint_dir).checkpoints()
        if (earlier := output.results(out)) and not resumes:
            raise SettingError(
                f"{earlier[0]} is the result of an earlier run, and there is no checkpoint to continue. Remove it, or "
                "choose another --out."
            )
        keywords = _keywords(options)
        model, settings = _model(options, source)
        stop = _StopOnSignal()
        callbacks = [_Admission(out, settings), *([stop] if job.checkpoints else [])]
        trainer = trainer_type(model, config, callbacks=callbacks, **keywords)
        run = trainer.train(job.data, job.evaluate and job.eval_data)
        received = max(ranks.everyone(stop.received))
        if received and run.stopped == "requested" and run.step < run.total_steps:
            if ranks.is_first():
                click.echo(f"Stopped at step {run.step} of {run.total_steps}. The same command continues.", err=True)
            sys.exit(128 + received)
        if not ranks.is_first():
            return
        _write_results(model, out, job, _mark_of(run))
    show_summary(run, out)


def _check(command: str, options: Options, source: str, out: Path) -> None:
    """What can be seen before a model is loaded."""
    check_exists(options.job.data, options.job.eval_data)
    check_kind(command, options.job.data, options.job.eval_data)
    config = options.config
    for name, path in (("model", source), ("checkpoint_dir", config.checkpoint_dir), ("log_dir", config.log_dir)):
        for result in (out / output.ADAPTER, out / output.MODEL):
            if path is not None and Path(path).expanduser().resolve().is_relative_to(result.resolve()):
                raise SettingError(f"{name} is in {result}, which the result would replace. Choose another --out.")


def _keywords(options: Options) -> dict[str, Any]:
    def load(name: str) -> Any:
        return load_model(output.model_in(name), dtype=_DTYPES[options.job.dtype])

    return {name: value for flags in options.judges for name, value in flags.keywords(load).items()}


def open_model(source: str, dtype: str, adapter: PeftConfig | None, adapter_flag: str | None) -> tuple[nn.Module, bool]:
    """With whether `source` is an adapter, which trains on in the place of a new one."""
    packing: dict[str, Any] = {}
    if isinstance(adapter, QLoraConfig) and isinstance(resolved := adapter.resolved(), QLoraConfig):
        packing = {"quantize": "nf4", "double_quant": resolved.double_quant}
    model: nn.Module = load_model(source, dtype=_DTYPES[dtype], **packing)
    if not isinstance(model, PeftModel):
        return model if adapter is None else PeftModel(model, adapter), False
    if adapter_flag:
        raise SettingError(
            f"{source} is an adapter, which trains on as it is, so {adapter_flag} would have no effect. To "
            f"train on top of it, repeat its command with --merge, and give --model the folder `{output.MODEL}` that "
            "this writes."
        )
    return model, True


def _model(options: Options, source: str) -> tuple[nn.Module, str]:
    """With the settings that apply to it, as YAML."""
    model, is_adapter = open_model(source, options.job.dtype, options.adapter, options.adapter_flag)
    if not is_adapter or not isinstance(model, PeftModel):
        return model, options.text
    if options.job.merge and not all(config.mergeable for config in model.peft_config.values()):
        raise SettingError(f"The adapter in {source} cannot be merged into the model's weights. Leave out --merge.")
    return model, options.text_without_adapter()


def _mark_of(run: TrainingRun) -> str:
    """No two runs take the very same time for their first step, and checkpoints keep that figure."""
    return repr(run.history[0]["seconds"]) if run.history else ""


def _write_results(model: nn.Module, out: Path, job: Job, mark: str) -> None:
    def write_adapter(folder: Path) -> None:
        adapted.save_adapters(folder)
        relocate(folder, out / output.ADAPTER)

    if isinstance(model, PeftModel):
        adapted = model
        output.publish(out / output.ADAPTER, write_adapter, mark)
        # One that was merged before would be of an older adapter, so it is brought up to date.
        if not job.merge and not (out / output.MODEL).exists():
            return
        model = adapted.merge_and_unload(_DTYPES[job.dtype])
    output.publish(out / output.MODEL, lambda folder: save_model(model, folder), mark)


def hide_bars_in_logs() -> None:
    if not sys.stderr.isatty() or not ranks.is_first():
        disable_progress_bar()


def show_summary(run: TrainingRun, out: Path) -> None:
    lines = [f"Trained for {run.step:,} step{'s' * (run.step != 1)}{', and stopped early' * (run.stopped == 'early')}."]
    if skipped := sum("skipped" in record for record in run.history):
        lines.append(f"{skipped:,} of them were skipped; metrics.jsonl says why.")
    lines += describe_mix(run.history)
    sets = losses_by_set(run.evaluations[-1]) if run.evaluations else {}
    losses = {f"loss_{name}": f"loss on the {name} data" for name in sets}
    for name in ("loss", *losses, "kl", "accuracy", "reward"):
        if found := [(e[key], e["step"]) for e in run.evaluations if e.get(key := f"eval_{name}") is not None]:
            ends = (f"{value:.4f} at step {step}" for value, step in [found[0], found[-1]][: len(found)])
            lines.append(f"Held-out {losses.get(name, name)}: {', '.join(ends)}.")
    if run.config.restore_best and run.best_checkpoint is not None:
        lines.append(f"The result has the weights of the best checkpoint, {run.best_checkpoint.name}.")
    lines += [f"The {folder.name} is in {folder}." for folder in output.results(out)]
    lines.append(f"Metrics and curves are in {run.config.logs}.")
    if getattr(getattr(run.model, "tokenizer", None), "chat_template", None) and not is_classifier(run.model):
        lines.append(f"To try it: curate-train chat --model {shlex.quote(str(out))}")
    show(lines)


class _Admission(Bystander):
    """Comes before any reporter, so that a refused command leaves all that the run before it wrote."""

    def __init__(self, out: Path, settings: str) -> None:
        self._out, self._settings = out, settings

    def on_train_begin(self, run: TrainingRun) -> None:
        ranks.on_first(lambda: self._admit(run))

    def _admit(self, run: TrainingRun) -> None:
        for result in output.results(self._out):
            if not output.is_of_run(result, _mark_of(run)):
                raise SettingError(
                    f"{result} is the result of another run than that in {run.config.checkpoint_dir}. Remove it, or "
                    "choose another --out."
                )
        (self._out / "settings.yaml").write_text(self._settings, encoding="utf-8")


class _StopOnSignal(Bystander):
    """The first Ctrl-C or SIGTERM ends the run after its step, with a checkpoint. A second does what it always does."""

    def __init__(self) -> None:
        self.received = 0
        self._before: dict[int, Any] = {}

    def on_train_begin(self, run: TrainingRun) -> None:
        if threading.current_thread() is threading.main_thread():
            heeded = [each for each in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(each) != signal.SIG_IGN]
            self._before = {number: signal.signal(number, self._receive) for number in heeded}

    def _receive(self, number: int, _: object) -> None:
        self.received = number
        self._restore()
        # `print` may be what the signal interrupted, and cannot be entered twice.
        os.write(2, b"\nStopping after this step, with a checkpoint. Ctrl-C stops at once.\n")

    def on_step_end(self, run: TrainingRun, record: Record) -> None:
        if self.received:
            run.stop()

    def on_train_end(self, run: TrainingRun) -> None:
        self._restore()

    def _restore(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)
