"""`curate-train plan`: the memory that each strategy would take, and the fastest settings that fit."""

from typing import Any

import click

from curate.cli.terminal import show
from curate.engine.memory import limit_in_bytes
from curate.errors import SettingError

_USUAL_LENGTH = 2048


def _size(context: click.Context, parameter: click.Parameter, text: str) -> int:
    try:
        if size := limit_in_bytes(text):
            return size
    except (SettingError, OverflowError):
        pass
    raise click.BadParameter(f"give a size such as 24GB, 80GiB or 800MB, not {text!r}.")


@click.command(context_settings={"show_default": True})
@click.option("--model", required=True, help="A hub name, a model's folder, or the --out of a run.")
@click.option("--memory", required=True, metavar="SIZE", callback=_size, help="Of one GPU or process, such as 24GB.")
@click.option("--max-seq-length", "seq_length", type=int, help="In tokens.  [default: 2048, if the model can]")
@click.option("--batch-size", default=8, help="Rows in one optimizer step, for each device.")
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", help="cuda needs no GPU here.")
@click.option("--devices", default=1, help="How many GPUs or processes.")
@click.option("--precision", type=click.Choice(["auto", "bf16", "fp16", "fp32", "fp8"]), default="auto")
@click.option("--method", type=click.Choice(["full", "lora", "qlora"]), help="Choose only among this one's settings.")
@click.option("--adapter.r", "rank", default=8, help="LoRA's rank.")
@click.option("--spare", type=click.IntRange(0, 90), default=10, help="The percentage of the memory to leave free.")
@click.option("--data", default="DATA", metavar="DIR", help="For the command that is printed. It is not read.")
def plan(
    model: str, memory: int, seq_length: int | None, device: str, method: str | None, spare: int, data: str, **job: Any
) -> None:
    """Estimate each strategy's memory, and print the fastest settings that fit.

    Only the model's config is read. The exit status is 1 if nothing fits.
    """
    from curate_train.cli.output import model_in
    from curate_train.planning.advice import Plan
    from curate_train.planning.anatomy import read_anatomy
    from curate_train.planning.workload import Workload
    from curate_train.precision.policy import choose_device

    anatomy = read_anatomy(model_in(model))
    if seq_length is None:
        seq_length = min(_USUAL_LENGTH, anatomy.max_positions or _USUAL_LENGTH)
    work = Workload(seq_length=seq_length, device=choose_device(device).type if device == "auto" else device, **job)
    planned = Plan(anatomy, work, memory, spare / 100, method)
    show(list(planned.lines(model, data)))
    if not planned.fits(planned.choice):
        raise SystemExit(1)
