"""A transformers model by hub name or folder, and the means to run it on rows of unequal length."""

import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from curate.errors import CurateError, InputError, SettingError, install_hint
from curate.models.attention import varying_lengths
from curate.settings import check_choice, check_number, refuse
from curate.tokens.files import ModelFiles

ModelName = str | os.PathLike[str]
DTYPES = ("float32", "bfloat16", "float16")
# Padded tokens in one forward pass. A CPU gains nothing from more.
CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 2048, 16384
_SHAPING_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".safetensors", ".bin")
# One load or forward pass at a time in a process: each already fills the cores or the GPU.
_busy = threading.RLock()


def need(module: str) -> Any:
    """Import a module of the extra `models`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise CurateError(f"This stage needs {module} ({error}). {install_hint('models')}") from error


def check_model_settings(owner: Any) -> None:
    """Check the attributes `model` and `device`, and `dtype` and `batch_tokens` if the stage has them."""
    if not isinstance(owner.model, str | os.PathLike) or not os.fspath(owner.model):
        refuse(owner, "model", "a name on the hub or a folder")
    if not isinstance(owner.device, str) or not re.fullmatch(r"auto|cpu|cuda(:\d+)?", owner.device):
        refuse(owner, "device", '"auto", "cpu", "cuda" or "cuda:N"')
    if hasattr(owner, "dtype"):
        check_choice(owner, "dtype", DTYPES)
    if hasattr(owner, "batch_tokens"):
        check_number(owner, "batch_tokens", low=1, whole=True, optional=True)


class Model:
    """Cheap to build: each part loads on first use. Keep it in a stage's `cached_property`.

    `head` names a class of transformers, such as "AutoModelForTokenClassification".
    """

    def __init__(
        self, name: ModelName, head: str, device: str = "auto", dtype: str = "float32", batch_tokens: int | None = None
    ) -> None:
        self.files = ModelFiles(name)
        self.name = self.files.name
        self._head, self._device, self._dtype, self._batch_tokens = head, device, dtype, batch_tokens
        self._network: Any = None

    @cached_property
    def _place(self) -> tuple[str, str | None]:
        """The folder, or the name and the commit, so that all files are of one version."""
        if not self.files.json("config.json"):
            raise InputError(f"{self.name}: there is no config.json, so this is not a transformers model.")
        if (folder := Path(self.name).expanduser()).is_dir():
            return str(folder), None
        from huggingface_hub import hf_hub_download

        return self.name, Path(hf_hub_download(self.name, "config.json")).parent.name

    def facts(self) -> dict[str, Any]:
        """The commit on the hub, or a hash of the folder's files. Loads no weights."""
        place, commit = self._place
        return {"model_commit": commit} if commit else {"model_sha256": _folder_hash(Path(place))}

    def _load(self, kind: str, **options: Any) -> Any:
        need("torch")
        transformers = need("transformers")
        place, commit = self._place
        try:
            with _busy, _quiet(transformers.utils.logging):
                loader = getattr(transformers, kind)
                return loader.from_pretrained(place, revision=commit or "main", trust_remote_code=False, **options)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"{self.name}: {kind} could not load it ({type(error).__name__}: {cause}).") from error

    @cached_property
    def config(self) -> Any:
        return self._load("AutoConfig")

    @cached_property
    def tokenizer(self) -> Any:
        """As transformers loads it. Calls that change its truncation are not safe on several threads."""
        tokenizer = self._load("AutoTokenizer")
        # Without files, transformers builds one that knows only its special tokens.
        if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"{self.name}: found no tokenizer that the tokenizers library can run.")
        return tokenizer

    @cached_property
    def encoder(self) -> Any:
        """A `tokenizers.Tokenizer` that neither cuts nor pads, and for which special tokens in a text stay text."""
        import tokenizers

        encoder = tokenizers.Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        encoder.no_truncation()
        encoder.no_padding()
        encoder.encode_special_tokens = True
        return encoder

    @cached_property
    def wrapping(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after a text."""
        encoding = self.encoder.encode("a")
        own = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

    @cached_property
    def max_length(self) -> int:
        """The most tokens that the model takes at once, special ones included."""
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        table = getattr(getattr(self.network.base_model, "embeddings", None), "position_embeddings", None)
        if positions and getattr(table, "padding_idx", None) is not None:  # RoBERTa counts from after the padding id.
            positions -= table.padding_idx + 1  # type: ignore[union-attr]
        stated = [limit for limit in (positions, self.tokenizer.model_max_length) if limit and 0 < limit < 10**8]
        return int(min(stated, default=512))

    @cached_property
    def device(self) -> str:
        count = need("torch").cuda.device_count()
        if self._device == "auto":
            return "cuda" if need("torch").cuda.is_available() else "cpu"
        if self._device != "cpu" and int(self._device.partition(":")[2] or 0) >= count:
            raise SettingError(f"{self.name}: device is {self._device!r}, but torch sees {count} GPUs here.")
        return self._device

    @property
    def network(self) -> Any:
        with _busy:
            if self._network is None:
                device = self.device
                network, info = self._load(self._head, dtype=self._dtype, output_loading_info=True)
                # Transformers fills these with random numbers, and only warns. A bare encoder's pooler is never used.
                unused = "pooler." if self._head == "AutoModel" else ()
                if missing := sorted(key for key in info["missing_keys"] if not key.startswith(unused)):
                    raise InputError(
                        f"{self.name}: it was not trained as {type(network).__name__}: there are no weights for "
                        f"{missing[0]}, so its results would be random. Choose a model of the right kind."
                    )
                self._network = network.to(device).eval()
            return self._network

    @cached_property
    def pad_id(self) -> int:
        known = (getattr(self.config.get_text_config(), "pad_token_id", None), self.tokenizer.pad_token_id, 0)
        return int(next(number for number in known if number is not None and number >= 0))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around any use of the network."""
        torch = need("torch")
        try:
            with _busy, torch.inference_mode(), varying_lengths():
                yield
        except torch.OutOfMemoryError as error:
            raise CurateError(
                f"{self.name}: {self.device} ran out of memory. Lower batch_tokens, or use fewer workers "
                "(on Ray, fewer tasks_per_gpu)."
            ) from error

    def run(self, rows: Sequence[Any], forward: Callable[[Any, Any], Any], *, alone: bool = False) -> list[Any]:
        """One float32 NumPy array for each row of ids, in order, from batches of rows of like length.

        `forward(ids, mask)` gets tensors on the device, padded on the right, and returns one with a row for each.
        A result for each token still has its padding: cut it to the row's length. `alone` makes each row a batch.
        """
        torch = need("torch")
        usual = CPU_BATCH_TOKENS if self.device == "cpu" else GPU_BATCH_TOKENS
        lengths = np.array([len(row) for row in rows], np.int64)
        results: list[Any] = [None] * len(rows)
        for places in by_length(lengths, 1 if alone else self._batch_tokens or usual):
            mask = np.arange(lengths[places[0]]) < lengths[places, None]
            ids = np.full(mask.shape, self.pad_id, np.int64)
            ids[mask] = np.concatenate([rows[place] for place in places])
            with self.running():
                tensors = (torch.from_numpy(array).to(self.device, torch.int64) for array in (ids, mask))
                values = forward(*tensors).float().cpu().numpy()
            if not np.isfinite(values).all():
                raise CurateError(f"{self.name} gave numbers that are not finite, in {self._dtype}.")
            for place, value in zip(places.tolist(), values, strict=True):
                results[place] = value
        return results


def by_length(lengths: NDArray[np.int64], tokens: int) -> Iterator[NDArray[np.int64]]:
    """Batches of places, longest first, each within `tokens` once padded, or else of one row."""
    order, start = np.argsort(-lengths, kind="stable"), 0
    while start < len(order):
        size = max(1, tokens // max(1, int(lengths[order[start]])))
        yield order[start : start + size]
        start += size


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """Bars and load reports from every worker would break up the run's own display."""
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _folder_hash(folder: Path) -> str:
    digest = hashlib.sha256()
    # Sentence-transformers keeps its modules in numbered folders. Others hold checkpoints and exports.
    for path in sorted([*folder.glob("*"), *folder.glob("[0-9]*_*/*")]):
        if path.is_file() and path.suffix in _SHAPING_SUFFIXES:
            with path.open("rb") as file:
                digest.update(path.relative_to(folder).as_posix().encode())
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
