"""What a compiled block is given in the place of a pack's layout, and what the visit learns from it afterwards."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from curate_train.forward.attention import IMPLEMENTATIONS, Sight, Unseen, attend_within, note_glance


def is_aside(config: Any, arguments: Sequence[Any]) -> bool:
    """Whether a model that trains on packs is called on something else, such as the two tokens of an idle rank."""
    packs = getattr(config, "_attn_implementation", None) in IMPLEMENTATIONS.values()
    return packs and not any(isinstance(each, Sight) for each in arguments)


@contextmanager
def outside_graph(
    block: nn.Module, arguments: Sequence[Any], operator: Callable[..., Any]
) -> Iterator[tuple[list[Any], list[Callable[..., Tensor]]]]:
    """Gives the block's arguments without their sights, and the attention for each number that `operator` is given."""
    sights = {place: each for place, each in enumerate(arguments) if isinstance(each, Sight)}
    unseen = {place: Unseen(operator, number, sights[place].visit.was_watched) for number, place in enumerate(sights)}
    yield (
        [unseen.get(place, each) for place, each in enumerate(arguments)],
        [partial(attend_within, sight) for sight in sights.values()],
    )
    for place, sight in sights.items():
        sight.visit.layers.add(block)
        for glimpse in unseen[place].glimpses or ():
            note_glance(sight, *glimpse)
