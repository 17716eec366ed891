"""AdamW with both moments in 8 bits (Dettmers et al. 2021, with other codes): 2 bytes of state a weight, not 8."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from curate.errors import SettingError
from curate_kernels.cpu.adam_format import factors_of
from curate_train.optim.blocks import check_block_size
from curate_train.optim.moments import State, adopted, moments_of, new_state, unpack_state
from curate_train.optim.update import update
from curate_train.parallel.shards import is_spread, local

_FORMATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# These only choose among torch's implementations.
_THEIRS = {"foreach", "capturable", "differentiable", "fused"}


class Adam8bit(Optimizer):
    """AdamW with a quarter of its state. Each step is in FP32, from moments that were rounded to 8 bits.

    Args:
        params: Parameters or parameter groups, as for any optimizer of torch.
        lr: The learning rate.
        betas: The decays of the first and the second moment.
        eps: What is added to the denominator.
        weight_decay: Decoupled, as in AdamW.
        block_size: How many numbers of a moment share a scale.
        paged: Keep the state in pinned host memory, and bring it to the device a chunk at a time. The state of a weight
            on the CPU is on the host either way.
    """

    unpack_state = staticmethod(unpack_state)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        weight_decay: float = 0,
        block_size: int = 2048,
        paged: bool = False,
    ) -> None:
        usual = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults = usual | {"block_size": block_size, "paged": paged}
        _check_settings(defaults)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As torch's. A group may have its own `block_size` and `paged`."""
        _check_settings(self.defaults | param_group)
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Returns what `closure` gives, if there is one."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        work = [(weight, group) for group in self.param_groups for weight in group["params"] if weight.grad is not None]
        for weight, _ in work:
            _check_weight(weight)
        for weight, group in work:
            self._update(weight, group)
        # The host may read paged state as soon as this returns.
        for device in {weight.device for weight, group in work if group["paged"] and weight.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        return loss

    def _update(self, weight: Any, group: Mapping[str, Any]) -> None:
        own, gradient, size, paged = local(weight), weight.grad, group["block_size"], group["paged"]
        if is_spread(gradient) and gradient.placements != weight.placements:
            gradient = gradient.redistribute(placements=weight.placements)
        state = self.state[weight]
        if not state:
            state = self.state[weight] = new_state(weight, size, paged)
        elif not _suits(state, own, size, paged):
            state = self.state[weight] = adopted(state, weight, size, paged)
        state["step"] += 1
        if not own.numel():
            return
        beta1, beta2 = map(float, group["betas"])
        factors = factors_of(state["step"], float(group["lr"]), beta1, beta2, group["eps"], group["weight_decay"])
        dense = own.contiguous()
        update(local(gradient).contiguous().view(-1), dense.view(-1), moments_of(state), size, state["step"], factors)
        if dense is not own:
            own.copy_(dense)
        # Autograd does not see what a kernel writes, and would go back through a graph of the old weight.
        torch.autograd.graph.increment_version(weight)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own state, or AdamW's for any of the weights. `paged` stays as it is here."""
        states: dict[Tensor, State] = {}

        # torch would cast codes and scales to each weight's dtype, so they go round it, between the user's hooks.
        def set_aside(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            sizes = [[len(group["params"]) for group in each] for each in (saved["param_groups"], self.param_groups)]
            if sizes[0] != sizes[1]:
                raise SettingError(f"The state has groups of {sizes[0]} weights, and this optimizer of {sizes[1]}")
            groups = []
            for theirs, own in zip(saved["param_groups"], self.param_groups, strict=True):
                groups.append(group := _loaded_group(theirs, own))
                for key, weight in zip(theirs["params"], own["params"], strict=True):
                    if state := saved["state"].get(key):
                        states[weight] = adopted(state, weight, group["block_size"], group["paged"])
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(set_aside),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)


def _suits(state: State, own: Tensor, block_size: int, paged: bool) -> bool:
    """A group or a weight may have changed since the last step, and the kernels check no bounds."""
    codes = state["m_codes"]
    is_placed = codes.is_cpu if paged else codes.device == own.device
    return bool(is_placed and state["block_size"] == block_size and len(codes) == own.numel())


def _loaded_group(saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    if missing := sorted({"lr", "betas", "eps", "weight_decay"} - saved.keys()):
        raise SettingError(f"Adam8bit takes its own state or AdamW's, and this one has no {' or '.join(missing)}")
    kept = {name: value for name, value in saved.items() if name not in _THEIRS}
    _check_settings(group := {"block_size": own["block_size"], **kept, "paged": own["paged"]})
    return group


def _check_settings(group: Mapping[str, Any]) -> None:
    def is_within(value: Any, high: float = math.inf) -> bool:
        is_number = isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
        return is_number and not isinstance(value, bool) and bool(0 <= value < high)

    betas = group["betas"]
    are_betas = isinstance(betas, tuple | list) and len(betas) == 2 and all(is_within(beta, 1) for beta in betas)
    for name, is_right, expected in (
        ("lr", is_within(group["lr"]), "a number of at least 0"),
        ("betas", are_betas, "two numbers from 0 to below 1"),
        ("eps", is_within(group["eps"]) and group["eps"] > 0, "a number above 0"),
        ("weight_decay", is_within(group["weight_decay"]), "a number of at least 0"),
        ("paged", isinstance(group["paged"], bool), "True or False"),
    ):
        if not is_right:
            raise SettingError(f"Adam8bit: {name} must be {expected}, and is {group[name]!r}.")
    check_block_size(group["block_size"])
    for name in ("amsgrad", "maximize", "capturable", "differentiable"):
        if group.get(name):
            raise SettingError(f"Adam8bit has no {name}=True. Use torch's AdamW for that.")
    if group["weight_decay"] and not group.get("decoupled_weight_decay", True):
        raise SettingError("Adam8bit's weight decay is decoupled, and these settings add it to the gradient.")


def _check_weight(weight: Any) -> None:
    if weight.grad.layout != torch.strided:
        raise SettingError("Adam8bit takes no sparse gradients. Make the embedding with sparse=False.")
    if weight.dtype not in _FORMATS:
        raise SettingError(f"Adam8bit trains weights in FP32, BF16, FP16 or FP64, and one is {weight.dtype}.")
