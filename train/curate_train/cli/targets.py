"""`curate-train teacher-targets`: a teacher's predictions, stored beside the tokens."""

from typing import Any

import click

from curate.cli.execution import Execution, execution_options


@click.command("teacher-targets")
@click.option("--teacher", required=True, help="A hub name, a model's or an adapter's folder, or the --out of a run.")
@click.option("--data", required=True, metavar="DIR", help="The output folder of a pipeline that tokenises.")
@click.option("--top-k", type=int, help="How many of the likeliest tokens are kept.  [default: 32]")
@click.option("--temperature", type=float, help="`distill` must use the same.  [default: 4]")
@click.option("--window", type=int, help="The most tokens read at once.  [default: the model's, up to 8192]")
@click.option("--device", help="auto, cpu, cuda or cuda:N.")
@click.option("--precision", help="auto, bf16 or fp32.")
@click.option("--batch-tokens", type=int, help="Tokens in one forward pass.")
@click.option("--task-tokens", type=int, help="Tokens in one task, which is kept once it is done.  [default: 131072]")
@execution_options
def teacher_targets(teacher: str, data: str, **flags: Any) -> None:
    """Run a teacher once, and store its predictions for `distill`."""
    from curate import Pipeline, read
    from curate_train import TeacherTargets
    from curate_train.cli.output import model_in

    execution = Execution(**{name: flags.pop(name) for name in Execution.__dataclass_fields__})
    stage = TeacherTargets(model_in(teacher), **{name: value for name, value in flags.items() if value is not None})
    execution.execute(Pipeline(read(data), [stage]))
