"""The tokens that end a completion."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from curate.settings import refuse
from curate_train.data.feed import Feed
from curate_train.models.parts import transformer_of
from curate_train.models.tokenizer import end_of_turn, tokenizer_of


def check_stop_ids(config: Any, vocabulary: int | None = None) -> None:
    if (stops := config.stop_ids) is None:
        return
    if not isinstance(stops, list | tuple) or not all(type(each) is int and each >= 0 for each in stops):
        refuse(config, "stop_ids", "a list of token ids, or None")
    object.__setattr__(config, "stop_ids", tuple(stops))
    if vocabulary is not None and max(stops, default=0) >= vocabulary:
        refuse(config, "stop_ids", f"below the vocabulary's size, {vocabulary:,}")


def templates_of(feed: Feed) -> list[str]:
    """Those that wrote the prompts."""
    return [facts["chat_template"] for _, facts in feed.token_facts if "chat_template" in facts]


def own_stops(model: nn.Module, templates: Sequence[str] = ()) -> tuple[int, ...]:
    generation, tokenizer = getattr(transformer_of(model), "generation_config", None), tokenizer_of(model)
    own = getattr(generation, "eos_token_id", None)
    stops = list(own) if isinstance(own, list | tuple) else [own]
    if tokenizer is not None:
        stops += [tokenizer.eos_token_id, end_of_turn(tokenizer) if tokenizer.chat_template else None]
        stops += [end_of_turn(tokenizer, template) for template in templates]
    return tuple(sorted({stop for stop in stops if stop is not None}))
