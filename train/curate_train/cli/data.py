"""Whether a command's folders hold what it trains on. This is seen before a model is loaded, and said in flags."""

import os
import shlex
from pathlib import Path

from curate.errors import InputError, SchemaError
from curate.io.earlier import was_begun
from curate.io.manifest import MANIFEST
from curate.schema import user_columns
from curate_train.cli.output import is_run
from curate_train.data.replies import COMPLETION, PAIR, PROMPT
from curate_train.data.sequences import IDS
from curate_train.data.splits import open_split, split_names

_SEQUENCES = ("sft", "pretrain")
_PAIRS = ("dpo", "orpo", "simpo", "reward-model")
_PROMPTS = ("grpo", "dr-grpo", "dapo", "gspo", "ppo")
# A column, what rows with it are, and the commands that need it. Pairs and labelled replies have prompts too.
_KINDS = (
    (PAIR[0], "preference pairs", _PAIRS),
    (COMPLETION, "labelled replies", ("kto",)),
    (PROMPT, "prompts", _PROMPTS),
    (IDS, "conversations or documents", _SEQUENCES),
)
_SHOWN = 3


def check_exists(*folders: str | None) -> None:
    """Each must be an output folder. What is wrong within one is for its reader to say."""
    for name in filter(None, folders):
        if "://" in name:
            continue
        if not (folder := Path(name).expanduser()).exists():
            raise InputError(f"{name} does not exist. Give the output folder of a pipeline that tokenises.")
        if is_run(folder):
            raise InputError(f"{name} holds a training run. Give the output folder of a pipeline that tokenises.")
        names = [path.name for path in folder.glob("*")]
        if MANIFEST not in names and not was_begun(names):
            raise InputError(f"{name} is not the output folder of a pipeline. {_advice(name, folder)}")


def _advice(name: str, folder: Path) -> str:
    parents = list(Path(os.path.normpath(folder)).parents)[:3]  # As far as from data/train/part.parquet.
    if around := next((parent for parent in parents if folder.is_relative_to(parent / "data")), None):
        near = [around] if (around / MANIFEST).is_file() else []
    else:
        near = sorted(manifest.parent for manifest in folder.glob(f"*/{MANIFEST}"))
    if near:
        return f"Did you mean {' or '.join(map(str, near[:_SHOWN]))}?"
    return f"`curate clean {shlex.quote(name)} --out DIR --tokenizer MODEL` makes one from raw files."


def check_kind(command: str, *folders: str | None) -> None:
    """Commands that take several kinds of rows are left to their trainers."""
    for column, needed, commands in _KINDS:
        if command not in commands:
            continue
        for folder in filter(None, folders):
            if not (splits := split_names(folder)):
                continue
            columns = user_columns(open_split(folder, splits[-1]).schema)  # The splits have one schema.
            if column in columns:
                continue
            for other, found, fitting in _KINDS:
                if other in columns:
                    raise SchemaError(
                        f"{folder} holds {found}, and {command} needs {needed}. For this folder, use one of: "
                        f"{', '.join(fitting)}."
                    )
            raise SchemaError(
                f"{folder} is not tokenised: its columns are {', '.join(columns)}. Run its `curate clean` again with "
                "--tokenizer MODEL, or put Tokenize in its pipeline."
            )
