"""Which layers an adapter goes on, by peft's rule."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from torch import nn

from curate.errors import SettingError
from curate_train.adapters.layer import LINEAR, unwrapped
from curate_train.models.parts import CLASSIFIERS, find_transformer, heads_of

Targets = str | Sequence[str]
ALL_LINEAR = "all-linear"
_STRING_RULE = 'A string is a regular expression for the whole path, and names go in a list, such as ["q_proj"]'
# The query and value projections, or the one that holds them, as families of models name them.
_USUAL = (
    ("q_proj", "v_proj"),
    ("qkv_proj",),
    ("c_attn",),
    ("query_key_value",),
    ("Wqkv",),
    ("query", "value"),
    ("q_lin", "v_lin"),
    ("q", "v"),
)
KEYS_AND_VALUES = (
    ("k_proj", "v_proj"),
    *(names for names in _USUAL if len(names) == 1),
    ("key", "value"),
    ("k_lin", "v_lin"),
    ("k", "v"),
)
_ENDS_ATTENTION = re.compile(r"(?i)(attn|attention)\.(o_proj|out_proj|c_proj|(output\.)?dense|out_lin|o|wo)$")
_ENDS_FEED_FORWARD = re.compile(r"(?i)(^|\.)(down_proj|c_proj|fc2|fc_out|dense_4h_to_h|output\.dense|lin2|wo|w2)$")


def plain_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module within, as it was named before any adapter came."""
    for name, child in module.named_children():
        child = unwrapped(child)
        yield path + name, child
        yield from plain_modules(child, f"{path}{name}.")


def matches(path: str, targets: Targets) -> bool:
    if isinstance(targets, str):
        return re.fullmatch(targets, path) is not None
    return any(path.endswith(name) and f".{path}".endswith(f".{name}") for name in targets)


def pattern_of(key: str) -> re.Pattern[str]:
    """A key of `rank_pattern` or `alpha_pattern` is a regular expression for a path's end, from a dot on."""
    return re.compile(rf"(.*\.)?({key})")


def ends_attention(path: str) -> bool:
    return _ENDS_ATTENTION.search(path) is not None


def ends_feed_forward(path: str) -> bool:
    return _ENDS_FEED_FORWARD.search(path) is not None and not ends_attention(path)


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    modules = dict(plain_modules(model))
    return {path: each for path, each in modules.items() if _is_linear(each, modules.get(path.rpartition(".")[0]))}


def usual_names(paths: Collection[str], families: Sequence[Sequence[str]] = _USUAL) -> Sequence[str]:
    """Those of the first family whose names are all there."""
    return next((names for names in families if all(any(matches(p, [name]) for p in paths) for name in names)), ())


def find_targets(model: nn.Module, targets: Targets) -> dict[str, nn.Module]:
    """The linear layers that `targets` names, by path. With no targets, the query and value projections."""
    found, places = _named(model, targets), Counter(each for _, each in model.named_modules(remove_duplicate=False))
    if shared := next((path for path, layer in found.items() if places[layer] > 1), None):
        raise SettingError(
            f"target_modules: {shared} is in the model under several names, and merging would change all of them. "
            "Leave it out."
        )
    return found


def _named(model: nn.Module, targets: Targets) -> dict[str, nn.Module]:
    modules, linear = dict(plain_modules(model)), linear_layers(model)
    candidates = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in linear)) or "none"
    advice = f"The model's linear layers are named: {candidates}."
    if targets == ALL_LINEAR:
        heads = [unwrapped(head) for head in heads_of(model)]
        targets = [path for path, module in linear.items() if module not in heads]
        if targets:
            return {path: linear[path] for path in targets}
    if not targets and not (targets := usual_names(linear)):
        raise SettingError(f"There are no usual target_modules for {type(model).__name__}, so name them. {advice}")
    for target in [targets] if isinstance(targets, str) else [[name] for name in targets]:
        if not any(matches(path, target) for path in modules):
            rule = _STRING_RULE if isinstance(target, str) else "Names are exact"
            raise SettingError(f"target_modules: nothing matches {target!r}. {rule}. {advice}")
    found = {path: module for path, module in modules.items() if matches(path, targets)}
    if other := next((path for path in found if path not in linear), None):
        raise SettingError(
            f"target_modules: {other} is a {type(found[other]).__name__}, which takes no adapter. {advice}"
        )
    return found


def _is_linear(module: nn.Module, parent: nn.Module | None) -> bool:
    # Multi-head attention reads its output layer's weight and never calls it, as Mamba does with dt_proj. Some routers
    # of experts are subclasses of a linear layer that return their choices.
    only_read = isinstance(parent, nn.MultiheadAttention) or (parent is not None and _is_time_step(module, parent))
    only_in_name = only_read or type(module).__name__.endswith("Router")
    return isinstance(module, LINEAR) and not only_in_name


def _is_time_step(module: nn.Module, parent: nn.Module) -> bool:
    return parent._modules.get("dt_proj") is module and "Mamba" in type(parent).__name__


def classifier_heads(model: nn.Module) -> list[str]:
    """The names of a classifier's head, which is new and so trains whole with every adapter."""
    transformer = find_transformer(model)
    if not type(transformer).__name__.endswith(("ForSequenceClassification", "ForTokenClassification")):
        return []
    return [name for name in ("pre_classifier", *CLASSIFIERS) if name in transformer._modules]


def task_of(model: nn.Module, whole: Sequence[str]) -> str | None:
    """peft's name for what the model does, given the modules that train whole."""
    if (transformer := find_transformer(model)) is None:
        return None
    if any(name in transformer._modules and name in whole for name in CLASSIFIERS):
        return "TOKEN_CLS" if type(transformer).__name__.endswith("ForTokenClassification") else "SEQ_CLS"
    return "CAUSAL_LM" if transformer.can_generate() and not transformer.config.is_encoder_decoder else None
