"""The flags that say how to run a pipeline, and the running itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from curate import Pipeline, Summary

F = TypeVar("F", bound=Callable[..., Any])

_FORMATS = "parquet, jsonl, jsonl.gz, jsonl.zst, nemo-sft, nemo-chat or megatron.  [default: parquet]"
COUNT = click.IntRange(min=1)
FOLDER = click.Path(file_okay=False)  # Text, since Path would turn "s3://x" into a local name.


def execution_options(command: F) -> F:
    options = [
        click.option("--out", type=FOLDER, metavar="DIR", help="The output folder. Required, except to preview."),
        click.option("--out-format", metavar="NAME", help=_FORMATS),
        click.option("--workers", type=COUNT, metavar="N", help="Cores to use.  [default: all]"),
        click.option("--ray", metavar="ADDRESS", help="Run on this Ray cluster, such as 10.0.0.1:6379 or auto."),
        click.option("--memory-limit", metavar="SIZE", help="The memory to plan for on each machine, such as 2GB."),
        click.option("--work-dir", type=FOLDER, metavar="DIR", help="Where work is kept.  [default: in --out]"),
        click.option("--fresh", is_flag=True, help="Redo the work that an earlier run on this folder finished."),
        click.option("--preview", type=COUNT, metavar="N", help="Only show what each stage does to the first N rows."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@dataclass(frozen=True)
class Execution:
    out: str | None
    out_format: str | None
    workers: int | None
    ray: str | None
    memory_limit: str | None
    work_dir: str | None
    fresh: bool
    preview: int | None

    def __post_init__(self) -> None:
        if self.out == "" or (self.preview is None and self.out is None):
            raise click.UsageError("Say where to write with --out DIR, or look first with --preview N.")
        for name in ("out_format", "workers", "ray", "memory_limit", "work_dir", "fresh"):
            if self.preview is not None and getattr(self, name):
                raise click.UsageError(f"--preview runs no job, so --{name.replace('_', '-')} has no effect with it.")
        if self.ray is not None and self.workers:
            raise click.UsageError("--ray uses every CPU of the cluster, so --workers has no effect with it.")

    def execute(self, pipeline: "Pipeline") -> "Summary | None":
        """A preview has no summary."""
        if self.preview is not None:
            pipeline.preview(self.preview)
            if self.out is not None:
                click.echo(f"\nThis was a preview: nothing was written to {self.out}.")
        elif self.out is not None:
            from curate.executors.ray import RayExecutor

            summary = pipeline.run(
                self.out,
                format=self.out_format or "parquet",
                workers=self.workers,
                executor=None if self.ray is None else RayExecutor(self.ray),
                memory_limit=self.memory_limit,
                work_dir=self.work_dir,
                fresh=self.fresh,
                summary=False,
            )
            click.echo(f"{summary}\nWritten to {self.out}.")
            return summary
        return None
