"""peft's options that choose layers, turned into names that `find_targets` takes."""

import re
from collections.abc import Sequence
from typing import Any

from torch import nn

from curate.settings import as_names
from curate_train.adapters.targets import ALL_LINEAR, Targets, find_targets, matches, pattern_of, plain_modules


def take_layer_choice(options: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """The settings that all methods share. Their options are removed from `options`.

    peft passes over a name that matches nothing, so its folders have such names. The saved tensors must fit all the
    same, so nothing is lost by leaving them out.
    """
    paths = [path for path, _ in plain_modules(model)]
    targets: Targets = options.pop("target_modules", None) or ()
    if not isinstance(targets, str):
        targets = _matching(targets, paths) or targets
    excluded = options.pop("exclude_modules", None) or ()
    numbers, lists = options.pop("layers_to_transform", None), as_names(options.pop("layers_pattern", None))
    numbers = [numbers] if isinstance(numbers, int) else numbers
    if excluded or numbers:
        found = find_targets(model, targets) if targets == ALL_LINEAR else [p for p in paths if matches(p, targets)]
        by_number = numbers and not isinstance(targets, str)
        chosen = [
            path
            for path in found
            if not matches(path, excluded) and (not by_number or path in targets or _number(path, lists) in numbers)
        ]
        targets = chosen or targets
    whole = _matching(options.pop("modules_to_save", None) or (), paths)
    return {"target_modules": targets} | ({"modules_to_save": whole} if whole else {})


def drop_idle_patterns(options: dict[str, Any], paths: Sequence[str]) -> None:
    for option in ("rank_pattern", "alpha_pattern"):
        given = options.get(option) or {}
        options[option] = {key: value for key, value in given.items() if any(map(pattern_of(key).fullmatch, paths))}


def _matching(names: Sequence[str], paths: Sequence[str]) -> list[str]:
    endings = {".".join(parts[start:]) for parts in (path.split(".") for path in paths) for start in range(len(parts))}
    return [name for name in names if name in endings]


def _number(path: str, lists: Sequence[str]) -> int | None:
    """A layer's place in the first list that has one of these names, or in the first list below the top."""
    rules = [rf"(?:.*?\.)??(?:{name})\.(?P<place>\d+)\." for name in lists] or [r".*?\.[^.]*\.(?P<place>\d+)\."]
    return next((int(found["place"]) for rule in rules if (found := re.match(rule, path))), None)
