"""`curate-train compare`: its flags, each seed's model, and the order of the runs."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

import click
import yaml
from torch import nn

from curate.cli.terminal import show
from curate.errors import SettingError
from curate.settings import check_number, refuse
from curate_train.adapters.config import PeftConfig
from curate_train.cli import options, output
from curate_train.cli.data import check_exists
from curate_train.cli.small_model import HEAD_WIDTH, small_llama
from curate_train.cli.train import hide_bars_in_logs, open_model
from curate_train.comparison.plan import Comparison, make_plan
from curate_train.comparison.result import describe_plan, describe_result, result_of
from curate_train.comparison.runs import Runs, write_json
from curate_train.loop.callbacks import Record
from curate_train.precision.policy import choose_device, choose_dtype
from curate_train.trainers.sft import SFTConfig

RESULT = "comparison.json"
_RATE_FROM_SCRATCH = 3e-3
# The budget and the seeds take the place of some. Others would let a side stop or be chosen at its luckiest.
_NOT_FLAGS = {
    *("batch_size", "gradient_accumulation_steps", "num_epochs", "max_steps", "seed", "shuffle"),
    *("eval_every_n_steps", "eval_at_start", "max_eval_batches", "best_metric", "lower_is_better"),
    *("early_stopping_patience", "early_stopping_min_delta", "restore_best", "distribution", "tensor_parallel"),
    *("checkpoint_dir", "save_every_n_steps", "keep_last", "log_dir", "tensorboard"),
}


@dataclass(frozen=True, kw_only=True)
class Job(Comparison):
    """What is compared, on which data, and for how long.

    Args:
        out: The folder for the result and the finished runs.
        dtype: The format in which --model is loaded. auto is its own, or FP32 on a machine with no BF16.
        width: Without --model, the small Llama's hidden size.
        layers: The number of its blocks.
    """

    out: str = "runs/compare"
    dtype: Literal["auto", "bf16", "fp32"] = "auto"
    width: int = 64
    layers: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "width", "layers", low=1, whole=True)
        if self.width % HEAD_WIDTH:
            refuse(self, "width", f"a multiple of {HEAD_WIDTH}")
        if not self.out:
            refuse(self, "out", "a name")
        for name in ("width", "layers") if self.model else ("dtype",):
            if getattr(self, name) != getattr(Job, name):
                raise SettingError(f"--{name} has no effect {'with' if self.model else 'without'} --model.")


@dataclass(frozen=True)
class Choices:
    job: Job
    config: SFTConfig
    adapter: PeftConfig | None
    adapter_flag: str | None
    settings: dict[str, Any]


def parse_compare(summary: str, arguments: Sequence[str]) -> Choices:
    has_model = options.last_said(arguments, "model") is not None
    method, adapter_flag = options.method_in(arguments)
    if not has_model and adapter_flag and method != options.FULL:
        raise SettingError(f"{adapter_flag} needs --model. Without it, every weight of a small model is trained.")
    parser = options.new_parser("compare", "A B [options]", summary)
    parser.add_argument("a", metavar="A", type=str, help="A pipeline's output folder.")
    parser.add_argument("b", metavar="B", type=str, help="Another, made with the same tokenizer.")
    parser.add_class_arguments(Job, skip={"a", "b"})
    parser.add_class_arguments(SFTConfig, skip=set(_NOT_FLAGS))
    adapter_type = options.add_adapter(parser, method, skip={"seed"}) if has_model else None
    if not has_model:
        parser.set_defaults(method=options.FULL, learning_rate=_RATE_FROM_SCRATCH)
    parsed = parser.parse_args(list(arguments))
    loop = {field.name: parsed[field.name] for field in fields(SFTConfig) if field.name not in _NOT_FLAGS}
    loop["fp8"] = options.instance_of(type(SFTConfig.fp8), loop["fp8"])
    adapter = adapter_type and parser.instantiate(parsed).adapter
    settings = json.loads(json.dumps(yaml.safe_load(parser.dump(parsed, skip_unset=False))))
    return Choices(options.instance_of(Job, parsed), SFTConfig(**loop), adapter, adapter_flag, settings)


def run_compare(summary: str, arguments: Sequence[str]) -> None:
    chosen = parse_compare(summary, arguments)
    job, out = chosen.job, Path(chosen.job.out).expanduser()
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise SettingError("compare runs in one process. Start it without torchrun.")
    if (out / "settings.yaml").exists() or output.results(out):
        raise SettingError(f"{out} holds a training run. Choose another --out.")
    check_exists(job.a, job.b, job.eval_data, *(job.benchmarks or {}).values())
    source = job.model and output.model_in(job.model)
    plan = make_plan(job, chosen.config.max_seq_length)

    def build(seed: int) -> nn.Module:
        if not source:
            return small_llama(plan.facts["vocab_size"], job.width, job.layers, seed)
        adapter = chosen.adapter and replace(chosen.adapter, seed=seed)
        return open_model(source, job.dtype, adapter, chosen.adapter_flag)[0]

    # The plan stands for its own settings, by what they came to.
    free = {*(field.name for field in fields(Comparison)), "out", "progress"} - {"model"}
    decisive = {name: value for name, value in chosen.settings.items() if name not in free}
    if decisive["precision"] == "auto":  # Or a run from another machine could be set against one in another format.
        decisive["precision"] = str(choose_dtype("auto", choose_device(chosen.config.device)))
    hide_bars_in_logs()
    with output.claimed(out):
        show(describe_plan(plan))
        runs = Runs(plan, chosen.config, build, decisive, out)
        untrained, records = runs.untrained(), dict[str, list[Record]](a=[], b=[])
        (out / RESULT).unlink(missing_ok=True)  # Or an earlier result could pass for that of a broken-off command.
        try:
            for seed in plan.seeds:
                for side, own in records.items():
                    own.append(runs.trained(side, seed))
        except KeyboardInterrupt:
            done = sum(map(len, records.values()))
            click.echo(f"\nStopped with {done} of {2 * job.seeds} runs done. The same command continues.", err=True)
            sys.exit(130)
        write_json(out / RESULT, result := result_of(plan, chosen.settings, untrained, records))
    show([*describe_result(result), "", f"The figures are in {out / RESULT}."])
