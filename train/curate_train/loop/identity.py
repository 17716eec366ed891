"""What must be the same for a checkpoint to belong to this run, and the lock that keeps a second run out."""

import dataclasses
import fcntl
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from operator import eq
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from torch import nn
from torch.optim import Optimizer

from curate.errors import CurateError, SettingError
from curate_train.loop import ranks
from curate_train.loop.config import LoopConfig
from curate_train.models.tokenizer import is_loaded
from curate_train.models.weights import sample_digest

# These change how long, where or how visibly a run goes on, or its rounding, and not what a step computes.
_FREE = {
    *("num_epochs", "max_steps", "batch_size", "gradient_accumulation_steps", "max_skipped_steps", "max_seq_length"),
    *("device", "precision", "fuse_layers", "gradient_checkpointing", "pass_tokens", "sampling_batch_size"),
    *("gradient_checkpointing_interval", "offload_activations", "compile", "distribution", "tensor_parallel"),
    *("initial_loss_scale", "loss_scale_window", "loss_scale_factor"),
    *("eval_every_n_steps", "eval_at_start", "early_stopping_patience", "early_stopping_min_delta", "restore_best"),
    *("checkpoint_dir", "save_every_n_steps", "keep_last", "log_dir", "tensorboard", "progress"),
}
_DATA = "hash of the data and its order"
# The optimizer's settings that the config has too, or that only choose an implementation.
_FREE_IN_OPTIMIZER = {"lr", "weight_decay", "fused", "foreach", "capturable", "paged"}


def identity(model: nn.Module, config: LoopConfig, optimizer: Optimizer, data: str) -> dict[str, Any]:
    found = {name: value for name, value in vars(config).items() if name not in _FREE}
    # One by one, so that a setting which a later version adds to them is passed over too.
    found |= {f"fp8.{name}": value for name, value in vars(found.pop("fp8")).items()}
    found |= {
        "lower_is_better": config._seeks_lowest,
        "trainer": type(config).__name__,
        "optimizer": type(optimizer).__name__,
        "rows in a step": config.batch_size * config.gradient_accumulation_steps * ranks.world_size(),
        _DATA: data[:16],
        "hash of the frozen weights": sample_digest(w for w in model.parameters() if not w.requires_grad),
    }
    own = {name: value for name, value in optimizer.defaults.items() if name not in _FREE_IN_OPTIMIZER}
    found |= {f"{name} of the optimizer": value for name, value in own.items() if _is_plain(value)}
    for name, adapter in getattr(model, "peft_config", {}).items():
        stable = (field.name for field in dataclasses.fields(adapter) if not field.name.endswith(("version", "path")))
        found |= {f"{setting} of the adapter {name}": getattr(adapter, setting) for setting in stable}
    plain: dict[str, Any] = json.loads(json.dumps(found, default=_plain))
    return plain


def _is_plain(value: object) -> bool:
    return (
        all(map(_is_plain, value)) if isinstance(value, tuple | list) else isinstance(value, int | float | str | None)
    )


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


def check_ranks_agree(own: Mapping[str, Any]) -> None:
    first, *others = ranks.everyone(own)
    for rank, other in enumerate(others, 1):
        if first[_DATA] != other[_DATA]:
            raise SettingError("The ranks have different data or seeds. Give each all of it: they take their own rows.")
        for name in sorted(first.keys() | other.keys()):
            if first.get(name) != other.get(name):
                raise SettingError(
                    f"The ranks differ: {name} is {first.get(name)!r} on rank 0 and {other.get(name)!r} on rank "
                    f"{rank}. Give each the same model and settings."
                )


class StartingWeights:
    """A checkpoint overwrites what trains, and so would turn another model or adapter of the same shapes into its own.

    Some new weights are random, such as a head's. So a start is another only if it shares no matrix with the first.
    """

    # What a model held before its earlier runs in this process, which it may go on with.
    _earlier: ClassVar[WeakKeyDictionary[nn.Module, list[list[str]]]] = WeakKeyDictionary()

    def __init__(self, model: nn.Module) -> None:
        weights = list(model.parameters())
        trained = [weight for weight in weights if weight.requires_grad]
        self.digests = [sample_digest([weight])[:8] for weight in [w for w in trained if w.ndim > 1] or trained]
        self._all_random = len(trained) == len(weights) and not is_loaded(model)
        self._known = self._earlier.setdefault(model, [])
        self._known.append(self.digests)

    def adopt(self, path: Path, saved: list[str]) -> None:
        if saved and not self._all_random and not any(any(map(eq, saved, known)) for known in self._known):
            raise SettingError(
                f"{path} is of another run: that one started from other weights than this model or adapter has. Start "
                "from those to continue it (random ones need a seed), or choose another checkpoint_dir."
            )
        self.digests = saved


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
