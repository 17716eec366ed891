"""A model's exported graphs, each checked against the model and made when a call first needs it."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_flatten

from curate.errors import SettingError
from curate_train.forward.switches import is_plain
from curate_train.models.parts import agree

Pass = Callable[[fx.GraphModule], object]


class OptimizedGraph(nn.Module):
    """A graph has its Python branches decided, so there is one for each mode, precision and kind of call."""

    def __init__(self, model: nn.Module, outputs: list[str], loss: str | None, passes: list[Pass]) -> None:
        super().__init__()
        self.model, self.training = model, model.training
        self._outputs, self._loss, self._passes = outputs, loss, passes
        self._graphs: dict[Hashable, fx.GraphModule] = {}

    def forward(self, **inputs: Any) -> dict[str, Tensor]:
        """The kept outputs, by name."""
        graph, inputs = self.graph_for(**inputs), dict(sorted(inputs.items()))
        try:
            found = graph(inputs)
        except AssertionError as error:
            if not str(error).startswith("Guard failed"):
                raise
            # The model branched on a size, which the graph checks before it computes anything.
            found = self._add(inputs, _sizes(inputs))(inputs)
        return {name: found[name] for name in self._outputs}

    def graph_for(self, **inputs: Any) -> fx.GraphModule:
        """The graph that such a call would run now."""
        inputs = dict(sorted(inputs.items()))
        key = self._situation(inputs)
        return self._graphs.get((key, _sizes(inputs))) or self._graphs.get((key, None)) or self._add(inputs, None)

    def _add(self, inputs: dict[str, Any], sizes: Hashable) -> fx.GraphModule:
        with torch.inference_mode(False), torch.enable_grad():
            graph = self._build(inputs)
        # Taken afterwards, as a model may note its calls in attributes.
        self._graphs[self._situation(inputs), sizes] = graph
        return graph

    def _situation(self, inputs: dict[str, Any]) -> Hashable:
        values, structure = tree_flatten(inputs)
        # A size of 0 or 1 is fixed in a graph.
        kinds = [
            (v.dtype, v.device, *(min(n, 2) for n in v.shape)) if isinstance(v, Tensor) else repr(v) for v in values
        ]
        modes = map(_state_of, self.model.modules())
        held = [(id(t), t.dtype, t.device, t.requires_grad) for t in (*self.model.parameters(), *self.model.buffers())]
        casts = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
        return str(structure), *kinds, *modes, *held, *casts

    def _build(self, inputs: dict[str, Any]) -> fx.GraphModule:
        named = _Named(self.model)
        expected, gradients = self._trial(named, inputs)
        graph = _export(named, inputs)
        # Before anything is removed, as the two must draw the same random numbers.
        found, others = self._trial(graph, inputs)
        differing = [name for name in self._outputs if not _same(found[name], expected[name])]
        if gradients.keys() != others.keys() or (gradients and not _same(_joined(others), _joined(gradients))):
            differing.append("gradients")
        if differing:
            raise SettingError(
                f"GraphOptimizer: the exported graph does not give the model's {' or '.join(differing)}. Export drops "
                "hand-written backward passes, and fixes whatever Python decides. Use the model as it is."
            )
        # The others keep their places, with nothing in them.
        output = graph.graph.output_node()
        pairs = zip(expected, output.args[0], strict=True)  # type: ignore[arg-type]
        output.args = (tuple(node if name in self._outputs else None for name, node in pairs),)
        for change in self._passes:
            change(graph)
        graph.graph.lint()
        graph.recompile()
        if lost := gradients.keys() - self._trial(graph, inputs)[1].keys():
            raise SettingError(f"GraphOptimizer: after the passes, the loss no longer depends on {min(lost)}.")
        return graph

    def _trial(self, module: nn.Module, inputs: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The outputs, and the gradients of the parameters that the loss reaches."""
        with _undisturbed(self.model):
            found = module(inputs)
            if missing := [name for name in self._outputs if found.get(name) is None]:
                hint = " A transformers model computes its loss only if it is given labels." * ("loss" in missing)
                raise SettingError(f"GraphOptimizer: there is no output {missing[0]!r}, only {[*found]}.{hint}")
            gradients = {} if self._loss is None else self._gradients(found[self._loss])
        return {name: value.detach() for name, value in found.items() if value is not None}, gradients

    def _gradients(self, loss: Tensor) -> dict[str, Tensor]:
        trained = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        if loss.numel() != 1 or not loss.requires_grad or not trained:
            raise SettingError(f"GraphOptimizer: {self._loss!r} must be one number that depends on weights that train.")
        found = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
        return {name: gradient for name, gradient in zip(trained, found, strict=True) if gradient is not None}


class _Named(nn.Module):
    """The model's outputs that are tensors, by name."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: dict[str, Any]) -> dict[str, Tensor]:
        output = self.model(**inputs)
        if not isinstance(named := output._asdict() if hasattr(output, "_asdict") else output, Mapping):
            raise SettingError(f"GraphOptimizer: the model must name its outputs, and gives a {type(output).__name__}.")
        return {name: value for name, value in named.items() if isinstance(value, Tensor)}


def _sizes(inputs: dict[str, Any]) -> Hashable:
    return tuple(value.shape for value in tree_flatten(inputs)[0] if isinstance(value, Tensor))


def _state_of(module: nn.Module) -> object:
    """What export fixes: its code, its hooks, and plain attributes such as its mode and its adapter."""
    plain = [(name, value) for name, value in vars(module).items() if is_plain(value)]
    hooks = *module._forward_pre_hooks, *module._forward_hooks
    return module, type(module), vars(module).get("forward"), hooks, repr(plain)


def _export(module: nn.Module, inputs: dict[str, Any]) -> fx.GraphModule:
    # Export would take one tensor that is given twice, such as ids and labels, for one input.
    own = torch.utils._pytree.tree_map_only(Tensor, Tensor.clone, inputs)
    sizes: Any = torch.export.ShapesCollection()
    for value in tree_flatten(own)[0]:
        if isinstance(value, Tensor):
            sizes[value] = {axis: torch.export.Dim.AUTO for axis, size in enumerate(value.shape) if size > 1}
    try:
        with _undisturbed(module):
            return torch.export.export(module, (own,), dynamic_shapes=sizes, strict=False).module()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise SettingError(f"GraphOptimizer: torch.export cannot make a graph of this model ({cause:.300}).") from error


@contextmanager
def _undisturbed(model: nn.Module) -> Iterator[None]:
    """Neither the random numbers nor running statistics move."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    with torch.random.fork_rng({weight.device for weight in model.parameters() if weight.is_cuda}):
        try:
            yield
        finally:
            for buffer, before in buffers:
                # Through `data`, so that a backward pass that is still to come sees no change.
                buffer.data.copy_(before)


def _joined(gradients: dict[str, Tensor]) -> Tensor:
    """Together, as a gradient that should be zero is all rounding."""
    return torch.cat([each.to_dense().flatten() for each in gradients.values()])


def _same(ours: Tensor, theirs: Tensor) -> bool:
    return agree(*(each.float().nan_to_num(0, 0, 0).to(each.dtype) for each in (ours, theirs)))
