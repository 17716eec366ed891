"""Distillation from a live teacher, or from its stored targets."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from curate.errors import SettingError
from curate.schema import TEACHER_TARGETS
from curate.settings import check_flags, check_number, check_positive, refuse
from curate_train.data.feed import Feed, Source
from curate_train.data.lengths import check_lengths
from curate_train.data.replies import PROMPT
from curate_train.data.sequences import IDS
from curate_train.distillation.criteria import FeatureDistillationLoss
from curate_train.distillation.own_replies import OwnReplies
from curate_train.forward.frozen import check_apart
from curate_train.forward.inner import InnerModel
from curate_train.loop.callbacks import Callback
from curate_train.loop.config import LoopConfig
from curate_train.loop.optimizer import OptimizerFactory
from curate_train.models.tokenizer import check_vocabulary, tokenizer_of
from curate_train.objectives.distillation import Distillation, Layers, Lesson
from curate_train.rollouts.cached import CachedRollouts
from curate_train.rollouts.interface import Rollouts, Sampling
from curate_train.rollouts.stops import check_stop_ids, own_stops, templates_of
from curate_train.trainers.trainer import Trainer

log = logging.getLogger("curate")
_WEIGHTS = ("kl_loss_weight", "attention_loss_weight", "feature_loss_weight", "hard_label_weight")
_SAMPLING = ("max_new_tokens", "sampling_temperature", "top_p", "stop_ids", "sampling_batch_size")
# Each setting that turns something on, with those that say how.
_DEPENDENTS = {
    "attention_loss_weight": ("teacher_layers_for_attention", "student_layers_for_attention"),
    "feature_loss_weight": ("teacher_layers_for_feature", "student_layers_for_feature", "normalize_features"),
    "on_policy_fraction": _SAMPLING,
}
_USUAL_PAIRS = 4


@dataclass(frozen=True, kw_only=True)
class DistillationConfig(LoopConfig):
    """Learning from a teacher. The loss is the weighted sum of four parts.

    Args:
        max_seq_length: A longer sequence is an error, and is never cut silently. A pack may be longer than this.
        temperature: Divides both models' logits in the KL, which is multiplied by its square.
        kl_loss_weight: The weight of the KL between the two models' predictions.
        reverse_kl: Whether that is KL(student, teacher), which seeks the teacher's modes, and not KL(teacher, student).
        attention_loss_weight: The weight of the mean squared difference of attention maps.
        feature_loss_weight: The weight of the mean squared difference of hidden states.
        hard_label_weight: The weight of the cross-entropy of the data's own tokens.
        teacher_layers_for_feature: The teacher's layers whose states are compared: 0 is the embedding. By default
            four, evenly spaced.
        student_layers_for_feature: The student's, in the same order.
        normalize_features: Whether each state is first scaled to a mean square of 1.
        teacher_layers_for_attention: The teacher's layers whose maps are compared, from 1. By default four, evenly
            spaced.
        student_layers_for_attention: The student's, in the same order.
        on_policy_fraction: The share of sequences whose last reply the student writes itself.
        max_new_tokens: The longest such reply.
        sampling_temperature: Divides the student's logits as it writes.
        top_p: It samples only from the likeliest tokens that have this much probability.
        stop_ids: The tokens that end a reply. By default the model's, and the one that ends a turn.
        sampling_batch_size: The most replies that are sampled at once. It bounds the KV cache.
    """

    max_seq_length: int | None = 2048
    temperature: float = 4.0
    kl_loss_weight: float = 1.0
    reverse_kl: bool = False
    attention_loss_weight: float = 0.0
    feature_loss_weight: float = 0.0
    hard_label_weight: float = 0.0
    teacher_layers_for_feature: Sequence[int] | None = None
    student_layers_for_feature: Sequence[int] | None = None
    normalize_features: bool = False
    teacher_layers_for_attention: Sequence[int] | None = None
    student_layers_for_attention: Sequence[int] | None = None
    on_policy_fraction: float = 0.0
    max_new_tokens: int = 256
    sampling_temperature: float = 1.0
    top_p: float = 1.0
    stop_ids: tuple[int, ...] | None = None
    sampling_batch_size: int = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "max_seq_length", low=2, whole=True, optional=True)
        check_positive(self, "temperature", "sampling_temperature", "top_p")
        check_number(self, *_WEIGHTS, high=1e12)
        check_number(self, "on_policy_fraction", "top_p", high=1)
        check_number(self, "max_new_tokens", "sampling_batch_size", low=1, whole=True)
        check_flags(self, "reverse_kl", "normalize_features")
        check_stop_ids(self)
        if not any(getattr(self, name) for name in _WEIGHTS):
            refuse(self, "kl_loss_weight", "above 0 when the other three weights are 0")
        self._check_layers("feature", first=0)
        self._check_layers("attention", first=1)
        for switch, names in _DEPENDENTS.items():
            for name in () if getattr(self, switch) else names:
                if getattr(self, name) != getattr(DistillationConfig, name):
                    raise SettingError(f"DistillationConfig: {name} has no effect while {switch} is 0.")
        if self.on_policy_fraction == 1 and self.hard_label_weight:
            refuse(self, "hard_label_weight", "0 when the student writes every reply, as those have no labels")
        if self.on_policy_fraction and not any(getattr(self, name) for name in _WEIGHTS[:3]):
            refuse(self, "on_policy_fraction", "0 when only hard labels are learnt")

    def _check_layers(self, kind: str, first: int) -> None:
        names = [f"{role}_layers_for_{kind}" for role in ("student", "teacher")]
        for name in names:
            if (layers := getattr(self, name)) is None:
                continue
            is_list = isinstance(layers, list | tuple | range) and len(layers) > 0
            if not is_list or not all(type(layer) is int and layer >= first for layer in layers):
                refuse(self, name, f"a list of layer numbers from {first} on, or None")
            object.__setattr__(self, name, tuple(layers))
        if len({len(getattr(self, name) or ()) for name in names}) > 1:
            raise SettingError(f"DistillationConfig: {' and '.join(names)} pair layers up, so give both equally many.")


class DistillationTrainer(Trainer[DistillationConfig]):
    """Trains `model` to predict as `teacher` does. With no teacher, the data must have what TeacherTargets stores.

    `projections` has a FeatureDistillationLoss for each pair of layers. They train with the student, outside it.
    """

    config_type = DistillationConfig

    def __init__(
        self,
        model: nn.Module,
        config: DistillationConfig | None = None,
        *,
        teacher: nn.Module | None = None,
        rollouts: Rollouts | None = None,
        tokenizer: Any = None,
        callbacks: Sequence[Callback] = (),
        optimizer: OptimizerFactory | None = None,
    ) -> None:
        if isinstance(config, nn.Module):
            raise SettingError("DistillationTrainer takes the student first: (student, config, teacher=teacher).")
        super().__init__(model, config, tokenizer=tokenizer, callbacks=callbacks, optimizer=optimizer)
        config = self.config
        if teacher is not None:
            check_apart(model, teacher, "teacher")
        elif live := next((name for name in _DEPENDENTS if getattr(config, name)), None):
            raise SettingError(f"DistillationTrainer: {live} needs a live teacher. Stored targets serve only the KL.")
        if rollouts is not None and not (isinstance(rollouts, Rollouts) and config.on_policy_fraction):
            raise SettingError("DistillationTrainer: rollouts need on_policy_fraction, and the method `generate`.")
        if rollouts is not None and config.sampling_batch_size != DistillationConfig.sampling_batch_size:
            refuse(config, "sampling_batch_size", "left out with rollouts of your own")
        self._student, self._teacher = InnerModel(model), None if teacher is None else InnerModel(teacher)
        check_stop_ids(config, self._student.vocab_size)
        self._rollouts = rollouts or CachedRollouts(config.sampling_batch_size)
        self._layers = [*map(Layers, self._layer_map("feature"), self._layer_map("attention"))]
        self.projections = nn.ModuleList()
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(config.seed)
            for own, other in zip(*(each.features for each in self._layers), strict=True):
                assert self._teacher is not None
                widths = self._student.width(own), self._teacher.width(other)
                self.projections.append(FeatureDistillationLoss(*widths, normalize=config.normalize_features))

    def _layer_map(self, kind: str) -> list[Sequence[int]]:
        """The student's layers, and the teacher's."""
        if self._teacher is None or not getattr(self.config, f"{kind}_loss_weight"):
            return [(), ()]
        depths = {"student": self._student.depth, "teacher": self._teacher.depth}
        count, found = min(_USUAL_PAIRS, *depths.values()), []
        for role, depth in depths.items():
            name = f"{role}_layers_for_{kind}"
            found.append(getattr(self.config, name) or [depth * step // count for step in range(1, count + 1)])
            if max(found[-1]) > depth:
                refuse(self.config, name, f"at most {depth}, the {role}'s last layer")
        return found

    def _objective(self) -> Distillation:
        config = self.config
        lesson = Lesson(
            temperature=config.temperature,
            reverse=config.reverse_kl,
            kl_weight=config.kl_loss_weight,
            attention_weight=config.attention_loss_weight,
            feature_weight=config.feature_loss_weight,
            hard_label_weight=config.hard_label_weight,
            student_layers=self._layers[0],
            teacher_layers=self._layers[1],
            max_length=config.max_seq_length,
            pass_tokens=config.pass_tokens,
            fuse=config.fuse_layers,
        )
        return Distillation(self._student, self._teacher, self.projections, lesson)

    @property
    def _speaker(self) -> nn.Module:
        """The model whose tokenizer says what the ids mean. A student that was built from a config has none."""
        models = [each.model for each in (self._student, self._teacher) if each]
        return next((model for model in models if tokenizer_of(model) is not None), self.model)

    def _open(self, data: Any, training: bool, split: str | None = None) -> Feed:
        feed, config = super()._open(data, training, split), self.config
        check_lengths(feed.order.catalog, config.max_seq_length)
        names = feed.schema.names
        if PROMPT in names and IDS not in names and config.on_policy_fraction < 1:
            raise SettingError("The data has prompts, and no replies to learn from. Set on_policy_fraction=1.")
        for name, facts in feed.token_facts if self._speaker is not self.model else ():
            check_vocabulary(self._speaker, name, facts)
        untaught = [
            each.split.name for each in feed.order.catalog.shelves if TEACHER_TARGETS not in each.split.schema.names
        ]
        if self._teacher is None and config.kl_loss_weight and untaught:
            which = untaught[0] if TEACHER_TARGETS in names else "the data"
            raise SettingError(
                f"There is no teacher, and {which} has no {TEACHER_TARGETS}. Give the trainer teacher=, or put "
                "TeacherTargets in the pipeline."
            )
        if self._teacher is not None and training and TEACHER_TARGETS in names:
            log.warning(f"The live teacher is used, and not the data's {TEACHER_TARGETS}. Leave it out to use those.")
        return feed

    def _source(self, objective: Distillation, feed: Feed, data: Any) -> Source:
        if not (config := self.config).on_policy_fraction:
            return feed
        stops = {stop for model in (self.model, self._speaker) for stop in own_stops(model, templates_of(feed))}
        sampling = Sampling(
            max_new_tokens=config.max_new_tokens,
            temperature=config.sampling_temperature,
            top_p=config.top_p,
            stop_ids=tuple(sorted(stops)) if config.stop_ids is None else config.stop_ids,
        )
        limits = (config.max_seq_length, *(each.max_positions for each in (self._student, self._teacher) if each))
        limit = min(filter(None, limits), default=None)
        return OwnReplies(feed, self._student, self._rollouts, sampling, config.on_policy_fraction, limit)
