"""Tensor parallelism: each process has some of the attention heads, and some of the feed-forward's width.

The cuts are those of the plan in the model's config. The embeddings, the head and the norms stay whole.
"""

from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from curate.errors import SettingError

# Each process sees only its own heads with such a weight, and so has a part of its gradient.
BY_HEADS = "replicated_with_grad_allreduce"
_COLUMNS, _ROWS = ("colwise", "colwise_gather_output"), ("rowwise", "rowwise_split_input")


def styles_in(transformer: Any, size: int) -> dict[nn.Module, str]:
    name, config = type(transformer).__name__, transformer.config
    plan = {path: style for path, style in (getattr(config, "base_model_tp_plan", None) or {}).items() if "*" in path}
    styles = {
        module: style
        for path, module in transformer.base_model.named_modules()
        for pattern, style in plan.items()
        if fnmatchcase(path, pattern)
    }
    is_plain = all(type(m) is nn.Linear if s in _COLUMNS + _ROWS else s == BY_HEADS for m, s in styles.items())
    # Stacked experts would stay whole, and they are nearly all of such a model.
    has_stacks = any(weight.ndim > 2 for weight in transformer.parameters())
    if not styles or not is_plain or has_stacks:
        raise SettingError(
            f"tensor_parallel: transformers has no plan that cuts {name} by the rows and columns of plain linear "
            "layers. Use distribution='fsdp' alone."
        )
    if (path := _unplanned(transformer, styles)) is not None:
        raise SettingError(
            f"tensor_parallel: transformers' plan for {name} leaves out {path}, which lies between layers that it "
            "cuts, and would get a wrong gradient. Use distribution='fsdp' alone."
        )
    counts = {key: getattr(config, key, None) for key in ("num_attention_heads", "num_key_value_heads")}
    layers: Any = ((module, style) for module, style in styles.items() if style != BY_HEADS)
    widths = [("width of a layer", layer.weight.shape[style in _ROWS]) for layer, style in layers]
    for what, count in (*counts.items(), *widths):
        if count and count % size:
            raise SettingError(f"tensor_parallel={size} does not divide the {what} of {name}, which is {count}.")
    return styles


def _unplanned(transformer: Any, styles: dict[nn.Module, str]) -> str | None:
    """A weight beside a layer whose output stays cut. Only a plan can say whether it sees all of that, or a part."""
    planned = {weight for module in styles for weight in module.parameters()}
    for path, module in transformer.named_modules():
        if any(styles.get(child) == "colwise" for child in module.children()):
            for name, weight in module.named_parameters(path):
                if weight not in planned:
                    return str(name)
    return None


def cut(layer: nn.Module, style: str, mesh: Any) -> None:
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    # A fused projection is sliced by the model, which therefore needs all of it.
    whole = None if style in ("colwise", "rowwise") else Replicate()
    plan = ColwiseParallel(output_layouts=whole) if style in _COLUMNS else RowwiseParallel(input_layouts=whole)
    parallelize_module(layer, mesh, plan, src_data_rank=None)
