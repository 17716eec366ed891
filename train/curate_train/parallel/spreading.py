"""Spreading a model over the processes for one run, and making it whole again.

The model's own matrices wait on the host, untouched, while shards of copies train. Vectors and adapters are small, and
stay whole on every process.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn

from curate.errors import SettingError
from curate_train.loop import ranks
from curate_train.loop.config import LoopConfig
from curate_train.models.parts import find_transformer
from curate_train.parallel import tensor
from curate_train.parallel.gradients import PARTIAL
from curate_train.parallel.lockstep import Lockstep
from curate_train.parallel.shards import ORIGINAL, whole

Autocast = Callable[[], AbstractContextManager[Any]]


def check_spreadable(model: nn.Module, config: LoopConfig) -> None:
    how = "tensor_parallel" if config.tensor_parallel > 1 else "distribution='fsdp'"
    transformer = find_transformer(model)
    if config.distribution == "fsdp" and ranks.world_size(config.tensor_parallel) == 1:
        raise SettingError(
            "distribution='fsdp' shards over the ranks, and there is only one. Start more with torchrun."
        )
    is_adapted = hasattr(model, "peft_config")
    if transformer is None or not (is_adapted or transformer is model) or _blocks(transformer) is None:
        raise SettingError(f"{how} needs a text-only decoder of transformers. Use distribution='ddp' alone.")
    if any(not weight.is_floating_point() for weight in model.parameters()):
        raise SettingError(f"{how} cannot cut quantised weights. Use distribution='ddp' alone, or a plain base.")
    if config.tensor_parallel > 1:
        if is_adapted:
            raise SettingError("tensor_parallel is for full fine-tuning. With adapters, use distribution='fsdp'.")
        tensor.styles_in(transformer, config.tensor_parallel)


def _blocks(transformer: Any) -> nn.ModuleList | None:
    config = transformer.config
    if config.get_text_config() is not config or config.is_encoder_decoder:
        return None
    stacks = (each for each in transformer.base_model.children() if isinstance(each, nn.ModuleList))
    return next((stack for stack in stacks if len(stack) == config.num_hidden_layers), None)


@cache
def _mesh(kind: str, tensor_parallel: int, world: object) -> Any:
    """Kept for each `world`, as its groups cannot be closed."""
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(
        kind, (ranks.world_size(tensor_parallel), tensor_parallel), mesh_dim_names=("data", "tensor")
    )


@contextmanager
def spread(
    model: Any, config: LoopConfig, device: torch.device, dtype: torch.dtype, autocast: Autocast, trains: bool
) -> Iterator[Any]:
    """Gives the mesh. After an error the model has the matrices that it came with, as no other process may be left."""
    mesh, home = _mesh(device.type, config.tensor_parallel, torch.distributed.group.WORLD), model.device
    before = dict(model.named_parameters())
    with ExitStack() as stack:
        stack.callback(model.to, home)
        stack.enter_context(_undone(model))
        pace = _Cutter(model, config, mesh, device, dtype).cut(autocast)
        if pace is not None:
            stack.callback(pace.close)
        model.to(device)
        shards = {name: weight for name, weight in model.named_parameters() if weight is not before[name]}
        for name, weight in shards.items():
            vars(weight)[ORIGINAL] = before[name]
        with ranks.arranged(pace=pace):
            yield mesh
            ranks.settle()
        # As in `master_weights`: what trained in FP32 arithmetic is not rounded, and the rest of the model follows it.
        widens = dtype == torch.float32 and any(before[n].requires_grad and before[n].dtype != dtype for n in shards)
        for name, weight in shards.items() if trains else ():
            own = before[name]
            values = whole(weight) if weight.requires_grad else own.data
            own.data = values.to(own.device, dtype if widens else own.dtype)


class _Cutter:
    def __init__(self, model: Any, config: LoopConfig, mesh: Any, device: torch.device, dtype: torch.dtype) -> None:
        self._model, self._mesh, self._device, self._dtype = model, mesh, device, dtype
        self._transformer, self._shards = find_transformer(model), config.distribution == "fsdp"
        self._styles = tensor.styles_in(model, config.tensor_parallel) if config.tensor_parallel > 1 else {}
        self._blocks = _blocks(self._transformer) or nn.ModuleList()
        self._is_adapted = hasattr(model, "peft_config")
        # With no gradient in any block, FSDP would never hear of the backward pass.
        self._cuts_trained = not self._is_adapted and any(w.requires_grad for w in self._blocks.parameters())
        self._done: set[nn.Parameter] = set()

    def cut(self, autocast: Autocast) -> Lockstep | None:
        """Block by block, so that a device never holds the whole model."""
        for block in self._blocks:
            layers = {module: style for module in block.modules() if (style := self._styles.get(module))}
            for layer, style in layers.items():
                if style == tensor.BY_HEADS:
                    for weight in layer.parameters():
                        vars(weight)[PARTIAL] = True
                else:
                    self._copy(layer, set(layer.parameters()))
                    tensor.cut(layer, style, self._mesh["tensor"])
            if self._shards:
                self._shard(block, self._chosen(block), is_root=False)
        if not self._shards:
            return None
        # Wrappers go past the hooks of the model that they wrap, and read its embeddings, which therefore stay whole.
        root = self._transformer.base_model if self._is_adapted else self._model
        own = set() if self._is_adapted else self._chosen(root)
        self._shard(root, own, is_root=True)
        # With this mark, transformers' `generate` waits for every process, while those wait in the lockstep.
        vars(self._transformer).pop("_is_fsdp_managed_module", None)
        return Lockstep(self._model, root, [*self._blocks], autocast, has_gradients=self._cuts_trained)

    def _chosen(self, module: nn.Module) -> set[nn.Parameter]:
        weights = (w for w in module.parameters() if w.ndim > 1 and w.numel() and w not in self._done)
        return {weight for weight in weights if self._cuts_trained or not weight.requires_grad}

    def _copy(self, module: nn.Module, weights: set[nn.Parameter]) -> set[nn.Parameter]:
        """Put copies on the device in their place, in the formats of the run."""
        copies = {}
        for weight in (each for each in module.parameters() if each in weights):
            copies[weight] = weight
            if not hasattr(weight, "placements"):
                wide = weight.requires_grad or weight.ndim < 2
                values = weight.detach().to(self._device, torch.float32 if wide else self._dtype, copy=True)
                ranks.copy_from_first([values] if weight.requires_grad else [])
                copies[weight] = nn.Parameter(values, weight.requires_grad)
        for each in module.modules():
            each._parameters.update({name: copies[own] for name, own in each._parameters.items() if own in copies})
        return set(copies.values())

    def _shard(self, module: Any, weights: set[nn.Parameter], is_root: bool) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        own = self._copy(module, weights)
        # The root's stay in FP32, so that the residual stream has the format that it has in one process.
        sent = None if is_root or self._dtype == torch.float32 else self._dtype
        fully_shard(
            module,
            mesh=self._mesh["data"],
            # The head is used after the model's forward pass.
            reshard_after_forward=not is_root,
            mp_policy=MixedPrecisionPolicy(param_dtype=sent, reduce_dtype=torch.float32, cast_forward_inputs=False),
            ignored_params=set(module.parameters()) - own - self._done,
        )
        # The loop divides, by the step's count.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        self._done |= {weight for weight in module.parameters() if "data" in _mesh_names(weight)}


def _mesh_names(weight: Any) -> tuple[str, ...]:
    return weight.device_mesh.mesh_dim_names if hasattr(weight, "placements") else ()


@contextmanager
def _undone(model: nn.Module) -> Iterator[None]:
    """torch has no way back from either kind of cut. They change classes, parameters, hooks and attributes."""
    from torch.distributed._composable_state import _module_state_mapping

    tables = ("_parameters", "_forward_hooks", "_forward_pre_hooks")
    modules = {m: (type(m), set(vars(m)), {name: dict(vars(m)[name]) for name in tables}) for m in model.modules()}
    try:
        yield
    finally:
        for module, (kind, names, held) in modules.items():
            object.__setattr__(module, "__class__", kind)
            _module_state_mapping.pop(module, None)
            for name in vars(module).keys() - names:
                if any(word in name for word in ("fsdp", "composable", "distribute")):
                    del vars(module)[name]
            for name, table in held.items():
                vars(module)[name].clear()
                vars(module)[name].update(table)
        for weight in model.parameters():
            vars(weight).pop(PARTIAL, None)
