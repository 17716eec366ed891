"""Changes to an exported graph that alter neither its outputs nor their gradients."""

from typing import Any

import torch
from torch import fx

_ATEN = torch.ops.aten


def remove_idle_operations(module: fx.GraphModule) -> None:
    """Dropout that drops nothing, and export's checks of inner tensors' formats, which keep dead branches alive."""
    for node in list(module.graph.nodes):
        if node.target is _ATEN.dropout.default and not all(node.args[1:]):
            node.replace_all_uses_with(node.all_input_nodes[0])
            module.graph.erase_node(node)
        elif node.target is _ATEN._assert_tensor_metadata.default:
            module.graph.erase_node(node)


def remove_dead_code(module: fx.GraphModule) -> None:
    """What writes in place stays. Drawing a random number does not count as an effect."""

    def has_effect(node: fx.Node) -> bool:
        # A region under autocast or no_grad is a graph of its own.
        held = (getattr(module, str(each.target), None) for each in node.all_input_nodes if each.op == "get_attr")
        return node.is_impure(impure_random=False) or any(map(_writes, held))

    module.graph.eliminate_dead_code(has_effect)


def _writes(region: object) -> bool:
    graphs: list[Any] = [each.graph for each in region.modules()] if isinstance(region, fx.GraphModule) else []
    schemas = (getattr(node.target, "_schema", None) for graph in graphs for node in graph.nodes)
    return any(schema is not None and schema.is_mutable for schema in schemas)
