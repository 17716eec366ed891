"""What is known of the folders before any training: their tokenizers, sizes and held-out rows."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from curate.errors import InputError, SchemaError, SettingError
from curate_train.comparison.budget import Sample, samples_in
from curate_train.data.feed import has_split, open_feed
from curate_train.data.sequences import Sequences, sequences_of
from curate_train.data.splits import open_split

_ROWS_READ = 256


def token_facts(folder: str, split: str) -> dict[str, Any]:
    if (facts := open_split(folder, split).token_facts) is None:
        raise InputError(f"{folder} does not say which tokenizer made its ids. Put Tokenize in its pipeline.")
    return facts


def check_tokenizers(facts: dict[str, dict[str, Any]]) -> list[str]:
    """By folder. Refuses other ids for the same text, and gives a note for what only may be unfair."""
    (first, ours), *others = facts.items()
    notes = []
    for name, theirs in others:
        differ = {key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key]}
        if differ & {"vocabulary_sha256", "bos_token_id", "eos_token_id"}:
            what = "vocabularies" if "vocabulary_sha256" in differ else "tokens at a text's start or end"
            raise InputError(
                f"{first} and {name} were made by tokenizers with different {what}, so their losses cannot be "
                "compared. Give every folder's pipeline the same Tokenize."
            )
        for key, what in (
            ("tokenizer_sha256", "tokenizer files of one vocabulary"),
            ("chat_template", "chat templates"),
        ):
            if key in differ:
                notes.append(
                    f"{first} and {name} have different {what}. Held-out data favours the side that is like it."
                )
    return notes


@contextmanager
def _naming(folder: str) -> Iterator[None]:
    """An error gives a row's origin, which both sides may have."""
    try:
        yield
    except (SchemaError, SettingError) as error:
        raise type(error)(f"{folder}, from {error}") from None


class Side:
    """One of the two folders. `read` goes through its train split, and fills in the sizes."""

    def __init__(self, folder: str) -> None:
        self.folder, self.digest = folder, open_split(folder, "train").digest
        self.tokens = self.targets = self.longest = 0

    def read(self, max_length: int | None) -> Iterator[Sequences]:
        with closing(open_feed(self.folder, batch_size=_ROWS_READ, shuffle=False).first_epoch()) as steps:
            for step in steps:
                with _naming(self.folder):
                    found = sequences_of(step.micro_batches[0], max_length)
                self.tokens, self.targets = self.tokens + len(found.ids), self.targets + int(found.targets.sum())
                self.longest = max(self.longest, int(found.lengths.max(initial=0)))
                yield found
        if not self.targets:
            raise InputError(f"{self.folder} has no token to learn: loss_mask is false throughout its train split.")


@dataclass
class HeldOut:
    """Sequences to evaluate on. A row is all that has one origin, such as the pieces of a long document.

    Copies count as one row, with their losses added up: they are no further evidence.
    `seen` says for each side which rows are in its train split.
    """

    name: str
    folder: str
    split: str
    is_benchmark: bool
    samples: list[Sample]
    is_whole: bool
    seen: dict[str, NDArray[np.bool_]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        pieces: dict[str, list[tuple[bytes, bytes]]] = {}
        for each in self.samples:
            pieces.setdefault(each.origin, []).append((each.ids.tobytes(), each.targets.tobytes()))
        numbers: dict[object, int] = {}
        self.rows = {origin: numbers.setdefault(tuple(sorted(own)), len(numbers)) for origin, own in pieces.items()}
        self.row_of = np.array([self.rows[each.origin] for each in self.samples])
        self.targets = np.bincount(self.row_of, [each.targets.sum() for each in self.samples]).astype(np.float64)
        digest = hashlib.sha256(self.row_of.tobytes())
        for each in self.samples:
            digest.update(len(each.ids).to_bytes(8) + each.ids.tobytes() + each.targets.tobytes())
        self.digest = digest.hexdigest()

    @property
    def seen_by_either(self) -> NDArray[np.bool_]:
        return self.seen["a"] | self.seen["b"]


def held_out_split(folder: str) -> str:
    return next((split for split in ("validation", "test") if has_split(folder, split)), "train")


def favours_a_side(folder: str, split: str, sides: Sequence[str]) -> bool:
    """Whether this is a split of just one of them. By content, as a folder has many names."""
    digest = open_split(folder, split).digest
    return sum(has_split(side, split) and open_split(side, split).digest == digest for side in sides) == 1


def read_held_out(folder: str, split: str, most_tokens: int, max_length: int | None) -> tuple[list[Sample], bool]:
    """Random sequences of about `most_tokens` in all, and whether they are all that have a target."""
    samples, tokens = list[Sample](), 0
    with closing(open_feed(folder, split=split, batch_size=_ROWS_READ).first_epoch()) as steps, _naming(folder):
        for sample in (each for step in steps for each in samples_in(step, max_length) if each.targets.any()):
            if tokens >= most_tokens:
                return samples, False
            samples.append(sample)
            tokens += len(sample.ids)
    if not samples:
        raise InputError(f"{folder} has no token to evaluate on: loss_mask is false throughout its {split} split.")
    return samples, True


def own_validation(sides: Sequence[str]) -> dict[str, str]:
    """The folders whose validation splits stand in for eval_data, by the name of the set."""
    found = {f"validation of {name}": folder for name, folder in zip("AB", sides, strict=True)}
    found = {name: folder for name, folder in found.items() if has_split(folder, "validation")}
    if not found:
        raise InputError(
            f"Neither {sides[0]} nor {sides[1]} has a validation split. Give --eval-data a tokenised output folder of "
            "data that neither pipeline read."
        )
    if len(found) == 2 and len({open_split(folder, "validation").digest for folder in sides}) == 1:
        return {"validation": sides[0]}
    return found
