"""The `curate-train` command. torch loads only once a command runs, so that `--help` is quick."""

import io
import logging
import sys
from typing import Any

import click

from curate import __version__
from curate.cli.terminal import printable
from curate.errors import CurateError, install_hint
from curate_train.cli.commands import TRAINERS, chat, compare, demo, trainer_command
from curate_train.cli.generate import generate
from curate_train.cli.plan import plan
from curate_train.cli.quantize import quantize
from curate_train.cli.targets import teacher_targets

_OF_THE_EXTRA = {"jsonargparse", "safetensors", "torch", "transformers", "yaml"}
# The library's messages name its arguments. These are their flags here.
_FLAGS = {
    "another checkpoint_dir": "another --out",
    "give eval_data": "--eval-data or --evaluate false",
    "give general_eval_data": "--general-eval-data or --evaluate-general false",
}


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The progress bar swaps sys.stderr, to keep such lines above itself.
        print(printable(record.getMessage()), file=sys.stderr)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # A model replies in any script, whatever the locale.
            sys.stdout.reconfigure(errors="backslashreplace")
        log, handler = logging.getLogger("curate"), _Warnings(logging.WARNING)
        log.addHandler(handler)
        try:
            return super().invoke(ctx)
        except CurateError as error:
            hints = [flag for words, flag in _FLAGS.items() if words in str(error)]
            hint = f"\nOn the command line: {', '.join(hints)}." if hints else ""
            raise click.ClickException(printable(str(error)) + hint) from error
        except ModuleNotFoundError as error:
            cause = error.__cause__ if isinstance(error.__cause__, ModuleNotFoundError) else error
            if (name := (cause.name or "").partition(".")[0]) not in _OF_THE_EXTRA:
                raise
            raise click.ClickException(f"Training needs {name}. {install_hint('train')}") from error
        finally:
            log.removeHandler(handler)


@click.group(
    cls=_Commands,
    commands=[*map(trainer_command, TRAINERS), chat, compare, demo, teacher_targets, generate, plan, quantize],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, message="curate-train %(version)s")
def main() -> None:
    """Train a model on what a curate pipeline wrote, and try it."""
