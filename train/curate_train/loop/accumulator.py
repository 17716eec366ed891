"""One optimizer step from many backward passes."""

import logging
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from curate.errors import SettingError
from curate_train.loop import ranks
from curate_train.parallel.gradients import sum_over_ranks, total_norm
from curate_train.parallel.shards import SHARD_OF, is_spread, local
from curate_train.precision.policy import refuse_deployed

log = logging.getLogger("curate")


class GradientAccumulator:
    """Adds up the gradients of summed losses in FP32, and divides once, by the count over all passes and ranks.

    So the update does not depend on how a step's rows were cut. With torch.distributed initialised it also sums over
    the ranks, which may have made different numbers of passes; do not wrap the model in DistributedDataParallel.
    `count` has this rank's terms since the last update.

    Args:
        parameters: The model's. Those that are frozen are passed over.
    """

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        if not isinstance(parameters, Iterable):
            raise SettingError(
                f"GradientAccumulator takes model.parameters(), not {parameters!r:.60}. A step ends whenever you call "
                "apply_update."
            )
        refuse_deployed(parameters := list(parameters))
        self._parameters = [weight for weight in parameters if weight.requires_grad]
        if not self._parameters:
            raise SettingError("Nothing would train: none of the model's parameters requires a gradient.")
        self._narrow = [weight for weight in self._parameters if weight.element_size() < 4]
        if self._narrow:
            log.warning(
                f"Weights in {self._narrow[0].dtype} round small updates away. Hold what trains in FP32, as the "
                "trainers do, and run the model under torch.autocast."
            )
        self._sums: dict[nn.Parameter, Tensor] = {}
        self._shards: dict[nn.Parameter, nn.Parameter] = {}
        self._mesh: Any = None
        self.count, self._loss_scale = 0.0, 1.0
        self.reset()

    def _use_local_shards(self) -> list[nn.Parameter]:
        """Parameters for an optimizer that need not know DTensors: for a spread weight, this process's part of it."""
        for weight in filter(is_spread, self._parameters):
            self._shards[weight] = nn.Parameter(local(weight))
            vars(self._shards[weight])[SHARD_OF] = weight
        return [self._shards.get(weight, weight) for weight in self._parameters]

    def accumulate(self, loss_sum: Tensor, count: float) -> None:
        """Run a backward pass. `loss_sum` is the sum, not the mean, of `count` terms."""
        ranks.before_backward(loss_sum if self._loss_scale == 1 else loss_sum * self._loss_scale).backward()
        self.count += count
        for weight in self._narrow:
            if weight.grad is not None:
                held = self._sums.get(weight)
                self._sums[weight] = weight.grad.float() if held is None else held.add_(weight.grad)
                weight.grad = None

    def add_penalty(self, penalty: Tensor) -> None:
        """Add a function of the weights alone to the mean loss. Call it on every rank, after the step's last pass."""
        self.accumulate(penalty * self.count, 0)

    def apply_update(
        self,
        optimizer: torch.optim.Optimizer,
        max_grad_norm: float | None = None,
        after: Callable[[], object] | None = None,
    ) -> float | None:
        """Step and reset. Returns the norm before clipping, or None if nothing was counted.

        In that case, or if the norm is not finite, the weights and the optimizer stay as they are. Otherwise `after` is
        called, while the gradients are still there.
        """
        ranks.settle()
        self._sums |= {weight: weight.grad for weight in self._parameters if weight.grad is not None}
        reports = ranks.gather((self.count, [weight in self._sums for weight in self._parameters]))
        count = sum(count for count, _ in reports)
        used = [weight for place, weight in enumerate(self._parameters) if any(has[place] for _, has in reports)]
        if not count or not used:
            self.reset()
            return None
        sums = [self._sums[w] if w in self._sums else torch.zeros_like(w, dtype=torch.float32) for w in used]
        parts, count = [*map(local, sums)], count * self._loss_scale
        sum_over_ranks(used, parts, self._mesh)
        norm = total_norm(used, parts) / count
        if math.isfinite(norm):
            clipped = min(1.0, max_grad_norm / (norm + 1e-6)) if max_grad_norm else 1.0
            torch._foreach_mul_(parts, clipped / count)
            for weight, total in zip(used, sums, strict=True):
                weight.grad = total.to(weight.dtype)
                if (shard := self._shards.get(weight)) is not None:
                    shard.data = local(weight)
                    shard.grad = local(weight.grad)
            optimizer.step()
            if after is not None:
                after()
        self.reset()
        return norm

    def reset(self) -> None:
        """Drop the gradients and the count. `apply_update` does so itself."""
        self._sums, self.count = {}, 0.0
        for weight in (*self._parameters, *self._shards.values()):
            weight.grad = None
