"""The policy that training stays near: by default the trained one as it was at the start, adapters included."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from curate_train.adapters.dylora import refuse_drawn_ranks
from curate_train.data.replies import Replies
from curate_train.forward.frozen import check_apart, frozen
from curate_train.forward.packed import PackedModel
from curate_train.forward.replies import reply_logprobs
from curate_train.loop import ranks
from curate_train.models.parts import evaluating
from curate_train.models.weights import sample_digest
from curate_train.parallel.shards import is_spread, local, original, part_for, whole


class Reference:
    """Without a `model` of its own it copies only what trains, on first use, and swaps that into the policy.

    A trainer keeps it, so that a later evaluation or a second call to `train` still compares with the start.
    """

    def __init__(self, policy: nn.Module, model: nn.Module | None, fuse: bool) -> None:
        if model is not None:
            check_apart(policy, model, "reference")
        else:
            refuse_drawn_ranks(policy, "This trainer")
        self._own, self._fuse = None if model is None else PackedModel(model), fuse
        self._start: dict[nn.Parameter, Tensor] = {}
        self._swaps: list[tuple[nn.Parameter, Tensor]] = []

    @contextmanager
    def active(self, policy: PackedModel) -> Iterator[None]:
        self._policy = policy
        if self._own is not None:
            with frozen(self._own, policy.device, self._fuse):
                yield
            return
        ranks.settle()
        weights = {original(weight): weight for weight in policy.model.parameters()}
        for key, weight in weights.items():
            if weight.requires_grad and key not in self._start:
                # A device has no room for the whole of what is spread.
                values = whole(weight).cpu() if is_spread(weight) else weight.detach()
                narrow = values.to(torch.bfloat16, copy=True)
                self._start[key] = narrow if torch.equal(narrow.to(values), values) else values.clone()
        live = [(weights.get(key, key), start) for key, start in self._start.items()]
        self._swaps = [(weight, part_for(weight, start).to(weight.device)) for weight, start in live]
        try:
            yield
        finally:
            self._swaps = []

    def identity(self) -> dict[str, str]:
        weights = self._start.values() if self._own is None else self._own.model.parameters()
        return {"hash of the reference's weights": sample_digest(weights)}

    @contextmanager
    def in_use(self) -> Iterator[PackedModel]:
        """On all ranks at once, and not between a forward pass of the policy and its backward pass."""
        ranks.settle()
        trained = [(weight, local(weight).clone() if is_spread(weight) else weight.data) for weight, _ in self._swaps]
        try:
            _put(self._swaps)
            with torch.no_grad(), evaluating(self._policy.model):
                yield self._own or self._policy
            ranks.settle()
        finally:
            _put(trained)


def _put(values: Sequence[tuple[nn.Parameter, Tensor]]) -> None:
    for weight, data in values:
        if is_spread(weight):  # FSDP holds on to the shard's memory.
            local(weight).copy_(data)
        else:
            weight.data = data.to(weight)


class ReferenceTotals:
    """Each reply's log-probability under the reference, computed once, and shared by the ranks.

    Checkpoints hold them: computed again beside other rows, they would differ in their last bits.
    """

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._known: dict[int, float] = {}

    def of(self, passes: Sequence[Replies]) -> list[Tensor]:
        """Every rank must call it."""
        keys = [_keys(replies) for replies in passes]
        new: dict[int, float] = {}
        unknown = [(own, each) for own, each in zip(keys, passes, strict=True) if not self._known.keys() >= {*own}]
        if any(ranks.gather(bool(unknown))):
            with self._reference.in_use() as model:
                for own, replies in unknown:
                    new.update(zip(own, replies.totals(reply_logprobs(model, replies)).tolist(), strict=True))
        for found in ranks.gather(new):
            self._known.update({key: total for key, total in found.items() if key not in self._known})
        return [torch.tensor([self._known[key] for key in own]) for own in keys]

    def state_dict(self) -> dict[str, Any]:
        return {"keys": torch.tensor([*self._known], dtype=torch.long), "totals": torch.tensor([*self._known.values()])}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._known = dict(zip(state["keys"].tolist(), state["totals"].tolist(), strict=True))


def _keys(replies: Replies) -> list[int]:
    return [
        int.from_bytes(hashlib.blake2b(ids.numpy().data, digest_size=8, salt=prompt.to_bytes(8)).digest(), signed=True)
        for ids, prompt in zip(replies.sequences(), replies.prompt_lengths.tolist(), strict=True)
    ]
