"""When to save, what to keep, and which checkpoint to go on from."""

import logging
import math
import os
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor, nn
from torch.optim import Optimizer

from curate.errors import CurateError, InputError, SettingError
from curate.settings import check_flags, check_number
from curate_train.loop import pieces, ranks
from curate_train.loop.storage import PARTIAL, Damaged, read_state, read_summary, remove_state, write_state
from curate_train.models.weights import mismatch_of

log = logging.getLogger("curate")
_NAME = re.compile(r"step-(\d{8,})")


@dataclass(frozen=True)
class Restored:
    """What `CheckpointManager.restore` loaded: the checkpoint's `path`, its `step`, and the `extra` saved with it."""

    path: Path
    step: int
    extra: Any


@dataclass(frozen=True)
class CheckpointManager:
    """Saves what trains, the model's buffers, the optimizer and any `extra` state as `step-00000500/`.

    Frozen weights are not saved. Under torch.distributed, call it on every rank. Each writes its shards of weights that
    are DTensors, and any other number of ranks can read them.

    Args:
        checkpoint_dir: The folder for them, which all ranks must share.
        save_every_n_steps: The interval at which `maybe_checkpoint` saves.
        keep_last: How many of the newest stay, beside the best. None keeps all.
        save_on_best_metric: The name of a metric. Its best value so far is saved too, and kept.
        lower_is_better: Whether that metric should fall.
    """

    checkpoint_dir: str | os.PathLike[str]
    _: KW_ONLY
    save_every_n_steps: int = 500
    keep_last: int | None = 3
    save_on_best_metric: str | None = None
    lower_is_better: bool = True

    def __post_init__(self) -> None:
        check_number(self, "save_every_n_steps", low=1, whole=True)
        check_number(self, "keep_last", low=1, whole=True, optional=True)
        check_flags(self, "lower_is_better")

    @property
    def _folder(self) -> Path:
        return Path(self.checkpoint_dir).expanduser()

    def checkpoints(self) -> list[Path]:
        """The folders of those that are kept, oldest first."""
        found = (path for path in self._folder.glob("step-*") if _NAME.fullmatch(path.name) and path.is_dir())
        return sorted(found, key=_age)

    def best(self) -> Path | None:
        """The earliest of those with the best value of `save_on_best_metric`."""
        scores = self._scores()
        return min(scores, key=scores.__getitem__, default=None)

    def _score(self, metrics: Mapping[str, Any]) -> float:
        """Lower is better, and infinity is no score."""
        value = metrics.get(self.save_on_best_metric or "")
        return math.inf if value is None or not math.isfinite(value) else value if self.lower_is_better else -value

    def _scores(self) -> dict[Path, float]:
        scores = {}
        for path in self.checkpoints():
            with suppress(Damaged):
                scores[path] = self._score(read_summary(path)["metrics"])
        return {path: score for path, score in scores.items() if score < math.inf}

    def maybe_checkpoint(
        self,
        model: nn.Module,
        step: int,
        metrics: Mapping[str, Any] | None = None,
        *,
        optimizer: Optimizer | None = None,
        extra: Any = None,
    ) -> Path | None:
        """Save if `step` is a multiple of the interval, or `metrics` are the best so far."""
        if not self._is_due(step, metrics):
            return None
        path, name = self.save(model, step, metrics, optimizer=optimizer, extra=extra), self.save_on_best_metric
        if name is not None and name not in (metrics or {}) and ranks.is_first() and self.best() is None:
            given = ", ".join(metrics or {}) or "none"
            log.warning(f"No checkpoint is the best yet: save_on_best_metric is {name!r}, and the metrics are {given}.")
        return path

    def _is_due(self, step: int, metrics: Mapping[str, Any] | None = None) -> bool:
        score = self._score(metrics or {})
        is_best = score < math.inf and ranks.on_first(lambda: score < min(self._scores().values(), default=math.inf))
        return is_best or step % self.save_every_n_steps == 0

    def save(
        self,
        model: nn.Module,
        step: int,
        metrics: Mapping[str, Any] | None = None,
        *,
        optimizer: Optimizer | None = None,
        extra: Any = None,
    ) -> Path:
        """Save now, remove the checkpoints that are no longer kept, and return the folder.

        `extra` may hold tensors, numbers, text, lists and dicts. Nothing is pickled.
        """
        path = self._folder / f"step-{step:08d}"
        figures = {name: float(value) for name, value in (metrics or {}).items() if hasattr(value, "__float__")}

        def make_room() -> None:
            if (newest := max([path, *self.checkpoints()], key=_age)) != path:
                raise SettingError(
                    f"{newest} is later than step {step}, and a restore would take it. Restore it first, move it away, "
                    "or choose another checkpoint_dir."
                )
            for leftover in self._folder.glob(f"{PARTIAL}*"):
                shutil.rmtree(leftover)

        def prune() -> None:
            best = self.best()
            for old in self.checkpoints()[: -self.keep_last] if self.keep_last else ():
                if old not in (best, path):
                    remove_state(old)

        try:
            ranks.on_first(make_room)
            common, own = pieces.divide(_changing(model), optimizer)
            write_state(path, {"step": step, "metrics": figures}, common | {"extra": extra}, own)
        except (OSError, SafetensorError) as error:
            raise CurateError(f"{path} could not be written ({error}). Earlier checkpoints are whole.") from error
        ranks.on_first(prune)
        return path

    def restore(
        self, model: nn.Module, optimizer: Optimizer | None = None, *, path: str | os.PathLike[str] | None = None
    ) -> Restored | None:
        """Load the newest whole checkpoint, or the one at `path`, in place. None if there is none yet.

        A damaged checkpoint is renamed and passed over. One of another model or optimizer is an error.
        """
        return self._restore(model, optimizer, path)

    def _restore(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        path: str | os.PathLike[str] | None = None,
        check: Callable[[Restored], None] | None = None,
    ) -> Restored | None:
        """`check` can refuse the checkpoint, by raising, before anything is changed."""
        damaged: list[tuple[Path, Damaged]] = []
        restored = None
        candidates = [Path(path).expanduser()] if path else self.checkpoints()[::-1]
        if len(set(seen := ranks.everyone(tuple(each.name for each in candidates)))) > 1:
            newest = [names[0] if names else None for names in seen]
            raise SettingError(f"The ranks find different checkpoints in {self._folder}: {newest}. They must share it.")
        for candidate in candidates:
            try:
                parts = read_state(candidate)
                restored = Restored(candidate, read_summary(candidate)["step"], parts["extra"])
                break
            except Damaged as error:
                damaged.append((candidate, error))
        if restored is None:
            if damaged:
                raise InputError(f"{damaged[0][1]}, and there is no whole checkpoint. Move it away to start afresh.")
            return None
        if check is not None:
            check(restored)
        _load(restored.path, parts, model, optimizer)
        ranks.everyone(None)  # No rank is still reading when a checkpoint is moved, here or by the caller.
        for folder, cause in damaged if ranks.is_first() else ():
            # Out of the way, as it would otherwise count among those that are kept.
            shutil.rmtree(aside := folder.with_name(f"damaged-{folder.name}"), ignore_errors=True)
            log.warning(f"{cause}. It is now {folder.rename(aside).name}, and {restored.path.name} is used.")
        return restored


def _age(path: Path) -> tuple[int, str]:
    return len(path.name), path.name


def _changing(model: nn.Module) -> dict[str, Tensor]:
    """The weights that train, and the buffers that a model saves, such as a batch norm's."""
    saved = model.state_dict(keep_vars=True)
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved}
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad} | buffers


def _load(path: Path, parts: Mapping[str, Any], model: nn.Module, optimizer: Optimizer | None) -> None:
    if optimizer is not None and parts["optimizer"] is None:
        raise InputError(f"{path} was saved without an optimizer.")
    if mismatch := mismatch_of(pieces.saved_shapes(parts), _changing(model)):
        raise InputError(f"{path} is of another model: {mismatch}. Choose another checkpoint_dir.")
    if optimizer is not None:
        try:
            optimizer.load_state_dict(pieces.optimizer_state(parts, optimizer))
        except ValueError as error:
            raise InputError(f"{path} is of another optimizer: {error}.") from error
    pieces.fill_weights(parts, _changing(model))
