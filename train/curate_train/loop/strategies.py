"""Making a model ready for a run, as its config says, and leaving it as it came."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from curate.errors import CurateError, SettingError
from curate.models.attention import varying_lengths
from curate_train.fused.swap import fused_layers
from curate_train.loop import ranks
from curate_train.loop.config import LoopConfig
from curate_train.loop.recompute import recomputing
from curate_train.models.parts import evaluating
from curate_train.objectives.objective import Objective
from curate_train.parallel.spreading import check_spreadable, spread
from curate_train.precision.policy import autocast, master_weights


class OutOfMemory(CurateError, torch.OutOfMemoryError):
    """Programs that catch torch's own still catch it."""


@contextmanager
def prepared(
    objective: Objective[Any], config: LoopConfig, device: torch.device, dtype: torch.dtype, trains: bool
) -> Iterator[Any]:
    """Gives the mesh, if the model is spread over one. A model that is not stays on the device afterwards."""
    model, subject, mesh = objective.model, objective.subject, None
    narrowed = partial(autocast, device, dtype)
    with ExitStack() as stack:
        stack.enter_context(_memory_explained())
        if config._spreads:
            if not objective.can_spread:
                raise SettingError("This trainer works only with distribution='ddp' and tensor_parallel=1.")
            check_spreadable(subject, config)
        stack.enter_context(ranks.arranged(tensor_parallel=config.tensor_parallel))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(varying_lengths())
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(evaluating(model, training=True))
        if config._spreads:
            # The trials call single layers, which they cannot once those are sharded.
            if config.fuse_layers:
                stack.enter_context(fused_layers(model))
            mesh = stack.enter_context(spread(subject, config, device, dtype, narrowed, trains))
        # A second move would give spread weights new attributes.
        for part in [model] if mesh is None else [] if model is subject else set(model.children()) - {subject}:
            part.to(device)
        stack.enter_context(master_weights(model, dtype, trains))
        for module in list(model.modules()):
            if (context := getattr(type(module), "_while_training", None)) is not None:
                stack.enter_context(context(module))
        with narrowed():
            if config.fuse_layers and not config._spreads:
                stack.enter_context(fused_layers(model))
            stack.enter_context(objective.active())
        ranks.settle()
        for strategy in _strategies(objective, config, trains):
            stack.enter_context(strategy)
        yield mesh


def _strategies(objective: Objective[Any], config: LoopConfig, trains: bool) -> Iterator[Any]:
    """These come after the objective's trials, which their rounding would fail."""
    if config.precision == "fp8":
        from curate_train.precision.float8 import float8_layers

        yield float8_layers(objective.subject, config.fp8)
    if config.quantization_aware is not None:
        from curate_train.precision.qat import fake_quantized

        yield fake_quantized(objective.subject, config.quantization_aware)
    if config.compile and trains:
        from curate_train.graph.compiling import compiled

        yield compiled(objective.subject)
    if config.gradient_checkpointing and trains:
        yield recomputing(objective.model, config.gradient_checkpointing_interval, offload=config.offload_activations)


@contextmanager
def _memory_explained() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise OutOfMemory(
            f"The run ran out of memory ({cause:.300}). `curate-train plan --model NAME --memory SIZE` prints the "
            "fastest settings that fit."
        ) from error
