"""The loop: set the model up, resume if there is a checkpoint, then step, evaluate, report and save."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch

from curate.errors import CurateError, SettingError
from curate_train.data.feed import Source, Step
from curate_train.loop import ranks
from curate_train.loop.accumulator import GradientAccumulator
from curate_train.loop.callbacks import Bystander, Callback, Record, TrainingRun, make_plain
from curate_train.loop.checkpoints import CheckpointManager, Restored
from curate_train.loop.config import LoopConfig
from curate_train.loop.held_out import HeldOutSets
from curate_train.loop.hooks import hooks_in
from curate_train.loop.identity import StartingWeights, check_ranks_agree, check_same, identity, sole_use
from curate_train.loop.optimizer import OptimizerFactory as OptimizerFactory
from curate_train.loop.optimizer import build_optimizer
from curate_train.loop.step import OVERFLOW, describe_skip, evaluate, take_step
from curate_train.loop.strategies import prepared
from curate_train.models.parts import evaluating
from curate_train.objectives.objective import Objective
from curate_train.parallel.shards import is_spread
from curate_train.precision.policy import autocast, choose_dtype, own_device
from curate_train.precision.scaler import LossScaler

log = logging.getLogger("curate")
_NEED_EVAL_DATA = ("eval_every_n_steps", "max_eval_batches", "early_stopping_patience", "restore_best")


class Loop:
    def __init__(self, objective: Objective[Any], config: LoopConfig, eval_feed: Source | HeldOutSets | None) -> None:
        self.objective, self.model, self.config, self.eval_feed = objective, objective.model, config, eval_feed
        self.device = own_device(config.device)
        self.dtype = choose_dtype(config.precision, self.device)
        self.autocast = partial(autocast, self.device, self.dtype)
        ranks.check_joined()

    def _prepare(self, stack: ExitStack, trains: bool = True) -> None:
        self.mesh = stack.enter_context(prepared(self.objective, self.config, self.device, self.dtype, trains))

    @contextmanager
    def _usable(self) -> Iterator[None]:
        """For callbacks, which may call the model: its weights are in mixed formats, and its dropout is on."""
        with evaluating(self.model), self.autocast():
            yield

    def evaluate(self) -> Record:
        with ExitStack() as stack:
            self._prepare(stack, trains=False)
            return self._evaluation()

    def _evaluation(self) -> Record:
        assert self.eval_feed is not None
        if isinstance(self.eval_feed, HeldOutSets):
            return self.eval_feed.figures(self._evaluation_on)
        return self._evaluation_on(self.eval_feed)

    def _evaluation_on(self, feed: Source) -> Record:
        self._seed(0, evaluation=True)
        with closing(feed.first_epoch()) as steps:
            return evaluate(self.objective, islice(steps, self.config.max_eval_batches), self.autocast)

    def _seed(self, step: int, evaluation: bool = False) -> None:
        """Anew for each step, so that a checkpoint needs no generator's state, and suits any number of ranks."""
        entropy = np.random.SeedSequence([self.config.seed, step, ranks.rank(), evaluation])
        torch.manual_seed(int(entropy.generate_state(1, np.uint64)[0]))

    def train(
        self, feed: Source, callbacks: Sequence[Callback], make_optimizer: OptimizerFactory | None
    ) -> TrainingRun:
        config = self.config
        if self.eval_feed is None and (idle := next((name for name in _NEED_EVAL_DATA if getattr(config, name)), None)):
            raise SettingError(f"{idle} needs data to evaluate on: pass eval_data, or data with a validation split.")
        total_steps = config.max_steps or feed.total_steps(config.num_epochs)
        self.run = run = TrainingRun(self.objective.subject, config, total_steps)
        if config.warmup_steps >= run.total_steps:
            _warn(f"The run ends after {run.total_steps} steps, within its warm-up of {config.warmup_steps}.")
        self.feed, self.callbacks = feed, callbacks
        with ExitStack() as stack:
            self._prepare(stack)
            self.checkpoints = self._checkpoint_manager(stack)
            self.accumulator = GradientAccumulator(self.model.parameters())
            self.accumulator._mesh, self.scaler = self.mesh, None
            if config.precision == "fp16":
                self.scaler = LossScaler(config.initial_loss_scale, config.loss_scale_window, config.loss_scale_factor)
            self.hooks = hooks_in(self.model)
            rates = {weight: rate for hooks in self.hooks for weight, rate in hooks.learning_rates().items()}
            self.optimizer = build_optimizer(self.accumulator._use_local_shards(), rates, config, make_optimizer)
            self.peak_rates = [group["lr"] for group in self.optimizer.param_groups]
            self.identity = identity(run.model, config, self.optimizer, feed.fingerprint) | self.objective.identity()
            if self.eval_feed is not None:
                self.identity["hash of the evaluation data"] = self.eval_feed.fingerprint[:16]
            check_ranks_agree(self.identity | {"number of steps": total_steps})
            ranks.copy_from_first([weight for weight in self.accumulator._parameters if not is_spread(weight)])
            self.start = StartingWeights(run.model)
            self._resume()
            for hooks in self.hooks:
                hooks.before_run(total_steps)
            for callback in callbacks:
                with self._usable():
                    callback.on_train_begin(run)
                stack.callback(self._usable()(callback.on_train_end), run)
            if self.eval_feed is not None and config.eval_at_start and not run.step:
                self._evaluate_and_record()
            steps = stack.enter_context(closing(feed.steps()))
            while run.step < run.total_steps and not self._should_stop():
                self._step(steps)
            self._finish()
        return run

    def _checkpoint_manager(self, stack: ExitStack) -> CheckpointManager | None:
        if (config := self.config).checkpoint_dir is None:
            return None
        manager = CheckpointManager(
            config.checkpoint_dir,
            save_every_n_steps=config.save_every_n_steps,
            keep_last=config.keep_last,
            save_on_best_metric=config.best_metric,
            lower_is_better=config._seeks_lowest,
        )
        stack.enter_context(sole_use(manager._folder))
        return manager

    def _save(self, checkpoints: CheckpointManager) -> None:
        run = self.run
        extra = {
            "identity": self.identity,
            "start": self.start.digests,
            "total_steps": run.total_steps,
            "data": self.feed.state_dict(),
            "history": run.history,
            "evaluations": run.evaluations,
            "objective": self.objective.state_dict(),
            "loss_scale": self.scaler and self.scaler.state_dict(),
        }
        run.last_checkpoint = checkpoints.save(
            self.model, run.step, run.history[-1], optimizer=self.optimizer, extra=extra
        )

    def _resume(self) -> None:
        run = self.run

        def check(found: Restored) -> None:
            if not isinstance(found.extra, dict) or "identity" not in found.extra:
                raise SettingError(f"{found.path} was not saved by a trainer. Choose another checkpoint_dir.")
            check_same(found.path, found.extra["identity"], self.identity)
            self.start.adopt(found.path, found.extra["start"])
            if found.step > run.total_steps:
                raise SettingError(f"{found.path} is past this run's last step, {run.total_steps}.")

        if self.checkpoints is None or not (
            found := self.checkpoints._restore(self.model, self.optimizer, check=check)
        ):
            return
        self.feed.load_state_dict(found.extra["data"])
        self.objective.load_state_dict(found.extra.get("objective", {}))
        if self.scaler is not None and found.extra.get("loss_scale"):
            self.scaler.load_state_dict(found.extra["loss_scale"])
        run.history, run.evaluations = found.extra["history"], found.extra["evaluations"]
        run.resumed_from = run.last_checkpoint = found.path
        before = found.extra["total_steps"]
        longer = f" It had {before} steps, so its learning rate takes a new course." * (before != run.total_steps)
        _warn(f"The run continues from {found.path}, at step {found.step} of {run.total_steps}.{longer}")

    def _step(self, steps: Iterator[Step]) -> None:
        run, config, began = self.run, self.config, time.perf_counter()
        self._seed(run.step)
        with self.autocast():
            step = next(steps)
        factor = config._learning_rate_factor(run.step, run.total_steps)
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * factor
        figures = self._take(step, run.step + 1)
        record = {"step": run.step + 1, "epoch": step.epoch, **figures, "learning_rate": self.peak_rates[0] * factor}
        record["seconds"] = time.perf_counter() - began
        record["tokens_per_second"] = record["tokens"] / record["seconds"]
        run.history.append(record)
        if record.get("skipped", OVERFLOW) != OVERFLOW:
            self._report_skip(record)
        is_due = run.step % config.eval_every_n_steps == 0 if config.eval_every_n_steps else step.ends_epoch
        if self.eval_feed is not None and (is_due or run.step == run.total_steps):
            record |= self._evaluate_and_record()
        with nullcontext() if all(isinstance(each, Bystander) for each in self.callbacks) else self._usable():
            for callback in self.callbacks:
                callback.on_step_end(run, record)
                make_plain(record, callback)
        if self.checkpoints is not None and self.checkpoints._is_due(run.step, record):
            self._save(self.checkpoints)

    def _take(self, step: Step, number: int) -> Record:
        with ExitStack() as stack:
            for hooks in self.hooks:
                hooks.before_step(number)
                stack.callback(hooks.after_step)
            clip = self.config.max_grad_norm
            return take_step(
                self.objective,
                step,
                self.accumulator,
                self.optimizer,
                clip,
                self.autocast,
                self.hooks,
                number,
                self.scaler,
            )

    def _report_skip(self, record: Record) -> None:
        _warn(describe_skip(record))
        allowed = self.config.max_skipped_steps
        recent = self.run.history[-allowed - 1 :]
        if len(recent) > allowed and all("origins" in each for each in recent):
            raise CurateError(
                f"{describe_skip(record)} That is more than max_skipped_steps={allowed} in a row. Look at those rows, "
                "or lower the learning rate."
            )

    def _evaluate_and_record(self) -> Record:
        figures = {"step": self.run.step, **self._evaluation()}
        self.run.evaluations.append(figures)
        with self._usable():
            for callback in self.callbacks:
                callback.on_evaluate(self.run, figures)
                make_plain(figures, callback)
        if (name := self.config.best_metric) not in figures:
            raise SettingError(f"best_metric is {name!r}, and an evaluation gives {', '.join(list(figures)[1:])}.")
        return figures

    def _score(self, figures: Record) -> float:
        """Lower is better."""
        value = figures[self.config.best_metric]
        return math.inf if value is None or math.isnan(value) else value if self.config._seeks_lowest else -value

    def _should_stop(self) -> bool:
        run, config = self.run, self.config
        best, since = math.inf, 0
        for figures in run.evaluations if config.early_stopping_patience else ():
            score = self._score(figures)
            best, since = (score, 0) if score < best - config.early_stopping_min_delta else (best, since + 1)
        if config.early_stopping_patience and since >= config.early_stopping_patience:
            run.stopped = "early"
        run.stopped = next(filter(None, ranks.everyone(run.stopped)), None)
        return run.stopped is not None

    def _finish(self) -> None:
        run, checkpoints = self.run, self.checkpoints
        if run.step == run.total_steps and all("skipped" in record for record in run.history):
            raise CurateError(f"Nothing was learnt, as every step was skipped. {describe_skip(run.history[-1])}")
        if checkpoints is None or not run.step:
            return
        if run.last_checkpoint is None or int(run.last_checkpoint.name.removeprefix("step-")) < run.step:
            self._save(checkpoints)
        run.best_checkpoint = checkpoints.best()
        if self.config.restore_best and run.best_checkpoint is not None:
            checkpoints.restore(self.model, path=run.best_checkpoint)
            best, name = min(run.evaluations, key=self._score), self.config.best_metric
            if best["step"] == 0 and best[name] is not None:
                reached = min(run.evaluations[1:], key=self._score)[name]
                _warn(f"Training did not help: {name} was {best[name]:g} before training, and is {reached:g} at best.")


def _warn(message: str) -> None:
    if ranks.is_first():
        log.warning(message)
