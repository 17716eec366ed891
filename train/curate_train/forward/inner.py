"""What a packed model has inside: the states after chosen layers, their attention maps, and whole rows of logits."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from curate.errors import SettingError
from curate_train.forward import attention
from curate_train.forward.attention import Glance
from curate_train.forward.packed import PackedModel
from curate_train.losses.blocks import Beside, Terms, blocks_of, filled, sum_over_logits
from curate_train.precision.policy import compute_dtype


class Inside(NamedTuple):
    """Each has a row for every token. `states` are what the head is given."""

    states: Tensor
    features: list[Tensor]
    glances: list[Glance]


class InnerModel(PackedModel):
    """Layers count as transformers' `hidden_states` do: 0 is the embedding, and the last has the final norm."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.depth: int = self.config.num_hidden_layers
        self._asked: tuple[Sequence[int], Sequence[int]] | None = None
        self._found = Inside(torch.empty(0), [], [])

    @cached_property
    def _blocks(self) -> nn.ModuleList:
        stacks = (each for each in self.transformer.get_decoder().modules() if isinstance(each, nn.ModuleList))
        if (blocks := next((stack for stack in stacks if len(stack) == self.depth), None)) is None:
            raise SettingError(f"{type(self.transformer).__name__} has no list of {self.depth} layers to read from.")
        return blocks

    def width(self, layer: int) -> int:
        return int(self._output.in_features if layer == self.depth else self.config.hidden_size)

    def inside(self, ids: Tensor, lengths: Sequence[int], features: Sequence[int], maps: Sequence[int]) -> Inside:
        if not features and not maps:
            return Inside(self.states(ids, lengths), [], [])
        # All travel side by side in one tensor, which `states` puts in the order of the sequences' tokens.
        self._asked = features, maps
        try:
            joined, shapes = self.states(ids, lengths), self._found
        finally:
            self._asked = None
        likes = _flattened(shapes)
        parts = joined.split([like.shape[1:].numel() for like in likes], 1)
        own = iter(part.unflatten(1, like.shape[1:]).to(like.dtype) for part, like in zip(parts, likes, strict=True))
        states, found = next(own), [next(own) for _ in features]
        return Inside(states, found, [each._replace(query=next(own), key=next(own)) for each in shapes.glances])

    def _run(self, **inputs: Tensor) -> Tensor:
        if self._asked is None:
            return super()._run(**inputs)
        (features, maps), seen = self._asked, {}

        def take(layer: int, _: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            seen[layer] = arguments[0] if arguments else keywords["hidden_states"]

        with ExitStack() as stack:
            for layer in set(features) - {self.depth}:
                block = self._blocks[layer]
                stack.enter_context(block.register_forward_pre_hook(partial(take, layer), with_kwargs=True))
            if self.depth in features:
                last = self._output.register_forward_pre_hook(partial(take, self.depth), with_kwargs=True)
                stack.enter_context(last)
            glances = stack.enter_context(attention.watching(maps))
            states = super()._run(**inputs)
        rows = Inside(states.flatten(0, 1), [seen[at].flatten(0, 1) for at in features], [glances[at] for at in maps])
        empty = [each._replace(query=_like(each.query), key=_like(each.key)) for each in rows.glances]
        self._found = Inside(_like(rows.states), [*map(_like, rows.features)], empty)
        return torch.cat([part.flatten(1) for part in _flattened(rows)], 1).view(*states.shape[:2], -1)

    def block_logits(self, states: Tensor) -> Tensor:
        return self.logits(filled(states))[: len(states)]

    def sum_over_logits(self, states: Tensor, beside: Beside, terms: Terms) -> tuple[Tensor, Tensor]:
        """The sum of the first of the `terms`, and all of them for each row with no gradient."""
        if (head := self.head) is not None:
            return sum_over_logits(states.to(compute_dtype(states)), head, beside, terms)

        def block_terms(own: Tensor, block: slice) -> Tensor:
            return terms(self.block_logits(own), *beside(block))

        blocks = blocks_of(states, self.vocab_size)
        parts = torch.cat([checkpoint(block_terms, states[block], block, use_reentrant=False) for block in blocks])
        return parts[:, 0].sum(), parts.detach()


def _flattened(inside: Inside) -> list[Tensor]:
    return [inside.states, *inside.features, *(part for each in inside.glances for part in (each.query, each.key))]


def _like(rows: Tensor) -> Tensor:
    return rows.new_empty((0, *rows.shape[1:]))


def attention_maps(glance: Glance, start: int, queries: Tensor, stop: int) -> Tensor:
    """[heads, queries, keys], for those tokens of a sequence, over its tokens from `start` to `stop`."""
    query, key = glance.query[queries].transpose(0, 1), glance.key[start:stop].transpose(0, 1)
    scores: Tensor = (query.unflatten(0, (len(key), -1)) @ key[:, None].mT).flatten(0, 1).float() * glance.scale
    if glance.softcap:
        scores = glance.softcap * torch.tanh(scores / glance.softcap)
    back = queries[:, None] - torch.arange(start, stop, device=queries.device)
    return scores.masked_fill((back < 0) | (back >= (glance.window or stop)), -torch.inf).softmax(-1)
