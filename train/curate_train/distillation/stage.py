"""The stage that runs a teacher once, and stores its predictions beside the tokens.

It is a corpus stage only to cut the rows into small tasks. A shard of the input would take the teacher hours, its
targets would not fit in memory, and a kill would lose them all.
"""

from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from transformers.utils import logging

from curate.buffers import constant, list_parts, offsets_of, to_arrow
from curate.deciders.windows import LENGTH, windows
from curate.engine.corpus import Corpus, Verdicts
from curate.engine.shuffle import table_of
from curate.errors import CurateError, SchemaError, SettingError
from curate.ledger import Ledger
from curate.models import loading
from curate.models.attention import varying_lengths
from curate.models.loading import ModelName, check_model_settings
from curate.models.surprise import spans_of
from curate.schema import (
    SPLIT,
    TEACHER_TARGETS,
    require_columns,
    reserved_last,
    vocabulary_note,
    vocabulary_of,
    with_column,
)
from curate.settings import check_choice, check_number, check_positive, refuse
from curate.stage import GROUP, ROW, CorpusStage
from curate_train.data.sequences import IDS, Sequences, ids_of, sequences_of
from curate_train.distillation.stored import TopTargets, to_column, top_targets
from curate_train.forward.frozen import frozen
from curate_train.forward.inner import InnerModel
from curate_train.losses.blocks import blocks_of
from curate_train.models.facts import model_facts
from curate_train.models.loading import load_model
from curate_train.models.tokenizer import has_vocabulary, tokenizer_of, vocabulary_facts
from curate_train.objectives.objective import CPU_PASS_TOKENS, spans_within
from curate_train.precision.policy import autocast, choose_device, choose_dtype

_USUAL_WINDOW = 8192


class _Teacher(NamedTuple):
    """`known` is the number of ids that stand for a token. `held` keeps the model ready to run."""

    model: InnerModel
    dtype: torch.dtype
    window: int
    known: int
    held: ExitStack


@dataclass(frozen=True)
class TeacherTargets(CorpusStage):
    """Add `teacher_targets`: for each target, the `top_k` likeliest tokens of `model` at `temperature`, and the rest.

    A sequence of more than `window` tokens is read in sliding windows. By default that is the model's positions, up to
    8,192. Each task has about `task_tokens`, and is kept once it is done.
    """

    model: ModelName
    _: KW_ONLY
    top_k: int = 32
    temperature: float = 4.0
    window: int | None = None
    device: str = "auto"
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    batch_tokens: int | None = None
    task_tokens: int = 1 << 17

    def __post_init__(self) -> None:
        check_model_settings(self)
        check_number(self, "top_k", "task_tokens", low=1, whole=True)
        check_positive(self, "temperature")
        check_number(self, "window", low=2, whole=True, optional=True)
        check_choice(self, "precision", ("auto", "bf16", "fp16", "fp32"))

    @property
    def runs_python(self) -> bool:
        """Torch lets go of the lock, and threads share one copy of the model."""
        return False

    @property
    def applies_on_gpu(self) -> bool:
        return self.device != "cpu"

    def facts(self) -> dict[str, Any]:
        return model_facts(self.model)

    @cached_property
    def _teacher(self) -> _Teacher:
        device, held = choose_device(self.device), ExitStack()
        dtype = choose_dtype(self.precision, device)
        with loading._quiet(logging):
            model = InnerModel(load_model(self.model, dtype=dtype))
        with autocast(device, dtype):
            held.enter_context(frozen(model, device, fuse=True))
        positions = getattr(model.config, "max_position_embeddings", None) or _USUAL_WINDOW
        positions = model.max_positions or positions
        if self.window is not None and self.window > positions:
            refuse(self, "window", f"at most the model's {positions:,} positions")
        tokenizer = tokenizer_of(model.model)
        known = min(
            model.vocab_size, model.vocab_size if tokenizer is None else 1 + max(tokenizer.get_vocab().values())
        )
        if self.top_k > known:
            refuse(self, "top_k", f"at most the size of the vocabulary, {known:,}")
        return _Teacher(model, dtype, self.window or min(positions, _USUAL_WINDOW), known, held)

    def check(self, schema: pa.Schema) -> None:
        require_columns(self, schema, [IDS], "Put Tokenize before it. It takes documents and conversations.")
        with loading._busy:
            tokenizer = tokenizer_of(self._teacher.model.model)
        if (
            (facts := vocabulary_of(schema, "TeacherTargets"))
            and tokenizer is not None
            and not has_vocabulary(tokenizer, facts)
        ):
            raise SettingError(
                f"TeacherTargets: the rows were tokenised with another vocabulary ({facts['vocab_size']:,} tokens) "
                f"than that of {self.model} ({len(tokenizer):,}). Teacher, student and Tokenize need the same one."
            )

    def keys(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        # As one split, so that the rows keep their order.
        lengths, splits = ids_of(batch).lengths, constant("all", len(batch)).dictionary_encode()
        return pa.RecordBatch.from_pydict({LENGTH: to_arrow(lengths), SPLIT: splits})

    def decide(self, corpus: Corpus) -> pa.RecordBatch | Verdicts:
        if corpus.purpose == "check":  # The later stages need only the column's type.
            return table_of(**{ROW: np.arange(corpus.num_rows)})
        return windows(corpus, self.task_tokens)

    def apply(self, batch: pa.RecordBatch, verdicts: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        sequences, offsets = sequences_of(batch, None), list_parts(batch.column(IDS))[1]
        if offsets[-1] != len(sequences.ids):
            raise SchemaError(f"{sequences.origins[0]}, or soon after: TeacherTargets needs rows without padding.")
        if GROUP not in verdicts.schema.names:
            sequences.targets[:] = False
        if int(sequences.targets.sum()) * self.top_k >= 2**31:
            raise SettingError(
                f"TeacherTargets: top_k={self.top_k:,} is too much for a task. Lower it, or task_tokens."
            )
        self.check(batch.schema)  # The sample may have had only one of several inputs.
        teacher = self._teacher
        top = self._predict(teacher, sequences)
        ledger.count("targets", len(top.ids))
        ledger.count("read in windows", int((sequences.lengths > teacher.window).sum()))
        ledger.measure("stored_mass", 1 - top.logprobs[:, -1].float().exp().numpy())
        column = to_column(top, sequences.targets, offsets, self.temperature)
        tokenizer = tokenizer_of(teacher.model.model)
        if tokenizer is not None and vocabulary_of(batch.schema, "TeacherTargets") is None:
            # Ids from elsewhere are now known to be the teacher's, so a student can be checked against them.
            field = batch.schema.field(IDS).with_metadata(vocabulary_note(vocabulary_facts(tokenizer)))
            batch = with_column(batch, field, batch.column(IDS))
        return reserved_last(with_column(batch, TEACHER_TARGETS, column))

    def _predict(self, teacher: _Teacher, sequences: Sequences) -> TopTargets:
        model, ids, is_target = teacher.model, torch.from_numpy(sequences.ids), torch.from_numpy(sequences.targets)
        # Each window's origin, start, first predicted token and end.
        spans: list[tuple[str, int, int, int]] = [
            (origin, begin + start, begin + first, begin + stop)
            for origin, begin, length in zip(
                sequences.origins, offsets_of(sequences.lengths).tolist(), sequences.lengths.tolist(), strict=False
            )
            for start, first, stop in spans_of(length, teacher.window)
            if sequences.targets[begin + first : begin + stop].any()
        ]
        lengths = [stop - start for _, start, _, stop in spans]
        usual = CPU_PASS_TOKENS if model.device.type == "cpu" else loading.GPU_BATCH_TOKENS
        count, done = int(is_target.sum()), 0
        shapes = (((count, self.top_k), torch.int32), ((count, self.top_k + 1), torch.float16))
        found = TopTargets(*(torch.empty(shape, dtype=dtype) for shape, dtype in shapes))
        for span in spans_within(lengths, self.batch_tokens or usual):
            own = spans[span]
            tokens = torch.cat([ids[start:stop] for _, start, _, stop in own])
            wanted = [is_target[start:stop] & (torch.arange(start, stop) >= first) for _, start, first, stop in own]
            model.check_ids(tokens, lengths[span], [origin for origin, *_ in own])
            places = torch.cat(wanted).nonzero()[:, 0] - 1
            for top in self._run(teacher, tokens, lengths[span], places):
                if top.logprobs.isnan().any():
                    raise CurateError(f"{own[0][0]}, or soon after: {self.model} gave numbers that are not finite.")
                for whole, part in zip(found, top, strict=True):
                    whole[done : done + len(part)] = part
                done += len(top.ids)
        return found

    def _run(self, teacher: _Teacher, tokens: Tensor, lengths: list[int], places: Tensor) -> list[TopTargets]:
        model = teacher.model
        with loading._busy, torch.no_grad(), varying_lengths(), autocast(model.device, teacher.dtype):
            states = model.states(tokens, lengths, places)
            return [
                top_targets(model.block_logits(states[block]), self.top_k, self.temperature, teacher.known)
                for block in blocks_of(states, model.vocab_size)
            ]
