"""Activations that are cheaper to compute again than to keep, from tensors that the backward pass keeps anyway."""

from collections.abc import Callable

from torch import Tensor

Recipe = tuple[Callable[..., Tensor], tuple[Tensor, ...]]


def remakeable(output: Tensor, make: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    if output.requires_grad:
        vars(output)["_recipe"] = output._version, (make, inputs)
    return output


def recipe_for(x: Tensor) -> Recipe:
    """Save the tensors, and call the function on them to have `x` again."""
    version, recipe = vars(x).get("_recipe", (None, None))
    return recipe if recipe is not None and version == x._version else (lambda same: same, (x,))
