"""The settings that every trainer has."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from curate.errors import SettingError
from curate.settings import check_choice, check_flags, check_number, refuse
from curate_train.loop.combinations import check_combination
from curate_train.precision.float8_config import FP8TrainingConfig
from curate_train.precision.policy import is_device

Schedule = Literal["cosine", "linear", "constant"]
Precision = Literal["auto", "bf16", "fp16", "fp32", "fp8"]
OptimizerName = Literal["adamw", "adam8bit", "paged_adam8bit"]

_FALLING, _RISING = r"eval_((.+_)?loss(_.+)?|kl|perplexity|mae_.+)", r"eval_(accuracy|margin|reward(/.+)?)"
_USUAL_FP8 = FP8TrainingConfig()


@dataclass(frozen=True, kw_only=True)
class LoopConfig:
    """How the loop steps, evaluates, saves and reports.

    Args:
        batch_size: Rows of the data (packs, pairs or prompts) in one micro-batch on one rank.
        gradient_accumulation_steps: Micro-batches in one optimizer step.
        num_epochs: Passes over the data, unless max_steps is given.
        max_steps: Take exactly this many optimizer steps, over as many epochs as that needs.
        learning_rate: The peak learning rate.
        warmup_steps: Steps in which the learning rate rises from 0.
        lr_schedule: How it falls to 0 afterwards.
        optimizer: adam8bit holds AdamW's moments in 8 bits. paged_adam8bit also keeps them on the host.
        optimizer_block_size: How many of those numbers share a scale.
        weight_decay: AdamW's, for matrices only.
        adam_beta1: The decay of AdamW's first moment.
        adam_beta2: The decay of its second moment.
        adam_epsilon: What is added to its denominator.
        max_grad_norm: Gradients are scaled down to this norm. None leaves them.
        seed: Decides the order of the rows, and dropout.
        shuffle: Whether each epoch has an order of its own.
        device: auto, cpu, cuda or cuda:N.
        precision: The format of matrix products. auto is BF16 where the hardware has it. fp16 scales the loss. fp8
            is for the linear layers of the blocks, with auto for the rest.
        initial_loss_scale: With fp16, what the loss is first multiplied by.
        loss_scale_window: Steps without an overflow after which that scale rises.
        loss_scale_factor: By what it rises, and falls after an overflow.
        fp8: With precision fp8, its formats and scales.
        quantization_aware: Round the weights of linear layers to this format in the forward pass, so that the model
            learns to bear it.
        fuse_layers: Whether norms, gated activations and rotary positions use our own backward passes.
        gradient_checkpointing: Whether each block runs again in the backward pass, which saves memory and changes no
            gradient.
        gradient_checkpointing_interval: Keep only the input of every so many blocks. sqrt is the root of their number.
        offload_activations: Whether those inputs wait in the host's memory.
        compile: Whether the blocks run through torch.compile.
        distribution: With several processes: ddp has the whole model on each, and fsdp shards it over them.
        tensor_parallel: How many processes share each layer, and the same rows.
        pass_tokens: Micro-batches are cut between sequences into passes of about this many tokens, which saves
            memory and changes no gradient. By default 1,024 on a CPU, and no limit on a GPU.
        max_skipped_steps: A step whose loss or gradient is not finite is skipped. More than this many in a row is an
            error.
        eval_every_n_steps: By default, after each epoch. There is always one evaluation at the end.
        eval_at_start: Whether to evaluate before the first step too.
        max_eval_batches: Evaluate only on the first so many micro-batches of each rank.
        best_metric: The evaluation's figure that chooses the best checkpoint, and stops early.
        lower_is_better: Whether that figure should fall. By default its name decides.
        early_stopping_patience: Stop after this many evaluations in a row that are no better than the best.
        early_stopping_min_delta: The least change that counts as better, for early stopping.
        restore_best: Whether the model ends with the weights of the best checkpoint.
        checkpoint_dir: Where checkpoints go. A run that finds one there continues from it.
        save_every_n_steps: Steps between checkpoints. There is always one at the end.
        keep_last: How many of the newest checkpoints stay, beside the best. None keeps all.
        log_dir: Where metrics.jsonl and curves.png go. By default, checkpoint_dir.
        tensorboard: Whether to write TensorBoard's events there too.
        progress: Whether to show a progress bar.
    """

    batch_size: int = 8
    gradient_accumulation_steps: int = 1
    num_epochs: int = 3
    max_steps: int | None = None
    learning_rate: float = 2e-4
    warmup_steps: int = 0
    lr_schedule: Schedule = "cosine"
    optimizer: OptimizerName = "adamw"
    optimizer_block_size: int = 2048
    weight_decay: float = 0.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    max_grad_norm: float | None = 1.0
    seed: int = 0
    shuffle: bool = True
    device: str = "auto"
    precision: Precision = "auto"
    initial_loss_scale: float = 65536.0
    loss_scale_window: int = 2000
    loss_scale_factor: float = 2.0
    fp8: FP8TrainingConfig = _USUAL_FP8
    quantization_aware: Literal["int8", "int4"] | None = None
    fuse_layers: bool = True
    gradient_checkpointing: bool = False
    gradient_checkpointing_interval: int | Literal["sqrt"] = 1
    offload_activations: bool = False
    compile: bool = False
    distribution: Literal["ddp", "fsdp"] = "ddp"
    tensor_parallel: int = 1
    pass_tokens: int | None = None
    max_skipped_steps: int = 10
    eval_every_n_steps: int | None = None
    eval_at_start: bool = True
    max_eval_batches: int | None = None
    best_metric: str = "eval_loss"
    lower_is_better: bool | None = None
    early_stopping_patience: int | None = None
    early_stopping_min_delta: float = 0.0
    restore_best: bool = False
    checkpoint_dir: str | Path | None = None
    save_every_n_steps: int = 500
    keep_last: int | None = 3
    log_dir: str | Path | None = None
    tensorboard: bool = False
    progress: bool = True

    def __post_init__(self) -> None:
        counts = ("batch_size", "gradient_accumulation_steps", "num_epochs", "save_every_n_steps")
        check_number(self, *counts, low=1, whole=True)
        limits = ("max_steps", "pass_tokens", "eval_every_n_steps", "max_eval_batches", "early_stopping_patience")
        check_number(self, *limits, "keep_last", low=1, whole=True, optional=True)
        check_number(self, "warmup_steps", "seed", "max_skipped_steps", whole=True)
        check_number(self, "learning_rate", "weight_decay", "adam_epsilon", "early_stopping_min_delta")
        check_number(self, "adam_beta1", "adam_beta2", high=math.nextafter(1, 0))
        check_number(self, "max_grad_norm", optional=True)
        if self.max_grad_norm == 0:
            refuse(self, "max_grad_norm", "above 0, or None for no clipping")
        check_choice(self, "lr_schedule", get_args(Schedule))
        check_choice(self, "precision", get_args(Precision))
        flags = (
            "shuffle",
            "fuse_layers",
            "gradient_checkpointing",
            "eval_at_start",
            "restore_best",
            "tensorboard",
            "progress",
        )
        check_flags(self, *flags)
        if not isinstance(self.device, str) or not is_device(self.device):
            refuse(self, "device", '"auto", "cpu", "cuda" or "cuda:N"')
        if not isinstance(self.best_metric, str) or not self.best_metric.startswith("eval_"):
            refuse(self, "best_metric", 'the name of an evaluation\'s figure, such as "eval_loss"')
        if self.lower_is_better is not None:
            check_flags(self, "lower_is_better")
        elif not re.fullmatch(f"{_FALLING}|{_RISING}", self.best_metric):
            refuse(self, "lower_is_better", f"True or False, as the name {self.best_metric} does not say which")
        for name in ("checkpoint_dir", "log_dir"):
            folder = getattr(self, name)
            if folder is not None and (not isinstance(folder, str | os.PathLike) or not folder or "://" in str(folder)):
                refuse(self, name, "a local folder, or None")
        for name, needed, given in (
            ("restore_best", "checkpoint_dir", self.checkpoint_dir),
            ("tensorboard", "log_dir or checkpoint_dir", self.logs),
            ("early_stopping_min_delta", "early_stopping_patience", self.early_stopping_patience),
        ):
            if getattr(self, name) and given is None:
                raise SettingError(f"{type(self).__name__}: {name} needs {needed}.")
        self._check_strategies()

    def _check_strategies(self) -> None:
        check_choice(self, "optimizer", get_args(OptimizerName))
        check_choice(self, "quantization_aware", (None, "int8", "int4"))
        check_choice(self, "distribution", ("ddp", "fsdp"))
        check_flags(self, "offload_activations", "compile")
        check_number(self, "optimizer_block_size", "loss_scale_window", "tensor_parallel", low=1, whole=True)
        check_number(self, "initial_loss_scale", low=1, high=2.0**64)
        check_number(self, "loss_scale_factor", low=1.001, high=2.0**16)
        if (interval := self.gradient_checkpointing_interval) != "sqrt" and (type(interval) is not int or interval < 1):
            refuse(self, "gradient_checkpointing_interval", 'a whole number of at least 1, or "sqrt"')
        if not isinstance(self.fp8, FP8TrainingConfig):
            refuse(self, "fp8", "an FP8TrainingConfig")
        check_combination(self, LoopConfig)

    @property
    def _spreads(self) -> bool:
        return self.distribution == "fsdp" or self.tensor_parallel > 1

    @property
    def logs(self) -> Path | None:
        """The folder that the metrics go to: `log_dir`, or else `checkpoint_dir`."""
        folder = self.log_dir or self.checkpoint_dir
        return None if folder is None else Path(folder).expanduser()

    def _learning_rate_factor(self, done: int, total: int) -> float:
        """For the step that follows `done` others, as in transformers' schedules."""
        if done < self.warmup_steps:
            return done / self.warmup_steps
        passed = (done - self.warmup_steps) / max(1, total - self.warmup_steps)
        return {"cosine": (1 + math.cos(math.pi * passed)) / 2, "linear": 1 - passed, "constant": 1.0}[self.lr_schedule]

    @property
    def _seeks_lowest(self) -> bool:
        return not re.fullmatch(_RISING, self.best_metric) if self.lower_is_better is None else self.lower_is_better
