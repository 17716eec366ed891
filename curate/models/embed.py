"""Unit vectors for texts, pooled as the model's sentence-transformers files say."""

import json
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from curate.errors import InputError
from curate.models.loading import Model, need
from curate.models.windows import window_length, windows_of

HEAD, MINILM = "AutoModel", "sentence-transformers/all-MiniLM-L6-v2"
Vectors = NDArray[np.float32]
LONG_WINDOWS = 4  # Fewer can overlap so much that they say nothing of the spread.
# Each mode with its flag in older files, in the order in which those are joined.
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


class Embedded(NamedTuple):
    vectors: Vectors
    owners: NDArray[np.int64]


class Whole(NamedTuple):
    """The mean direction of each text's windows, zero if it has none, and the squared standard error of that.

    Two texts whose windows are unrelated draws from one subject have a cosine of about 1 less their mean `noise`,
    which nears 1 as they get longer. It is infinite for a text that is too short to tell.
    """

    vectors: Vectors
    noise: NDArray[np.float64]


def unit(vectors: NDArray[Any]) -> Vectors:
    """Zero stays zero."""
    norms = np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    return np.asarray(vectors / np.where(norms > 0, norms, 1), np.float32)


class Embedder:
    def __init__(self, model: Model, window: int | None, prompt: str | None) -> None:
        self.model = model
        files = model.files
        try:
            listed = json.loads(files.text("modules.json") or "[]")
            modules = {module["type"].rpartition(".")[2]: module["path"] for module in listed}
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(f"{model.name}: modules.json is not a list of modules ({error!r}).") from None
        if others := sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"}):
            raise InputError(f"{model.name}: its module {others[0]} is not supported, only pooling and normalising.")
        pooling = files.json(f"{modules['Pooling']}/config.json") if "Pooling" in modules else {"pooling_mode": "mean"}
        modes = pooling.get("pooling_mode") or [m for m, flag in _MODES.items() if pooling.get(f"pooling_mode_{flag}")]
        self._modes = [modes] if isinstance(modes, str) else modes
        if not self._modes or not set(self._modes) <= _MODES.keys():
            raise InputError(f"{model.name}: its pooling config must name some of {list(_MODES)}, not {self._modes}.")
        settings, general = files.json("sentence_bert_config.json"), files.json("config_sentence_transformers.json")
        if prompt is None:
            prompt = (general.get("prompts") or {}).get(general.get("default_prompt_name")) or ""
        if prompt and pooling.get("include_prompt") is False:
            raise InputError(f"{model.name} pools without its prompt, which is not supported.")
        self._lower, self._prompt = bool(settings.get("do_lower_case")), prompt
        self._length = window_length(model, window, settings.get("max_seq_length"))

    @cached_property
    def width(self) -> int:
        return len(self.model.run([[*self.model.wrapping[0], 0, *self.model.wrapping[1]]], self._forward)[0])

    def _forward(self, ids: Any, mask: Any) -> Any:
        torch = need("torch")

        network = self.model.network
        network = network.get_encoder() if self.model.config.is_encoder_decoder else network
        states = network(input_ids=ids, attention_mask=mask).last_hidden_state.float()
        return torch.cat([_pooled(mode, states, mask) for mode in self._modes], -1)

    def each_window(self, texts: pa.Array) -> Embedded:
        """A text that the model cannot read, being empty or full of unknown tokens, has none."""
        prompt = self._prompt.lower() if self._lower else self._prompt
        # The prompt's last space belongs to the first word of the text, for tokenizers that keep spaces.
        opening = self.model.encoder.encode(prompt.rstrip(" "), add_special_tokens=False).ids
        if self._lower:
            texts = pc.utf8_lower(texts)
        if prompt.endswith(" "):
            texts = pc.replace_substring_regex(texts, "^(?s:.)", r" \0", max_replacements=1)
        windows = windows_of(self.model, texts, self._length, opening)
        places = np.flatnonzero(~windows.unknown[windows.owners])
        vectors = self.model.run([windows.rows[place] for place in places], self._forward)
        return Embedded(unit(np.array(vectors).reshape(len(places), self.width)), windows.owners[places])

    def whole(self, texts: pa.Array) -> Whole:
        vectors, owners = self.each_window(texts)
        totals = np.zeros((len(texts), self.width))
        if len(owners):
            present, firsts = np.unique(owners, return_index=True)
            totals[present] = np.add.reduceat(vectors, firsts, dtype=np.float64)
        counts, noise = np.bincount(owners, minlength=len(texts)), np.full(len(texts), np.inf)
        long = counts >= LONG_WINDOWS
        agreement = np.square(totals[long] / counts[long, None]).sum(1).clip(1e-9, 1)
        noise[long] = (1 - agreement) / agreement / (counts[long] - 1)
        return Whole(unit(totals), noise)


def _pooled(mode: str, states: Any, mask: Any) -> Any:
    if mode == "cls":
        return states[:, 0]
    if mode == "lasttoken":
        return states[range(len(states)), mask.sum(1) - 1]
    if mode == "max":
        return states.masked_fill(mask[..., None] == 0, -np.inf).amax(1)
    weights = (mask.cumsum(1) * mask if mode == "weightedmean" else mask)[..., None]
    total = weights.sum(1)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
