"""How far a student is from its teacher, with one number for each position.

Hinton et al., 2015 (arXiv:1503.02531); Romero et al., 2014 (arXiv:1412.6550); Jiao et al., 2019 (arXiv:1909.10351).
"""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

# Stands for the logarithm of 0, with which 0 · log 0 would be NaN. FP16 holds it.
LOG_ZERO = -60000.0


def divergence(student: Tensor, teacher: Tensor, temperature: float, reverse: bool) -> Tensor:
    """Σ p log(p / q) over the last axis, p = softmax(teacher / T), q = softmax(student / T). `reverse` swaps them."""
    q, p = (_tempered(logits, temperature).log_softmax(-1) for logits in (student, teacher))
    if reverse:
        p, q = q, p
    # Some models rule a token out with −inf.
    return (p.exp() * (p.clamp(min=LOG_ZERO) - q.clamp(min=LOG_ZERO))).sum(-1)


def top_divergence(student: Tensor, ids: Tensor, logprobs: Tensor, temperature: float, reverse: bool) -> Tensor:
    """As `divergence`, over K + 1 outcomes: the K `ids`, and all other tokens as one. `logprobs` are the teacher's."""
    logits = _tempered(student, temperature)
    rest = logits.scatter(-1, ids, LOG_ZERO).logsumexp(-1, keepdim=True)
    return divergence(torch.cat([logits.gather(-1, ids), rest], -1), logprobs, 1, reverse)


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return logits if temperature == 1 else logits / temperature


def attention_error(student: Tensor, teacher: Tensor, visible: Tensor | int) -> Tensor:
    """The mean of (a − b)² over the heads and a query's `visible` keys, for maps of [..., heads, queries, keys].

    Heads are compared one to one if there are equally many. Otherwise each model's heads are averaged first.
    """
    if student.shape[-3] != teacher.shape[-3]:
        student, teacher = student.mean(-3, keepdim=True), teacher.mean(-3, keepdim=True)
    return (student - teacher).square().sum(-1).mean(-2) / visible


def feature_error(student: Tensor, teacher: Tensor, projection: Tensor | None, normalize: bool) -> Tensor:
    """The mean of (W h − g)² over the teacher's width. `normalize` first scales h and g to a mean square of 1."""
    student, teacher = student.float(), teacher.float()
    if normalize:
        student, teacher = (rms_norm(each, each.shape[-1:], eps=1e-6) for each in (student, teacher))
    if projection is not None:
        student = (student @ projection.T).float()
    return (student - teacher).square().mean(-1)
