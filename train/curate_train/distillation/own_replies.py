"""On-policy distillation: steps in which the student's own replies take the place of the data's.

Agarwal et al., 2023 (arXiv:2306.13649). A sequence's draws come from the seed, the epoch and its origin and tokens
alone, so they are the same for any batch size and number of ranks, and after a resume.
"""

import hashlib
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from curate.buffers import take, to_numpy
from curate.errors import SettingError
from curate.schema import LINE, LOSS_MASK, SOURCE, TOKEN_IDS
from curate_train.data.feed import Feed, Step
from curate_train.data.replies import PROMPT, row_origins, token_lists
from curate_train.data.sequences import IDS, sequences_of
from curate_train.forward.packed import PackedModel
from curate_train.rollouts.interface import RolloutPrompt, Rollouts, Sampling, sample_groups

# True for a row whose targets the student wrote.
SAMPLED = "_sampled"
_SCHEMA = pa.schema(
    {IDS: TOKEN_IDS, "loss_mask": LOSS_MASK, SAMPLED: pa.bool_(), SOURCE: pa.string(), LINE: pa.int64()}
)


@dataclass
class _Sequence:
    """`mask` is None for a bare prompt."""

    origin: str
    ids: list[int]
    mask: list[bool] | None
    is_sampled: bool = False

    def prompt(self) -> list[int]:
        """All before the last reply."""
        if self.mask is None:
            return self.ids
        starts = np.flatnonzero(np.diff(np.array(self.mask, np.int8)) > 0) + 1
        if not len(starts) or starts[-1] == 1:
            raise SettingError(
                f"{self.origin}: this sequence has no prompt that the student could reply to. on_policy_fraction needs "
                "conversations or prompts, not documents."
            )
        return self.ids[: starts[-1]]


@dataclass
class OwnReplies:
    """`limit` is the most tokens in a sequence: a reply ends there."""

    feed: Feed
    student: PackedModel
    rollouts: Rollouts
    sampling: Sampling
    fraction: float
    limit: int | None

    def __post_init__(self) -> None:
        self.fingerprint = self.feed.fingerprint

    def total_steps(self, num_epochs: int) -> int:
        return self.feed.total_steps(num_epochs)

    def state_dict(self) -> dict[str, Any]:
        return self.feed.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.feed.load_state_dict(state)

    def steps(self) -> Generator[Step, None, None]:
        with closing(self.feed.steps()) as steps:
            yield from (self._with_replies(step, self.fraction, step.epoch) for step in steps)

    def first_epoch(self) -> Generator[Step, None, None]:
        """An evaluation keeps the data's replies, and samples only for bare prompts."""
        with closing(self.feed.first_epoch()) as steps:
            yield from (self._with_replies(step, 0, -1) for step in steps)

    def _with_replies(self, step: Step, fraction: float, epoch: int) -> Step:
        batches = [list(self._sequences(rows)) for rows in step.micro_batches]
        by_room: dict[int, list[tuple[_Sequence, RolloutPrompt]]] = {}
        for sequence in (each for batch in batches for each in batch):
            known = repr((self.feed.layout.seed, epoch, sequence.origin.rpartition(":")[2], sequence.ids))
            chance, seed = np.frombuffer(hashlib.blake2b(known.encode(), digest_size=8).digest(), "<u4").tolist()
            if sequence.mask is None or (chance < fraction * 2**32 and any(sequence.mask)):
                prompt = RolloutPrompt(sequence.prompt(), seed)
                by_room.setdefault(self._room(sequence.origin, prompt), []).append((sequence, prompt))
        replies = []
        for room, asked in by_room.items():
            sampling = replace(self.sampling, max_new_tokens=room)
            groups = sample_groups(self.rollouts, self.student.model, [prompt for _, prompt in asked], sampling)
            for (sequence, prompt), (reply,) in zip(asked, groups, strict=True):
                sequence.ids, sequence.is_sampled = [*prompt.ids, *reply.ids], True
                sequence.mask = [False] * len(prompt.ids) + [True] * len(reply.ids)
                replies.append(reply)
        metrics: dict[str, tuple[float, float]] = {}
        if replies or fraction:
            metrics = {
                "on_policy_share": (len(replies), sum(map(len, batches))),
                "completion_length": (sum(len(reply.ids) for reply in replies), len(replies)),
                "truncated_share": (sum(reply.truncated for reply in replies), len(replies)),
            }
        return replace(step, micro_batches=[*map(_as_rows, batches)], metrics=metrics)

    def _room(self, origin: str, prompt: RolloutPrompt) -> int:
        if self.limit is not None and len(prompt.ids) >= self.limit:
            raise SettingError(
                f"{origin}: this prompt has {len(prompt.ids):,} tokens, which leaves no room for a reply within "
                f"{self.limit:,}. Drop such prompts with Tokenize(max_length=...), or raise max_seq_length."
            )
        self.student.check_ids(torch.tensor(prompt.ids), [len(prompt.ids)], [origin])
        wanted = self.sampling.max_new_tokens
        return wanted if self.limit is None else min(wanted, self.limit - len(prompt.ids))

    def _sequences(self, rows: pa.RecordBatch) -> Iterator[_Sequence]:
        names, is_prompt = rows.schema.names, np.zeros(len(rows), bool)
        if PROMPT in names and len(rows):
            is_prompt = to_numpy(rows.column(IDS).is_null()) if IDS in names else ~is_prompt
        whole = sequences_of(take(rows, np.flatnonzero(~is_prompt)), None)
        for origin, (start, stop) in zip(whole.origins, pairwise([0, *accumulate(whole.lengths)]), strict=True):
            yield _Sequence(origin, whole.ids[start:stop].tolist(), whole.targets[start:stop].tolist())
        if is_prompt.any():
            prompts = take(rows, np.flatnonzero(is_prompt))
            token_lists(prompts, PROMPT)
            origins = row_origins(prompts)
            if self.fraction < 1:
                raise SettingError(f"{origins[0]}: this row is a prompt with no reply. Set on_policy_fraction=1.")
            yield from map(_Sequence, origins, prompts.column(PROMPT).to_pylist(), [None] * len(origins))


def _as_rows(sequences: list[_Sequence]) -> pa.RecordBatch:
    rows = []
    for each in sequences:
        source, _, line = each.origin.rpartition(":")
        rows.append(dict(zip(_SCHEMA.names, (each.ids, each.mask, each.is_sampled, source, int(line)), strict=True)))
    return pa.RecordBatch.from_pylist(rows, _SCHEMA)
