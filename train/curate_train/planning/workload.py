"""The job that is planned for, and one way to run it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, get_args

import torch

from curate.settings import check_choice, check_number
from curate_train.loop.config import OptimizerName, Precision
from curate_train.objectives.objective import CPU_PASS_TOKENS, spans_within
from curate_train.precision.policy import choose_dtype, has_bf16

Method = Literal["full", "lora", "qlora"]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Supervised fine-tuning on rows that are each one sequence of full length, all of it targets.

    Args:
        seq_length: Tokens in a row.
        batch_size: Rows in one optimizer step, for each device.
        device: cpu or cuda. The GPU need not be there.
        devices: How many GPUs or processes there are.
        precision: As in the trainers. auto is BF16 on a GPU, and on a CPU what this machine would choose.
        rank: LoRA's, on all linear layers.
    """

    seq_length: int = 2048
    batch_size: int = 8
    device: str = "cuda"
    devices: int = 1
    precision: Precision = "auto"
    rank: int = 8

    def __post_init__(self) -> None:
        check_number(self, "seq_length", low=2, high=2**24, whole=True)
        check_number(self, "batch_size", "devices", "rank", low=1, high=2**14, whole=True)
        check_choice(self, "device", ("cpu", "cuda"))
        check_choice(self, "precision", get_args(Precision))

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    @cached_property
    def dtype(self) -> torch.dtype:
        if self.on_cpu or self.precision not in ("auto", "fp8"):
            return choose_dtype(self.precision, torch.device("cpu"))
        return torch.bfloat16

    @cached_property
    def has_bf16(self) -> bool:
        """A GPU is taken to lack it only if FP16 was asked for."""
        return has_bf16(torch.device("cpu")) if self.on_cpu else self.precision != "fp16"


@dataclass(frozen=True, kw_only=True)
class Strategy:
    """`checkpointing` is the interval, if it is on. `micro_batch` is by default the whole batch."""

    method: Method = "lora"
    optimizer: OptimizerName = "adamw"
    checkpointing: int | Literal["sqrt"] | None = None
    offload: bool = False
    micro_batch: int | None = None
    distribution: Literal["ddp", "fsdp"] = "ddp"
    tensor_parallel: int = 1

    def __post_init__(self) -> None:
        check_choice(self, "method", get_args(Method))
        check_number(self, "micro_batch", low=1, whole=True, optional=True)

    @property
    def is_full(self) -> bool:
        return self.method == "full"

    @property
    def is_spread(self) -> bool:
        return self.distribution == "fsdp" or self.tensor_parallel > 1

    def interval(self, depth: int) -> int:
        return round(math.sqrt(depth)) if self.checkpointing == "sqrt" else min(depth, int(self.checkpointing or 1))

    def rows(self, work: Workload) -> int:
        """In one step of one rank. The processes that share a layer read each other's rows."""
        return work.batch_size * self.tensor_parallel

    def shards(self, work: Workload) -> int:
        return work.devices // self.tensor_parallel if self.distribution == "fsdp" else 1

    def passes(self, work: Workload) -> tuple[int, int]:
        """How many a step has, and the tokens in the longest."""
        micro = self.micro_batch or self.rows(work)
        accumulated = self.rows(work) // micro
        if not work.on_cpu:
            return accumulated, micro * work.seq_length
        spans = spans_within([work.seq_length] * micro, CPU_PASS_TOKENS)
        return accumulated * len(spans), -(-spans[0].stop * work.seq_length // 32) * 32

    def settings(self, work: Workload) -> dict[str, Any]:
        """For SFTConfig."""
        micro = self.micro_batch or self.rows(work)
        plain = "bf16" if work.dtype == torch.bfloat16 else "fp32"
        return {
            "device": work.device,
            "precision": plain if work.precision == "auto" else work.precision,
            "max_seq_length": work.seq_length,
            "batch_size": micro,
            "gradient_accumulation_steps": self.rows(work) // micro,
            "optimizer": self.optimizer,
            "gradient_checkpointing": self.checkpointing is not None,
            "gradient_checkpointing_interval": 1 if self.checkpointing is None else self.checkpointing,
            "offload_activations": self.offload,
            "distribution": self.distribution,
            "tensor_parallel": self.tensor_parallel,
        }
