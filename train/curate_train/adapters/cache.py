"""Adapters in memory, by model and name. Those used least recently leave first."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace

from torch import nn

from curate.errors import InputError, SettingError
from curate.settings import check_number, refuse
from curate_train.adapters.held import AdapterWeights, Source, weights_of
from curate_train.adapters.served import ServedModel

Key = tuple[str, str]


@dataclass
class CacheStats:
    """What a cache holds, and its counts so far. Threads that miss together are several misses and one load."""

    adapters: int = 0
    bytes: int = 0
    hits: int = 0
    misses: int = 0
    loads: int = 0
    evictions: int = 0


class LoraAdapterCache:
    """Adapters in memory, by model and name. When it is full, the one that was used least recently leaves.

    Any number of threads may use it. Reading an adapter from disk holds up only those who wait for that adapter.

    Args:
        max_adapters: How many it holds, over all models. None is no limit.
        max_bytes: How much their tensors may take.
        loader: Called as `loader(model_id, name)` on a miss. It returns what `put` takes, or None for an unknown name.
    """

    def __init__(
        self,
        max_adapters: int | None = 10,
        *,
        max_bytes: int | None = None,
        loader: Callable[[str, str], Source | None] | None = None,
    ) -> None:
        self.max_adapters, self.max_bytes, self.loader = max_adapters, max_bytes, loader
        check_number(self, "max_adapters", "max_bytes", low=1, whole=True, optional=True)
        if loader is not None and not callable(loader):
            refuse(self, "loader", "a function from a model's id and an adapter's name to the adapter's folder")
        self._lock = threading.Lock()
        self._held: OrderedDict[Key, AdapterWeights] = OrderedDict()
        self._loading: dict[Key, Future[AdapterWeights]] = {}
        self._stats = CacheStats()

    def put(self, model_id: str, name: str, weights: Source) -> None:
        """Add or replace an adapter: a folder, the active adapter of a `PeftModel`, or `AdapterWeights`."""
        key = _key(model_id, name)
        admitted = self._admitted(key, weights)
        with self._lock:
            self._store(key, admitted)

    def get(self, model_id: str, name: str) -> AdapterWeights:
        """The adapter, loaded if need be. The result stays as it is, whatever then happens to the cache."""
        key = _key(model_id, name)
        with self._lock:
            if (weights := self._held.get(key)) is not None:
                self._held.move_to_end(key)
                self._stats.hits += 1
                return weights
            self._stats.misses += 1
            is_first = key not in self._loading
            arriving = self._loading.setdefault(key, Future())
        return self._load(key, arriving) if is_first else arriving.result()

    def remove(self, model_id: str, name: str) -> bool:
        """Drop an adapter, and tell whether it was held. The next request for it asks the loader again."""
        key = _key(model_id, name)
        with self._lock:
            return self._drop(key)

    def clear(self) -> None:
        """Drop every adapter. The counts in `stats` stay."""
        with self._lock:
            for key in [*self._held, *self._loading]:
                self._drop(key)

    def attach(self, model: nn.Module, model_id: str, *, check_base: bool = True) -> ServedModel:
        """`model`, taking in each call the adapters of `model_id` that `adapter_names` asks for.

        `check_base=False` lets in those that were made for another model, if the shapes fit.
        """
        _key(model_id, "any")
        return ServedModel(model, lambda name: self.get(model_id, name), check_base)

    @property
    def stats(self) -> CacheStats:
        """A snapshot with `adapters`, `bytes`, `hits`, `misses`, `loads` and `evictions`."""
        with self._lock:
            return replace(self._stats, adapters=len(self._held))

    def keys(self) -> list[Key]:
        """Each `(model_id, name)`, beginning with the next to leave."""
        with self._lock:
            return list(self._held)

    def __contains__(self, key: Key) -> bool:
        with self._lock:
            return key in self._held

    def __len__(self) -> int:
        return self.stats.adapters

    def _load(self, key: Key, arriving: Future[AdapterWeights]) -> AdapterWeights:
        try:
            # Not None, which `adapter_names` would take for the base model.
            if (source := self.loader(*key) if self.loader else None) is None:
                why = "the loader does not know it" if self.loader else "it was never put, or was evicted: set a loader"
                raise SettingError(f"There is no adapter named {key[1]!r} for {key[0]!r}, as {why}.")
            weights = self._admitted(key, source)
        except BaseException as error:
            with self._lock:
                if self._loading.get(key) is arriving:
                    del self._loading[key]
            arriving.set_exception(error)
            raise
        with self._lock:
            self._stats.loads += 1
            # After a `put` or a `remove`, what was being read is out of date.
            if self._loading.get(key) is arriving:
                self._store(key, weights)
        arriving.set_result(weights)
        return weights

    def _admitted(self, key: Key, source: Source) -> AdapterWeights:
        weights = weights_of(source)
        if self.max_bytes is not None and weights.nbytes > self.max_bytes:
            raise InputError(
                f"The adapter {key[1]!r} takes {weights.nbytes:,} bytes, and max_bytes is {self.max_bytes:,}. Raise it."
            )
        return weights

    def _store(self, key: Key, weights: AdapterWeights) -> None:
        self._drop(key)
        self._held[key] = weights
        self._stats.bytes += weights.nbytes
        while _exceeds(len(self._held), self.max_adapters) or _exceeds(self._stats.bytes, self.max_bytes):
            self._drop(next(iter(self._held)))
            self._stats.evictions += 1

    def _drop(self, key: Key) -> bool:
        self._loading.pop(key, None)
        if (weights := self._held.pop(key, None)) is not None:
            self._stats.bytes -= weights.nbytes
        return weights is not None


def _exceeds(amount: int, limit: int | None) -> bool:
    return limit is not None and amount > limit


def _key(model_id: str, name: str) -> Key:
    if not (isinstance(model_id, str) and isinstance(name, str) and model_id and name):
        raise SettingError(f"A model's id and an adapter's name must be text, not {model_id!r} and {name!r}.")
    return model_id, name
