"""Every strategy that the loop would accept, in order of speed, and the command for one."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple, get_args

from curate.errors import SettingError
from curate_train.adapters.lora import LoraConfig
from curate_train.planning.anatomy import Anatomy
from curate_train.planning.estimate import Estimate, estimate, loads_narrow, obstacle
from curate_train.planning.speed import step_cost
from curate_train.planning.workload import Method, Strategy, Workload
from curate_train.trainers.sft import SFTConfig

_SAVINGS = ((None, False), (1, False), (1, True), ("sqrt", False), ("sqrt", True))
# The default suits adapters, and is ten times too high for all the weights.
_FULL_RATE = "2e-5"


class Option(NamedTuple):
    strategy: Strategy
    memory: Estimate
    cost: float


def options(model: Anatomy, work: Workload) -> list[Option]:
    """The fastest first. Of equals, that with the larger micro-batch."""
    allowed = [strategy for strategy in _strategies(work) if not obstacle(model, work, strategy)]
    if not allowed:
        raise SettingError(obstacle(model, work, Strategy(method="qlora")))
    found = (Option(each, estimate(model, work, each), step_cost(model, work, each)) for each in allowed)
    return sorted(found, key=lambda option: option.cost)


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _strategies(work: Workload) -> Iterator[Strategy]:
    # On a CPU the host is the device, and paging changes nothing.
    optimizers: Any = ("adamw", "adam8bit", "paged_adam8bit")[: 2 if work.on_cpu else 3]
    layouts: Any = [(kind, cuts) for cuts in _divisors(work.devices) for kind in ("ddp", "fsdp")]
    savings: Any = _SAVINGS
    for method, (distribution, cuts), optimizer, (interval, offload) in product(
        get_args(Method), layouts if work.devices > 1 else layouts[:1], optimizers, savings
    ):
        if cuts == 1 or method == "full":
            whole = Strategy(
                method=method,
                optimizer=optimizer,
                checkpointing=interval,
                offload=offload,
                distribution=distribution,
                tensor_parallel=cuts,
            )
            yield from (replace(whole, micro_batch=rows) for rows in reversed(_divisors(whole.rows(work))))


def arguments(model: Anatomy, work: Workload, strategy: Strategy) -> list[str]:
    """The flags of `curate-train sft`, but for the model and the data."""
    flags = ["--method", strategy.method]
    if strategy.is_full:
        flags += ["--learning-rate", _FULL_RATE]
    elif work.rank != LoraConfig.r:
        flags += ["--adapter.r", str(work.rank)]
    flags += ["--dtype", "bf16"] * loads_narrow(model, work, strategy)
    for name, value in strategy.settings(work).items():
        if name in ("batch_size", "max_seq_length") or value != getattr(SFTConfig, name):
            flags += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return flags


def command(name: str, data: str, model: Anatomy, work: Workload, strategy: Strategy) -> str:
    """One line for a shell."""
    start = "curate-train" if work.devices == 1 else f"torchrun --nproc-per-node {work.devices} -m curate_train"
    # After a space, text that begins with a dash would be read as a flag.
    named = (
        f"{flag}{'=' if text[:1] == '-' else ' '}{_quoted(text)}"
        for flag, text in (("--model", name), ("--data", data))
    )
    return " ".join([start, "sft", *named, *arguments(model, work, strategy)])


def _quoted(text: str) -> str:
    """What a terminal must not be sent is spelt in bytes, which bash and zsh read back."""
    return shlex.quote(text) if text.isprintable() else "$'" + "".join(f"\\x{b:02x}" for b in os.fsencode(text)) + "'"
