"""What `curate-train plan` prints: a table, the command to run, and what would help if there is none."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from curate.errors import SettingError
from curate_train.planning.activations import CHECKED
from curate_train.planning.anatomy import Anatomy
from curate_train.planning.choice import Option, command, options
from curate_train.planning.workload import Strategy, Workload

_METHODS = {"full": "Full", "lora": "LoRA", "qlora": "QLoRA"}
_COLUMNS = ("GB", "Batch", "Weights", "Grads", "Optim.", "Activ.", "Other", "Peak", "Time", "Fits")
# The steps of the checklist, as (method, optimizer, checkpointing).
_LADDER = (
    *(("full", "adamw", None), ("full", "adam8bit", None), ("full", "adam8bit", 1)),
    *(("lora", "adamw", None), ("lora", "adamw", 1), ("qlora", "adamw", None), ("qlora", "adamw", 1)),
)
_SHORTEST, _MOST_DEVICES = 64, 64


def label(strategy: Strategy) -> str:
    parts = {
        _METHODS[strategy.method]: True,
        strategy.optimizer.replace("_adam8bit", ""): strategy.optimizer != "adamw",
        "checkpointing" if strategy.checkpointing == 1 else str(strategy.checkpointing): strategy.checkpointing,
        "offload": strategy.offload,
        "FSDP": strategy.distribution == "fsdp",
        f"TP {strategy.tensor_parallel}": strategy.tensor_parallel > 1,
    }
    return " + ".join(name for name, is_used in parts.items() if is_used)


def _gb(size: float) -> str:
    return f"{size / 1e9:,.2f}" if size < 10e9 else f"{size / 1e9:,.1f}"


def _leanest(found: Sequence[Option]) -> Option:
    """The fastest of those that are within a hundredth of the least."""
    least = min(option.memory.peak for option in found)
    return next(option for option in found if option.memory.peak <= 1.01 * least)


@dataclass(frozen=True)
class Plan:
    """`memory` is one device's, in bytes. An option fits if it leaves the share `spare` of that free."""

    model: Anatomy
    work: Workload
    memory: int
    spare: float = 0.1
    method: str | None = None

    @cached_property
    def _all(self) -> list[Option]:
        return options(self.model, self.work)

    def _of(self, method: str | None) -> list[Option]:
        return [option for option in self._all if method in (None, option.strategy.method)]

    def fits(self, option: Option) -> bool:
        return option.memory.peak <= self.memory * (1 - self.spare)

    def _best(self, found: Sequence[Option]) -> Option:
        return next(filter(self.fits, found), None) or _leanest(found)

    @cached_property
    def choice(self) -> Option:
        """The fastest that fits, or else the one that comes nearest."""
        if not (found := self._of(self.method)):
            raise SettingError("The model is saved in NF4, so only QLoRA can train it.")
        return self._best(found)

    def lines(self, name: str, data: str) -> Iterator[str]:
        work, choice = self.work, self.choice
        precision = choice.strategy.settings(work)["precision"].upper()
        yield f"{name}: {self.model.parameters / 1e9:,.3g} billion parameters, {self.model.depth} blocks."
        yield (
            f"{work.devices} x {work.device} with {_gb(self.memory)} GB, {self.spare:.0%} of it kept spare; "
            f"{precision}; {work.batch_size} x {work.seq_length:,} tokens a step on each."
        )
        yield from ("", *self._table(), "")
        yield "Batch is micro-batch x accumulation. Time is counted from arithmetic and traffic, and not measured."
        if not work.on_cpu:
            yield "On one H100, such figures were from 16% below to 7% above what torch reserved."
        if self.model.family not in CHECKED:
            yield f"The activations of a {self.model.family} are a rough count, by its likeness to other models."
        if any(block.stack_size for block in self.model.blocks):
            yield "Stacked experts take no adapter, and QLoRA does not quantise them."
        yield ""
        if self.fits(choice):
            yield f"The fastest that fits is {self._describe(choice)}:"
        else:
            yield f"Nothing fits{f' with --method {self.method}' if self.method else ''}. These would help:"
            yield from (f"  {remedy}" for remedy in self._remedies())
            yield f"The nearest is {self._describe(choice)}:"
        yield f"  {command(name, data, self.model, work, choice.strategy)}"
        if not choice.strategy.is_full:
            yield from self._on_full(name, data)

    def _describe(self, option: Option) -> str:
        host = f" (and up to {_gb(option.memory.host)} GB on the host)" if option.memory.host else ""
        each = " for each process" if self.work.devices > 1 else ""
        return f"{label(option.strategy)}, with a peak of {_gb(option.memory.peak)} GB{host}{each}"

    def _on_full(self, name: str, data: str) -> Iterator[str]:
        if not (found := self._of("full")):
            yield "Full fine-tuning is not possible, as the model is saved in NF4."
        elif self.fits(best := self._best(found)):
            yield f"Full fine-tuning fits too, as {self._describe(best)}:"
            yield f"  {command(name, data, self.model, self.work, best.strategy)}"
        else:
            yield f"Full fine-tuning does not fit. At its leanest it is {self._describe(best)}."

    def _table(self) -> Iterator[str]:
        """Each step of the checklist, and the best of each method, with the micro-batch and layout that suit it."""
        groups = [
            [
                option
                for option in self._of(method)
                if (option.strategy.optimizer, option.strategy.checkpointing) == (optimizer, interval)
                and not option.strategy.offload
            ]
            for method, optimizer, interval in _LADDER
        ]
        shown = dict.fromkeys(self._best(group) for group in (*groups, *map(self._of, _METHODS)) if group)
        rows: list[tuple[str, ...]] = [_COLUMNS]
        for option in sorted(shown, key=lambda each: list(_METHODS).index(each.strategy.method)):
            settings, memory = option.strategy.settings(self.work), option.memory
            batch = f"{settings['batch_size']} x {settings['gradient_accumulation_steps']}"
            verdict = "yes" if self.fits(option) else "barely" if memory.peak <= self.memory else "no"
            sizes = map(_gb, (*memory[:5], memory.peak))
            rows.append((label(option.strategy), batch, *sizes, f"{option.cost / self._all[0].cost:.2f}", verdict))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for first, *others in rows:
            yield "  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])])

    def _remedies(self) -> Iterator[str]:
        """Each but the last is tried first."""
        work = self.work

        def works(plan: Plan) -> bool:
            return plan.fits(plan.choice)

        def fits_with(**changes: int | str) -> bool:
            return works(replace(self, work=replace(work, batch_size=1, **changes)))  # type: ignore[arg-type]

        if self.method and works(free := replace(self, method=None)):
            yield f"Another method: --method {free.choice.strategy.method}"
        if work.dtype.itemsize == 4 and fits_with(precision="bf16"):
            yield "A narrower format: --precision bf16" + (", which this CPU emulates slowly" * (not work.has_bf16))
        lengths = [2**power for power in range(int(math.log2(work.seq_length - 1)), 0, -1) if 2**power >= _SHORTEST]
        if length := next((each for each in lengths if fits_with(seq_length=each)), None):
            yield f"Shorter rows: --max-seq-length {length}, with Tokenize(max_length={length}) and packs no longer"
        counts = [2**power for power in range(work.devices.bit_length(), _MOST_DEVICES.bit_length())]
        if count := next((each for each in counts if not work.on_cpu and fits_with(devices=each)), None):
            yield f"More devices: --devices {count}"
        needed = math.ceil(self.choice.memory.peak / (1 - self.spare) / 1e8) / 10
        yield f"More memory: --memory {needed:g}GB, or a smaller model"
