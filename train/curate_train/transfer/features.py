"""The cache of features: one folder for each set of frozen weights, rows and boundary, named by a hash of them all."""

import fcntl
import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from inspect import isroutine
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from curate.errors import CurateError, InputError
from curate_train.loop.storage import PARTIAL, Damaged, remove_state
from curate_train.models.parts import agree, find_transformer
from curate_train.transfer.calling import Inputs, device_of
from curate_train.transfer.config import FineTuneConfiguration
from curate_train.transfer.cut import TOKENS, Cut
from curate_train.transfer.objective import in_passes
from curate_train.transfer.rows import Labels, Rows, digest_of, pick
from curate_train.transfer.store import FORMAT_VERSION, Chunk, Numbers, Store, write_store

log = logging.getLogger("curate")
_HASH_ROWS = 64
# What a model or its config says of the head, of the mode, or of where it came from.
_NOT_OF_FEATURES = {
    *("id2label", "label2id", "num_labels", "class_names", "problem_type", "training", "gradient_checkpointing"),
    *("architectures", "dtype", "transformers_version", "name_or_path"),
}


class Features(Rows):
    """What `TransferLearningHelper.featurize` gives.

    `path` is their folder, `shapes` has one row's shape for each tensor that crosses the boundary (None for its
    tokens), and `reused` tells whether they were there already.
    """

    def __init__(
        self, source: Rows, labels: Labels, cut: Cut, model_key: str, path: Path, store: Store, reused: bool
    ) -> None:
        self.source, self.cut, self.model_key, self.path, self.reused = source, cut, model_key, path, reused
        self.lengths, self.is_ragged, self._labels, self._store = source.lengths, source.is_ragged, labels, store
        self._fingerprint = source.fingerprint
        assert cut.patterns[0] is not None
        names = cut.patterns[0].structure.context
        self.padding = {f"inputs#{names.index(name)}": value for name, value in source.padding.items()}

    @property
    def shapes(self) -> dict[str, tuple[int | None, ...]]:
        """One row's shape for each tensor that crosses the boundary, with None for its tokens."""
        return {name: (*[None] * each["ragged"], *each["shape"]) for name, each in self._store.columns.items()}

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    def read(self, numbers: Numbers) -> tuple[Inputs, Labels]:
        return self._store.read(numbers, self.padding), pick(self._labels, numbers)

    def run(self, model: nn.Module, numbers: Numbers) -> tuple[Any, Labels]:
        features, labels = self.read(numbers)
        return self.cut.replay(model, features, len(numbers), int(self.lengths[numbers].max())), labels

    def origins(self, numbers: Numbers) -> list[str]:
        return self.source.origins(numbers)

    def under(self, cut: Cut) -> "Features":
        """For another model, or head, that needs the same of the frozen part."""
        return Features(self.source, self._labels, cut, self.model_key, self.path, self._store, self.reused)

    def match(self, model: nn.Module) -> bool:
        """Whether the longest row still has these features. This catches changes of code that no hash has seen."""
        longest = self.lengths.argmax(0, keepdims=True)
        fresh = self.cut.record(model, self.source.read(longest)[0], 1, int(self.lengths.max()))
        stored = self.read(longest)[0]
        with torch.autocast("cpu", enabled=torch.is_autocast_enabled(device_of(model).type)):
            return all(agree(stored[name].nan_to_num(0, 0, 0), x.nan_to_num(0, 0, 0)) for name, x in fresh.items())


def _plain(value: object) -> list[object]:
    """What of a setting is the same in every process: its numbers, texts, tensors and the names of functions."""
    leaves = (each.__qualname__ if isroutine(each) else each for each in tree_leaves(value))
    return [each for each in leaves if isinstance(each, int | float | str | Tensor)]


def model_key(model: nn.Module, cut: Cut) -> str:
    """Of every frozen value, the frozen layers' code and settings, the boundary and the arithmetic."""
    extractor, kind = cut.extractor, device_of(model).type
    parts: list[object] = [FORMAT_VERSION, kind, torch.is_autocast_enabled(kind), cut.kept, *extractor.weights]
    for module in (*extractor.modules, *extractor.shared):
        code = getattr(type(module).forward, "__code__", None)
        parts += [type(module).__qualname__, code and (code.co_code, code.co_names)]
        parts += [*_plain(code and code.co_consts), *module.buffers(recurse=False)]
        for name, value in sorted(vars(module).items()):
            if name[0] != "_" and name not in _NOT_OF_FEATURES and (values := _plain(value)):
                parts += [name, *values]
    if (transformer := find_transformer(model)) is not None:
        settings = transformer.config.to_dict()
        parts += [
            (name, settings[name]) for name in sorted(settings) if name[0] != "_" and name not in _NOT_OF_FEATURES
        ]
    return digest_of(parts)


def _contents(rows: Rows) -> tuple[str, Labels]:
    """A hash of every input, and the labels. These stay out of the cache, so that it serves any labelling."""
    labels: list[Any] = []

    def parts() -> Iterator[object]:
        for start in range(0, len(rows), _HASH_ROWS):
            inputs, some = rows.read(np.arange(start, min(start + _HASH_ROWS, len(rows))))
            labels.append(some)
            yield from (list(inputs), *inputs.values(), rows.lengths[start : start + _HASH_ROWS].tolist())

    digest = digest_of(parts())
    if len({type(some) if isinstance(some, list) else some.shape[1:] for some in labels}) > 1:
        raise InputError("The labels must be of one kind and shape in every row.")
    return digest, torch.cat(labels) if isinstance(labels[0], Tensor) else [name for some in labels for name in some]


def _computed(model: nn.Module, cut: Cut, rows: Rows, config: FineTuneConfiguration) -> Iterator[Chunk]:
    """The longest rows come first: like lengths need little padding, and a lack of memory shows at once."""
    from rich.console import Console
    from rich.progress import track

    order, console = np.argsort(-rows.lengths, kind="stable"), Console(stderr=True)
    starts, quiet = range(0, len(rows), config.batch_size), not config.progress or not console.is_interactive
    for start in starts if quiet else track(starts, "Featurizing", console=console, transient=True):
        for numbers in in_passes(rows, order[start : start + config.batch_size], config.pass_tokens, device_of(model)):
            lengths = rows.lengths[numbers]
            batch = cut.record(model, rows.read(numbers)[0], len(numbers), int(lengths.max()))
            real = torch.from_numpy(np.arange(lengths.max()) < lengths[:, None])
            yield (
                numbers,
                lengths,
                {name: x[real] if TOKENS in cut.kept[name].sizes else x for name, x in batch.items()},
            )


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Another process, or rank, that wants the same features waits for them."""
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.with_name(f".lock-{path.name}").open("w")), fcntl.LOCK_EX)
        except OSError as error:
            raise CurateError(f"{path.parent} cannot be written to ({error}). Choose another cache_dir.") from error
        yield


def featurize(model: nn.Module, cut: Cut, rows: Rows, config: FineTuneConfiguration, cache_dir: Path) -> Features:
    """The model must be in evaluation mode, with the device and formats that it will train in."""
    key, (digest, labels) = model_key(model, cut), _contents(rows)
    path = cache_dir / digest_of([key, digest])[:32]
    with _locked(path):
        if path.exists():
            try:
                if (found := Features(rows, labels, cut, key, path, Store(path), reused=True)).match(model):
                    return found
                log.warning(f"The model no longer gives the features in {path}. They are computed again.")
            except Damaged as error:
                log.warning(f"{error}. The features are computed again.")
        for leftover in cache_dir.glob(f"{PARTIAL}*{path.name}"):
            shutil.rmtree(leftover)
        remove_state(path)
        (draft := path.with_name(PARTIAL + path.name)).mkdir()
        try:
            ragged = [name for name, form in cut.kept.items() if TOKENS in form.sizes]
            write_store(draft, _computed(model, cut, rows, config), ragged)
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        return Features(rows, labels, cut, key, path, Store(draft.rename(path)), reused=False)
