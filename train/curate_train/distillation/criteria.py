"""The three distillation losses as modules, for a loop of one's own. Each gives a mean over positions.

`mask` is true at the positions that count. The teacher's side gets no gradient.
"""

import torch
from torch import Tensor, nn

from curate.errors import SettingError
from curate.settings import check_flags, check_number, check_positive
from curate_train.losses.distillation import attention_error, divergence, feature_error


class DistillationKLLoss(nn.Module):
    """T² · KL(teacher ‖ student) at temperature T, from logits of [..., vocabulary]. `reverse` swaps the two."""

    def __init__(self, temperature: float = 4.0, *, reverse: bool = False) -> None:
        super().__init__()
        self.temperature, self.reverse = temperature, reverse
        check_positive(self, "temperature")
        check_flags(self, "reverse")

    def forward(self, student: Tensor, teacher: Tensor, mask: Tensor | None = None) -> Tensor:
        """The mean over the positions. `mask` is true at the positions that count. The teacher gets no gradient."""
        _check_shapes(self, student.shape == teacher.shape, student, teacher, "the same positions and vocabulary")
        terms = divergence(student, teacher.detach(), self.temperature, self.reverse)
        return self.temperature**2 * _mean(self, terms, mask)


class AttentionDistillationLoss(nn.Module):
    """The mean squared difference of causal maps, [batch, heads, tokens, tokens], over the keys up to each query.

    If the head counts differ, each model's heads are averaged. transformers gives maps only with eager attention.
    """

    def forward(self, student: Tensor, teacher: Tensor, mask: Tensor | None = None) -> Tensor:
        """The mean over the queries. `mask` is true at the positions that count. The teacher gets no gradient."""
        if student is None or teacher is None:
            raise SettingError('There is no attention map. Load the models with attn_implementation="eager".')
        fits = student.ndim == teacher.ndim == 4 and student[:, 0].shape == teacher[:, 0].shape
        _check_shapes(self, fits and student.shape[2] == student.shape[3], student, teacher, "maps of the same tokens")
        visible = torch.arange(1, student.shape[2] + 1, device=student.device)
        return _mean(self, attention_error(student.float(), teacher.detach().float(), visible), mask)


class FeatureDistillationLoss(nn.Module):
    """The mean squared difference of states of [..., width]. Where the widths differ it has a projection to train."""

    def __init__(self, student_width: int, teacher_width: int, *, normalize: bool = False) -> None:
        super().__init__()
        self.student_width, self.teacher_width, self.normalize = student_width, teacher_width, normalize
        check_number(self, "student_width", "teacher_width", low=1, whole=True)
        check_flags(self, "normalize")
        differ = student_width != teacher_width
        self.projection = nn.Linear(student_width, teacher_width, bias=False) if differ else None

    def _terms(self, student: Tensor, teacher: Tensor) -> Tensor:
        """One for each position."""
        widths = self.student_width, self.teacher_width
        fits = student.shape[:-1] == teacher.shape[:-1] and (student.shape[-1], teacher.shape[-1]) == widths
        _check_shapes(self, fits, student, teacher, "the same positions, and widths of {} and {}".format(*widths))
        weight = None if self.projection is None else self.projection.weight
        return feature_error(student, teacher.detach(), weight, self.normalize)

    def forward(self, student: Tensor, teacher: Tensor, mask: Tensor | None = None) -> Tensor:
        """The mean over the positions. `mask` is true at the positions that count. The teacher gets no gradient."""
        return _mean(self, self._terms(student, teacher), mask)


def _check_shapes(owner: nn.Module, fit: bool, student: Tensor, teacher: Tensor, needed: str) -> None:
    if not fit:
        raise SettingError(
            f"{type(owner).__name__} needs {needed}. The student's shape is {list(student.shape)}, and the teacher's "
            f"{list(teacher.shape)}."
        )


def _mean(owner: nn.Module, terms: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None and mask.shape != terms.shape:
        raise SettingError(f"{type(owner).__name__}: mask has the shape {list(mask.shape)}, not {list(terms.shape)}.")
    chosen = terms if mask is None else terms[mask.bool()]
    return chosen.sum() / max(1, chosen.numel())
