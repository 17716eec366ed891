"""What must be the same for a checkpoint to belong to this run, and the lock that keeps a second run out."""

import dataclasses
import fcntl
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from curate.errors import CurateError, SettingError
from curate_train.loop import ranks
from curate_train.loop.config import LoopConfig
from curate_train.models.tokenizer import source_of
from curate_train.models.weights import sample_digest

# These change how long, where or how visibly a run goes on, or its rounding, and not what a step computes.
_FREE = {
    *("num_epochs", "max_steps", "batch_size", "gradient_accumulation_steps", "max_skipped_steps", "max_seq_length"),
    *("device", "precision", "fuse_layers", "gradient_checkpointing", "pass_tokens"),
    *("eval_every_n_steps", "eval_at_start", "early_stopping_patience", "early_stopping_min_delta", "restore_best"),
    *("checkpoint_dir", "save_every_n_steps", "keep_last", "log_dir", "tensorboard", "progress"),
}


def identity(model: nn.Module, config: LoopConfig, optimizer: Optimizer, data: str) -> dict[str, Any]:
    found = {name: value for name, value in vars(config).items() if name not in _FREE}
    found |= {
        "trainer": type(config).__name__,
        "optimizer": type(optimizer).__name__,
        "rows in a step": config.batch_size * config.gradient_accumulation_steps * ranks.world_size(),
        "hash of the data and its order": data[:16],
        "hash of the frozen weights": sample_digest(w for w in model.parameters() if not w.requires_grad),
        "model": Path(source_of(model) or "").name,
    }
    for name, adapter in getattr(model, "peft_config", {}).items():
        stable = (field.name for field in dataclasses.fields(adapter) if not field.name.endswith(("version", "path")))
        found |= {f"{setting} of the adapter {name}": getattr(adapter, setting) for setting in stable}
    plain: dict[str, Any] = json.loads(json.dumps(found, default=_plain))
    return plain


def _plain(value: object) -> object:
    if dataclasses.is_dataclass(value):
        return vars(value)
    return sorted(value) if isinstance(value, set) else str(value)


def check_same(path: Path, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """A setting that only one of them has came with another version, and is passed over."""
    if changes := [
        f"{name} was {saved[name]!r} and is {now[name]!r}" for name in now if saved.get(name, now[name]) != now[name]
    ]:
        raise SettingError(
            f"{path} is of another run: {'; '.join(changes)}. Put that back to continue it, or choose another "
            "checkpoint_dir to start afresh."
        )


@contextmanager
def sole_use(folder: Path) -> Iterator[None]:
    def lock() -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held.append((folder / ".lock").open("w"))
            fcntl.flock(held[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CurateError(f"Another run is writing to {folder}. Wait for it, or choose another folder.") from None
        except OSError as error:
            raise CurateError(f"{folder} cannot be written to ({error}).") from error

    held: list[Any] = []
    try:
        ranks.on_first(lock)
        yield
    finally:
        for file in held:
            file.close()
