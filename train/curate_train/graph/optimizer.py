"""A model cut down to the outputs that are needed, which still trains the model's own parameters."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from curate.errors import SettingError
from curate_train.graph import compiling
from curate_train.graph.exported import OptimizedGraph, Pass
from curate_train.graph.passes import remove_dead_code, remove_idle_operations


class GraphOptimizer:
    """Cuts a model down to the outputs that are needed, through torch.export, or compiles it.

    The methods are static.
    """

    @staticmethod
    def default_optimizations() -> list[Pass]:
        """The passes that remove idle operations and dead code. Each changes a `torch.fx.GraphModule` in place."""
        return [remove_idle_operations, remove_dead_code]

    @staticmethod
    def optimize(
        model: nn.Module,
        *outputs: str,
        inputs: Mapping[str, Any],
        loss: str | None = "loss",
        passes: Sequence[Pass] | None = None,
    ) -> OptimizedGraph:
        """A module that is called like `model`, by keyword, and computes only the `outputs`, as a dict.

        Args:
            model: It must return a dict, a named tuple, or one of transformers' outputs.
            outputs: The names of those to keep.
            inputs: An example call. Later ones may have other sizes.
            loss: The output to train on, which must be kept. None gives a graph for inference.
            passes: By default, `default_optimizations()`.
        """
        if not isinstance(model, nn.Module):
            raise SettingError(f"GraphOptimizer: the model must be a torch.nn.Module, not {type(model).__name__}.")
        if not outputs or not all(isinstance(name, str) for name in outputs):
            raise SettingError(
                'GraphOptimizer: name the outputs to keep, as in optimize(model, "logits", "loss", ...).'
            )
        if not isinstance(inputs, Mapping):
            raise SettingError(f"GraphOptimizer: inputs must be a dict of keywords, not {type(inputs).__name__}.")
        if passes is not None and not (isinstance(passes, Sequence) and all(map(callable, passes))):
            raise SettingError("GraphOptimizer: passes must be a list of functions that take a torch.fx.GraphModule.")
        if loss is not None and loss not in outputs:
            raise SettingError(
                f"GraphOptimizer: {loss!r} is not among the outputs to keep, so it would be removed as dead code. "
                "Add it, name another with loss=, or pass loss=None for a graph that does not train."
            )
        chosen = GraphOptimizer.default_optimizations() if passes is None else list(passes)
        optimized = OptimizedGraph(model, list(dict.fromkeys(outputs)), loss, chosen)
        optimized.graph_for(**inputs)
        return optimized

    @staticmethod
    def compiled(model: nn.Module, backend: str | Callable[..., Any] = "inductor") -> AbstractContextManager[None]:
        """Within it, the blocks of a transformers model run through torch.compile whenever gradients are on."""
        return compiling.compiled(model, backend)
