"""A training command's flags and YAML, which jsonargparse makes from the config classes and their docstrings."""

import argparse
import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, NoReturn

import click
import yaml
from jsonargparse import ArgumentParser

import curate_train
from curate.cli.terminal import printable
from curate.errors import SettingError
from curate.settings import refuse
from curate_train.adapters.config import PeftConfig, PeftType
from curate_train.adapters.files import CONFIG_NAMES
from curate_train.adapters.targets import ALL_LINEAR
from curate_train.cli.commands import Training
from curate_train.cli.judges import FLAGS
from curate_train.loop.config import LoopConfig
from curate_train.precision.float8_config import FP8TrainingConfig

FULL = "full"
# Each method's config class, by its name in curate_train.
METHODS = {str(method): name for method, name in CONFIG_NAMES.items()}
_DEFAULT_METHOD = "lora"
# These keep the places that their classes choose. The command puts the others on all linear layers.
_SELF_PLACED = (PeftType.IA3, PeftType.ADAPTER, PeftType.PREFIX_TUNING, PeftType.PROMPT_TUNING)
_EXAMPLES = {"Sequence": "a list, such as '[lm_head,norm]'", "Mapping": "a mapping, such as '{name: value}'"}
# What the parser says of the `None` in an optional flag's type hides what the flag takes.
_OF_UNIONS = r"Does not validate against any .*? Errors: - | - Expected a <class 'NoneType'>| Given value type: <.*?>"
_REQUIRED = "the following arguments are required: "
_FLAG = r"--\w[\w.-]*"
# What other trainers call a setting, where the spelling would not lead to ours.
_CALLED_ELSEWHERE = {
    "lr": "learning-rate",
    "epochs": "num-epochs",
    "steps": "max-steps",
    "rank": "r",
    "lora-r": "r",
    "lora-rank": "r",
    "alpha": "lora-alpha",
    "output": "out",
    "output-dir": "out",
    "dataset": "data",
    "model-name-or-path": "model",
    "per-device-train-batch-size": "batch-size",
}


@dataclass(frozen=True, kw_only=True)
class Job:
    """What to train, on what, and where the result goes.

    Args:
        model: A hub name, a model's folder, or an adapter's, which then trains on.
        data: A pipeline's output folder.
        eval_data: Another one to evaluate on. By default the validation split of the data, if it has one.
        evaluate: Whether to evaluate at all.
        out: The folder for the result, the metrics and the checkpoints.
        merge: Whether to write the model with the adapter in its weights too.
        checkpoints: Whether to save checkpoints, from which the same command continues.
        dtype: The format in which the model is loaded and written. auto is its own, or FP32 on a machine with no BF16
            and for a merge that would round the adapter away.
    """

    model: str
    data: str
    eval_data: str | None = None
    evaluate: bool = True
    out: str = "runs"
    merge: bool = False
    checkpoints: bool = True
    dtype: Literal["auto", "bf16", "fp32"] = "auto"

    def __post_init__(self) -> None:
        for name in ("model", "data", "eval_data", "out"):
            if getattr(self, name) == "":
                refuse(self, name, "a name")
        if self.eval_data is not None and not self.evaluate:
            refuse(self, "evaluate", "true when eval_data is given")


@dataclass(frozen=True)
class Options:
    """`adapter` is None in full fine-tuning. `adapter_flag` is one that chose it or its settings, if any did.

    Each of `judges` gives keywords for the trainer. `text` is all of it as YAML.
    """

    job: Job
    config: LoopConfig
    adapter: PeftConfig | None
    adapter_flag: str | None
    judges: list[Any]
    text: str

    def text_without_adapter(self) -> str:
        kept = {key: value for key, value in yaml.safe_load(self.text).items() if key not in ("method", "adapter")}
        return str(yaml.safe_dump(kept, sort_keys=False))


class _UsageError(click.ClickException):
    """click's own would print a usage line that knows none of the flags."""

    exit_code = 2


class _Parser(ArgumentParser):
    def add_argument(self, *names: Any, **settings: Any) -> Any:
        """Flags have dashes where YAML's keys have underscores, and a switch needs no value."""
        if settings.get("type") is bool:
            settings |= {"nargs": "?", "const": True}
        return super().add_argument(*(name.replace("_", "-") for name in names), **settings)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        message = re.sub(_OF_UNIONS, "", " ".join(message.split())).replace(" Given value: ", ", and got ")
        for kind, example in _EXAMPLES.items():
            message = message.replace(f"a <class 'collections.abc.{kind}'>", example)
        if message.startswith(_REQUIRED):
            message = _REQUIRED + ", ".join(map(_flag, message.removeprefix(_REQUIRED).split(", ")))
        lines = [printable(message), *self._suggestions(message), f"See `{self.prog} --help`."]
        raise _UsageError("\n".join(lines)) from ex

    def _suggestions(self, message: str) -> list[str]:
        flags = [flag for action in self._actions for flag in action.option_strings if re.fullmatch(_FLAG, flag)]
        if message.startswith("unrecognized arguments:"):
            meant = {typed: _nearest(typed, flags) for typed in re.findall(rf"(?<= ){_FLAG}", message)}
        elif key := re.search(r"[Oo]ption '([\w.-]+)' is not accepted", message):
            near = _nearest(_flag(key[1]), flags)
            meant = {key[1]: near and near.removeprefix("--").replace("-", "_")}
        else:
            return []
        return [f"For {typed}, did you mean {flag}?" for typed, flag in meant.items() if flag and flag != typed]


def _flag(key: str) -> str:
    return f"--{key.removeprefix('--').replace('_', '-')}"


def _nearest(typed: str, flags: Sequence[str]) -> str | None:
    """A flag is also known by its last part, since `--adapter.` is easily left out."""
    known = {flag[2:].rpartition(".")[2]: flag for flag in flags} | {flag[2:]: flag for flag in flags}
    name = _flag(typed)[2:]
    last = name.rpartition(".")[2]
    for candidate in (name, _CALLED_ELSEWHERE.get(last), last):
        if candidate in known:
            return known[candidate]
    # Compared whole, all of a group's flags would be close to each other.
    close = difflib.get_close_matches(last, [each for each in known if "." not in each], n=1, cutoff=0.75)
    return known[close[0]] if close else None


def new_parser(command: str, usage: str, summary: str) -> ArgumentParser:
    parser = _Parser(
        prog=f"curate-train {command}",
        usage=f"%(prog)s {usage}",
        description=summary,
        print_config="--print-config",
        allow_abbrev=False,
    )
    parser.add_argument("--config", action="config", help="A YAML file of these settings. Flags after it win.")
    methods = "The kind of adapter, or full to train every weight. It decides which --adapter flags there are."
    parser.add_argument("--method", choices=[*METHODS, FULL], default=_DEFAULT_METHOD, help=methods)
    return parser


def add_adapter(parser: ArgumentParser, method: str, skip: set[Any] | None = None) -> Any:
    """Gives the method's config class, or None if it has none."""
    if method not in METHODS:
        return None
    parser.add_class_arguments(adapter_type := getattr(curate_train, METHODS[method]), "adapter", skip=skip)
    if method not in _SELF_PLACED:
        parser.set_defaults({"adapter.target_modules": ALL_LINEAR})
        _restate_default(parser, "adapter.target_modules", "")
    return adapter_type


def parse_options(command: str, training: Training, arguments: Sequence[str]) -> Options:
    config_type, (method, adapter_flag) = getattr(curate_train, training.trainer).config_type, method_in(arguments)
    parser = new_parser(command, "--model MODEL --data DIR [options]", training.summary)
    parser.add_class_arguments(Job)
    for keyword in training.keywords:
        parser.add_class_arguments(*FLAGS[keyword])
    parser.add_class_arguments(config_type)
    parser.set_defaults(out=f"runs/{command}")
    _restate_default(parser, "checkpoint_dir", "By default, OUT/checkpoints.")
    _restate_default(parser, "log_dir", "By default, OUT.")
    adapter_type = add_adapter(parser, method)

    parsed = parser.parse_args(list(arguments))
    job, settings = instance_of(Job, parsed), _fields_of(config_type, parsed)
    if job.merge and adapter_type is None:
        raise SettingError("--merge is for adapters. Full fine-tuning writes the whole model without it.")
    if job.merge and adapter_type and not adapter_type.mergeable:
        raise SettingError(f"--method {method} cannot be merged into the model's weights. Leave out --merge.")
    if job.checkpoints:
        settings["checkpoint_dir"] = settings["checkpoint_dir"] or Path(job.out) / "checkpoints"
    else:
        for name in ("checkpoint_dir", "save_every_n_steps", "keep_last", "restore_best"):
            if settings[name] != getattr(config_type, name):
                raise SettingError(f"{name} has no effect with --checkpoints false. Leave one of them out.")
    settings["fp8"] = instance_of(FP8TrainingConfig, settings["fp8"])
    settings["log_dir"] = settings["log_dir"] or job.out
    adapter = adapter_type and parser.instantiate(parsed).adapter
    groups = [FLAGS[keyword] for keyword in training.keywords]
    judges = [instance_of(kind, parsed[prefix] if prefix else parsed) for kind, prefix in groups]
    return Options(job, config_type(**settings), adapter, adapter_flag, judges, parser.dump(parsed, skip_unset=False))


def instance_of(kind: Any, parsed: Any) -> Any:
    return kind(**_fields_of(kind, parsed))


def _fields_of(kind: Any, parsed: Any) -> dict[str, Any]:
    return {field.name: getattr(parsed, field.name) for field in fields(kind) if field.init}


def _restate_default(parser: ArgumentParser, key: str, sentence: str) -> None:
    """A docstring tells of the class's default, which is not the command's."""
    action = next(action for action in parser._actions if action.dest == key)
    action.help = f"{re.sub(r'(?s) *By default.*', '', action.help or '')} {sentence}".strip()


def _scout(arguments: Sequence[str], name: str) -> tuple[list[dict[str, Any]], list[str]]:
    """Before the flags are known: what each file and each `--name` says, and the other arguments."""
    scout = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    scout.add_argument(f"--{name}", dest="said", action="append", type=lambda value: {name: value})
    scout.add_argument("--config", dest="said", action="append", type=_read_yaml)
    try:
        found, others = scout.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise _UsageError(printable(str(error))) from error
    return found.said or [], others


def last_said(arguments: Sequence[str], name: str) -> Any:
    """By a flag or a file. None if neither gives it."""
    value = next((each[name] for each in reversed(_scout(arguments, name)[0]) if name in each), None)
    return None if value == "null" else value


def method_in(arguments: Sequence[str]) -> tuple[str, str | None]:
    """The last that a flag or a file names, which decides what other flags exist; and any adapter flag."""
    said, others = _scout(arguments, "method")
    method = str(last_said(arguments, "method") or _DEFAULT_METHOD)
    keys = [*others, *(f"--{key}" for each in said for key in each)]
    stray = next((key for key in keys if re.match(r"--adapter\b", key)), None)
    if method == FULL and stray:
        raise SettingError(f"--method full trains no adapter, so {stray} would have no effect. Leave one of them out.")
    return method, "--method" if "--method" in keys else stray


def _read_yaml(name: str) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(Path(name).expanduser().read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise argparse.ArgumentTypeError(f"{name} cannot be read: {' '.join(str(error).split())}") from error
    if not isinstance(settings, dict):
        raise argparse.ArgumentTypeError(f"{name} must hold lines of `setting: value`, as --print-config gives.")
    return settings
