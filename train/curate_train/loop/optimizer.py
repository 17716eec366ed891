"""The run's optimizer: AdamW, Adam8bit, or the user's own on the same parameter groups."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from curate.errors import SettingError
from curate_train.loop import ranks
from curate_train.loop.config import LoopConfig
from curate_train.parallel.shards import weight_of

OptimizerFactory = Callable[[list[dict[str, Any]]], Optimizer]
_BY_ELEMENT = ("SGD", "Adam", "AdamW", "Adam8bit", "Adamax", "Adadelta", "Adagrad", "NAdam", "RAdam", "RMSprop")


def build_optimizer(
    weights: Sequence[nn.Parameter],
    rates: Mapping[nn.Parameter, float],
    config: LoopConfig,
    make: OptimizerFactory | None,
) -> Optimizer:
    """`rates` has the peak rates that are not the run's."""
    groups = [
        {"params": chosen, "lr": config.learning_rate if rate is None else rate, "weight_decay": decay}
        for rate in (None, *sorted(set(rates.values())))
        for decays, decay in ((True, config.weight_decay), (False, 0.0))
        if (chosen := [weight for weight in weights if (weight.ndim > 1) == decays and rates.get(weight) == rate])
    ]
    betas = (config.adam_beta1, config.adam_beta2)
    if make is None and config.optimizer == "adamw":
        return torch.optim.AdamW(groups, betas=betas, eps=config.adam_epsilon, fused=True)
    if make is None:
        from curate_train.optim.adam8bit import Adam8bit

        paged = config.optimizer == "paged_adam8bit"
        return Adam8bit(
            groups, betas=betas, eps=config.adam_epsilon, block_size=config.optimizer_block_size, paged=paged
        )
    optimizer = make(groups)
    if not isinstance(optimizer, Optimizer):
        raise SettingError(f"optimizer must give a torch.optim.Optimizer, and gave a {type(optimizer).__name__}.")
    _refuse_overruled(optimizer, config)
    name = type(optimizer).__name__
    if any(weight_of(each) is not each for each in weights) and name not in _BY_ELEMENT and ranks.is_first():
        logging.getLogger("curate").warning(
            f"{name} is given each process's part of a weight. That is right only if it updates each number on its own."
        )
    return optimizer


def check_optimizer(name: str, optimizer: object, config: LoopConfig) -> None:
    if not callable(optimizer):
        raise SettingError(f"{name}: optimizer must make one from parameter groups, as the class torch.optim.SGD does.")
    for setting in ("optimizer", "adam_beta1", "adam_beta2", "adam_epsilon"):
        if getattr(config, setting) != getattr(LoopConfig, setting):
            raise SettingError(f"{name}: {setting} is for the default optimizer. Give yours its own.")


def _refuse_overruled(optimizer: Optimizer, config: LoopConfig) -> None:
    """A group's values win over those given to the constructor, which would be ignored."""
    arguments = inspect.signature(type(optimizer)).parameters
    for name, setting in (("lr", "learning_rate"), ("weight_decay", "weight_decay")):
        if name not in arguments or name not in optimizer.defaults:
            continue
        given, used = optimizer.defaults[name], [group[name] for group in optimizer.param_groups]
        if given not in (arguments[name].default, getattr(config, setting), *used):
            raise SettingError(
                f"The optimizer was given {name}={given!r}, which the run's {setting}={getattr(config, setting)!r} "
                f"would overrule. Set {setting} in the {type(config).__name__}."
            )
