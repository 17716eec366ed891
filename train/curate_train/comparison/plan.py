"""A comparison's settings, and all that is decided or refused before the first run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from curate.errors import InputError, SettingError
from curate.settings import check_number, refuse
from curate_train.comparison.budget import Budget
from curate_train.comparison.folders import (
    HeldOut,
    Side,
    check_tokenizers,
    favours_a_side,
    held_out_split,
    own_validation,
    read_held_out,
    token_facts,
)
from curate_train.comparison.overlap import rows_seen

_STEP_TOKENS, _MOST_FROM_SCRATCH = 1024, 300_000
_FEW_STEPS, _UNEVEN_TARGETS = 50, 1.1


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """What is compared, on which data, and for how long.

    Args:
        a: A pipeline's output folder.
        b: Another, made with the same tokenizer.
        model: A hub name, a model's folder, or an adapter's. Without it, a small Llama starts from random weights.
        eval_data: An output folder of data that neither pipeline read. By default each side's validation split.
        benchmarks: Output folders by name, as in '{gsm8k: out/gsm8k}'. Their leaked rows are counted, and stay.
        eval_tokens: A larger held-out set or benchmark is sampled down to about this many tokens.
        seeds: How many runs each side gets.
        tokens: What each run reads, prompts included. By default one pass over the smaller side, and without a model
            at most 300,000.
        step_tokens: Tokens in an optimizer step. By default 1,024, or the longest sequence if that is more.
    """

    a: str
    b: str
    model: str | None = None
    eval_data: str | None = None
    benchmarks: Mapping[str, str] | None = None
    eval_tokens: int = 100_000
    seeds: int = 3
    tokens: int | None = None
    step_tokens: int | None = None

    def __post_init__(self) -> None:
        for name in ("a", "b", "model", "eval_data"):
            if getattr(self, name) == "":
                refuse(self, name, "a name")
        if not all(name and folder for name, folder in (self.benchmarks or {}).items()):
            refuse(self, "benchmarks", "names, each with a folder")
        check_number(self, "seeds", low=2, whole=True)
        check_number(self, "eval_tokens", low=2, whole=True)
        check_number(self, "tokens", "step_tokens", low=2, whole=True, optional=True)


@dataclass(frozen=True)
class Plan:
    """`facts` are what Tokenize recorded. `notes` tell what a reader of the result must know."""

    sides: dict[str, Side]
    sets: list[HeldOut]
    budget: Budget
    seeds: range
    facts: dict[str, Any]
    notes: list[str]


def make_plan(job: Comparison, max_length: int | None) -> Plan:
    named = {"held-out": job.eval_data} if job.eval_data else own_validation([job.a, job.b])
    benchmarks = dict(job.benchmarks or {})
    if taken := named.keys() & benchmarks.keys():
        raise SettingError(f"The held-out data is called {min(taken)!r}. Give the benchmark another name.")
    places = {name: (folder, held_out_split(folder)) for name, folder in (named | benchmarks).items()}
    facts = {
        folder: token_facts(folder, split) for folder, split in [(job.a, "train"), (job.b, "train"), *places.values()]
    }
    notes = check_tokenizers(facts)
    sets = [
        HeldOut(name, *place, name in benchmarks, *read_held_out(*place, job.eval_tokens, max_length))
        for name, place in places.items()
    ]
    sides = {"a": Side(job.a), "b": Side(job.b)}
    for name, side in sides.items():
        for held_out, seen in zip(sets, rows_seen(sets, side.read(max_length)), strict=True):
            held_out.seen[name] = seen
    notes += [note for held_out in sets for note in _vet(held_out)]
    if any(favours_a_side(*places[name], [job.a, job.b]) for name in named):
        notes.append(
            "A side's own held-out split is like its training data, and favours it. It is fairer to give --eval-data "
            "what neither pipeline read."
        )
    notes += _contrast(sides["a"], sides["b"])
    budget = _budget(job, list(sides.values()))
    if budget.steps < _FEW_STEPS:
        notes.append(f"Each run has only {budget.steps} steps. Raise --tokens, or lower --step-tokens.")
    return Plan(sides, sets, budget, range(job.seeds), facts[job.a], notes)


def _contrast(a: Side, b: Side) -> list[str]:
    if a.digest == b.digest:
        return ["A and B have the same training data, byte for byte."]
    shares = [side.targets / side.tokens for side in (a, b)]
    if max(shares) < _UNEVEN_TARGETS * min(shares):
        return []
    return [f"{shares[0]:.0%} of A's tokens are targets, and {shares[1]:.0%} of B's. Equal tokens are unequal targets."]


def _vet(held_out: HeldOut) -> list[str]:
    name, rows, seen = held_out.name, len(held_out.targets), int(held_out.seen_by_either.sum())
    in_a, in_b = (int(held_out.seen[side].sum()) for side in "ab")
    overlap = f"{seen:,} of {rows:,} rows are in the training data ({in_a:,} in A's, {in_b:,} in B's)"
    notes = [] if held_out.is_whole else [f"{name}: a random {rows:,} rows are used. --eval-tokens takes more."]
    if held_out.is_benchmark and seen:
        notes.append(f"{name}: {overlap}. They count, and flatter the side that has them.")
    elif 2 * seen > rows:
        # What is left is mostly what one pipeline dropped, which is no fair sample.
        raise InputError(
            f"{held_out.folder}, {held_out.split} split: {overlap}, so it is not held out. Set data aside before both "
            "pipelines, and give it as --eval-data."
        )
    elif seen:
        notes.append(f"{name}: {overlap}, and are left out.")
    if rows - (0 if held_out.is_benchmark else seen) < 2:
        raise InputError(f"{held_out.folder}, {held_out.split} split: one row is too little to evaluate on.")
    return notes


def _budget(job: Comparison, sides: list[Side]) -> Budget:
    longest, smaller = max(side.longest for side in sides), min(side.tokens for side in sides)
    if (step := job.step_tokens or max(_STEP_TOKENS, longest)) < longest:
        raise SettingError(f"step_tokens is {step:,}, and the longest sequence has {longest:,} tokens. Raise it.")
    tokens = job.tokens or (smaller if job.model else min(smaller, _MOST_FROM_SCRATCH))
    if tokens < step:
        raise SettingError(f"A budget of {tokens:,} tokens is less than one step of {step:,}. Raise --tokens.")
    return Budget(tokens, tokens // step)
