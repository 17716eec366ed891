"""Distillation: the mean over the targets of w₁ · T² · KL + w₂ · attention + w₃ · features + w₄ · cross-entropy.

Every part is taken at the position that predicts the target, so all share one denominator.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad
from torch.utils.checkpoint import checkpoint

from curate.buffers import to_numpy
from curate.errors import SettingError
from curate.schema import TEACHER_TARGETS
from curate_train.data.batches import PaddingFreeBatch
from curate_train.data.sequences import IGNORED
from curate_train.distillation import stored
from curate_train.distillation.own_replies import SAMPLED
from curate_train.distillation.stored import TopTargets
from curate_train.forward.attention import Glance
from curate_train.forward.frozen import frozen
from curate_train.forward.inner import InnerModel, Inside, attention_maps
from curate_train.loop import ranks
from curate_train.losses.distillation import attention_error, divergence, top_divergence
from curate_train.models.weights import sample_digest
from curate_train.objectives.next_token import cut_batch
from curate_train.objectives.objective import Loss, Objective, Pass, pass_limit

# Attention maps are made for so many queries at a time, and again in the backward pass.
_QUERIES, _GPU_QUERIES = 256, 1024


class Layers(NamedTuple):
    features: Sequence[int] = ()
    maps: Sequence[int] = ()


@dataclass(frozen=True, kw_only=True)
class Lesson:
    temperature: float
    reverse: bool
    kl_weight: float
    attention_weight: float
    feature_weight: float
    hard_label_weight: float
    student_layers: Layers
    teacher_layers: Layers
    max_length: int | None
    pass_tokens: int | None
    fuse: bool


class Exercise(NamedTuple):
    """`is_sampled` has a flag for each sequence."""

    batch: PaddingFreeBatch
    is_sampled: Tensor
    top: TopTargets | None


class Distillation(Objective[Exercise]):
    """`matchers` has a FeatureDistillationLoss for each pair of feature layers."""

    def __init__(
        self, student: InnerModel, teacher: InnerModel | None, matchers: nn.ModuleList, lesson: Lesson
    ) -> None:
        self.student, self._teacher, self._matchers, self._lesson = student, teacher, matchers, lesson
        self._has_looked = False
        projects = next(matchers.parameters(), None) is not None
        self.model = nn.ModuleDict({"student": student.model, "features": matchers}) if projects else student.model

    @property
    def subject(self) -> nn.Module:
        return self.student.model

    def identity(self) -> dict[str, Any]:
        teacher = self._teacher
        return {"hash of the teacher's weights": teacher and sample_digest(teacher.model.parameters())}

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.student.active())
            if self._teacher is not None:
                stack.enter_context(frozen(self._teacher, self.student.device, self._lesson.fuse))
            for model in (self.student, self._teacher) if self._lesson.attention_weight else ():
                if model is not None and not model.isolates:
                    raise SettingError(
                        f"The attention maps of {type(model.transformer).__name__} cannot be read, as its sequences "
                        "cannot be packed. Set attention_loss_weight to 0."
                    )
            yield

    @property
    def _wants_kl(self) -> bool:
        """An evaluation gives the KL and the cross-entropy whatever their weights."""
        return self._lesson.kl_weight > 0 or not torch.is_grad_enabled()

    def passes(self, micro_batches: Sequence[pa.RecordBatch]) -> list[Pass[Exercise]]:
        lesson, passes = self._lesson, []
        for rows in filter(len, micro_batches):
            batch, top = PaddingFreeBatch.from_rows(rows, lesson.max_length), None
            for model in filter(None, (self.student, self._teacher)):
                model.check_ids(batch.input_ids[0], batch.seq_lens, batch.origins)
            if self._teacher is None and TEACHER_TARGETS in rows.schema.names and batch.num_targets:
                top = stored.from_rows(rows, batch, lesson.temperature, self.student.vocab_size)
                self._warn_of_thin_targets(top)
            is_sampled = torch.zeros(len(batch.seq_lens), dtype=torch.bool)
            if SAMPLED in rows.schema.names:
                is_sampled = torch.tensor(to_numpy(rows.column(SAMPLED)))
            done = 0
            for span, part in cut_batch(batch, pass_limit(lesson.pass_tokens, self.student.device)):
                own = top and TopTargets(*(each[done : done + part.num_targets] for each in top))
                work = Exercise(part, is_sampled[span], own)
                passes.append(Pass(work, part.num_targets, part.input_ids.numel(), part.origins))
                done += part.num_targets
        return passes

    def _warn_of_thin_targets(self, top: TopTargets) -> None:
        if not self._has_looked and ranks.is_first() and (mass := 1 - top.logprobs[:, -1].exp().mean()) < 0.5:
            logging.getLogger("curate").warning(
                f"The stored tokens hold only {mass:.1%} of the teacher's probability, and so say little. Store them "
                "at a lower temperature, or with a larger top_k."
            )
        self._has_looked = True

    def loss(self, data: Exercise) -> Loss:
        lesson, batch, device = self._lesson, data.batch, self.student.device
        ids, targets = batch.input_ids[0], batch.loss_mask[0].nonzero()[:, 0]
        owners = torch.bucketize(targets, batch.cu_seqlens[1:].long(), right=True)
        places, theirs = (targets - 1).to(device), None
        if self._teacher is not None and (self._wants_kl or any(lesson.teacher_layers)):
            with torch.no_grad():
                theirs = self._teacher.inside(ids, batch.seq_lens, *lesson.teacher_layers)
        ours = self.student.inside(ids, batch.seq_lens, *lesson.student_layers)
        metrics: dict[str, tuple[Tensor | float, float]] = {}
        terms, total = torch.zeros(len(targets), device=device), torch.zeros((), device=device)
        if self._wants_kl or lesson.hard_label_weight:
            # What the student sampled is no label.
            labels = ids[targets].masked_fill(data.is_sampled[owners], IGNORED).to(device)
            their_states = None if theirs is None else theirs.states[places]
            total, terms = self._output_terms(ours.states[places], their_states, data.top, labels, metrics)
        if theirs is not None:
            for name, weight, errors in self._inner_terms(ours, theirs, places, batch.seq_lens):
                terms, metrics[name] = terms + weight * errors, (errors.sum(), len(errors))
        by_origin = terms.new_zeros(len(batch.seq_lens)).index_add(0, owners.to(device), terms)
        # The outputs' terms have their gradient only as a sum. It is added with a value of 0.
        carrier = (total - total.detach()).nan_to_num()
        return Loss(by_origin + pad(carrier[None], (0, len(by_origin) - 1)), metrics)

    def _output_terms(
        self, states: Tensor, theirs: Tensor | None, top: TopTargets | None, labels: Tensor, metrics: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        lesson, teacher = self._lesson, self._teacher
        has_kl = self._wants_kl and (theirs is not None or top is not None)
        has_labels = lesson.hard_label_weight > 0 or not torch.is_grad_enabled()

        def beside(block: slice) -> Sequence[Tensor]:
            if has_kl and teacher is not None and theirs is not None:
                with torch.no_grad():
                    return labels[block], teacher.block_logits(theirs[block])
            return labels[block], *(each[block].to(labels.device) for each in (top if has_kl and top else ()))

        def terms(logits: Tensor, wanted: Tensor, *taught: Tensor) -> Tensor:
            kl = surprise = logits.new_zeros(len(logits))
            if len(taught) == 2:
                kl = top_divergence(logits, taught[0], taught[1], lesson.temperature, lesson.reverse)
            elif taught:
                # With one tokenizer, two heads differ only by rows at the end that stand for no token.
                shared = min(logits.shape[1], taught[0].shape[1])
                own = logits if shared == logits.shape[1] else logits[:, :shared]
                kl = divergence(own, taught[0][:, :shared], lesson.temperature, lesson.reverse)
            if has_labels:
                surprise = cross_entropy(logits, wanted, reduction="none")
            loss = lesson.kl_weight * lesson.temperature**2 * kl + lesson.hard_label_weight * surprise
            return torch.stack([loss, kl, surprise], 1)

        total, parts = self.student.sum_over_logits(states, beside, terms)
        if has_kl:
            metrics["kl"] = parts[:, 1].sum(), len(parts)
        if has_kl and top is not None:
            metrics["stored_mass"] = float(top.logprobs[:, :-1].exp().sum()), len(parts)
        if has_labels:
            metrics["hard_label_loss"] = parts[:, 2].sum(), int((labels >= 0).sum())
        return total, parts[:, 0]

    def _inner_terms(
        self, ours: Inside, theirs: Inside, places: Tensor, lengths: Sequence[int]
    ) -> Iterator[tuple[str, float, Tensor]]:
        """Each is the mean over its pairs of layers."""
        if ours.features:
            pairs: Any = zip(self._matchers, ours.features, theirs.features, strict=True)
            errors = [matcher._terms(own[places], other[places]) for matcher, own, other in pairs]
            yield "feature_loss", self._lesson.feature_weight, torch.stack(errors).mean(0)
        if ours.glances:
            starts = [0, *accumulate(lengths)]
            firsts = torch.searchsorted(places, places.new_tensor(starts)).tolist()
            most = _QUERIES if places.is_cpu else _GPU_QUERIES
            spans = [
                (start, queries)
                for start, (low, high) in zip(starts, pairwise(firsts), strict=False)
                for queries in (places[low:high].split(most) if low < high else ())
            ]
            errors = [
                torch.cat([checkpoint(_map_errors, own, other, *span, use_reentrant=False) for span in spans])
                for own, other in zip(ours.glances, theirs.glances, strict=True)
            ]
            yield "attention_loss", self._lesson.attention_weight, torch.stack(errors).mean(0)


def _map_errors(ours: Glance, theirs: Glance, start: int, queries: Tensor) -> Tensor:
    stop = int(queries[-1]) + 1
    student, teacher = (attention_maps(each, start, queries, stop) for each in (ours, theirs))
    return attention_error(student, teacher, queries - start + 1)
