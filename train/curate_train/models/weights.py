"""Filling a model's tensors from saved ones, and telling one set of weights from another."""

import hashlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from curate_train.parallel.shards import whole

_SAMPLE = 64


def mismatch_of(saved: Mapping[str, Tensor], live: Mapping[str, Tensor]) -> str | None:
    for wrong, what in (
        (live.keys() - saved.keys(), "it lacks"),
        (saved.keys() - live.keys(), "there is no place for"),
    ):
        if wrong:
            return f"{what} {min(wrong)}" + (f" and {len(wrong) - 1} more" if len(wrong) > 1 else "")
    for key, tensor in live.items():
        if saved[key].shape != tensor.shape:
            return f"{key} has the shape {list(saved[key].shape)} there, and {list(tensor.shape)} here"
    return None


@torch.no_grad()
def copy_or_mismatch(saved: Mapping[str, Tensor], live: Mapping[str, Tensor]) -> str | None:
    """Copy all, or else nothing and say why."""
    if mismatch := mismatch_of(saved, live):
        return mismatch
    for key, tensor in live.items():
        tensor.copy_(saved[key])
    return None


def sample_digest(weights: Iterable[Tensor]) -> str:
    """Of a few values of each tensor, rounded to BF16: quick, and the same in FP32 and BF16."""
    digest = hashlib.sha256()
    for weight in weights:
        sample = whole(weight).reshape(-1)[:: max(1, weight.numel() // _SAMPLE) | 1]
        digest.update(sample.to("cpu", torch.bfloat16).float().numpy().tobytes())
    return digest.hexdigest()[:16]
