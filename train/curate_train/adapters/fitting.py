"""Building an adapter for a base that others share. A `PeftModel` may change its base to suit one; this never does."""

from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.functional import linear

from curate.errors import SettingError
from curate_train.adapters.companion import Companion
from curate_train.adapters.config import PeftConfig
from curate_train.adapters.layer import Adapter, unwrapped
from curate_train.adapters.own_weights import whole_modules
from curate_train.adapters.qlora import QuantizedLoraConfig
from curate_train.adapters.saving import PREFIX, fill
from curate_train.adapters.targets import classifier_heads, linear_layers
from curate_train.models.parts import find_transformer
from curate_train.models.quantized import quantized_layers

_ALONE = "Load it with PeftModel.from_pretrained"


class Fitted(NamedTuple):
    """`own` has the tensors of both, by their keys in peft's files."""

    adapters: dict[str, Adapter]
    companion: Companion | None
    own: dict[str, Tensor]


class Head(Adapter):
    """A linear layer that was trained whole, and runs in the place of the model's."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(layer.weight.new_empty(layer.weight.shape))
        self.bias = None if layer.bias is None else nn.Parameter(layer.bias.new_empty(layer.bias.shape))

    def forward(self, base: nn.Module, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)

    def _merged(self, weight: Tensor) -> Tensor:
        return self.weight.float()

    def _stored(self) -> dict[str, Tensor]:
        return dict(self.named_parameters())


def fit(config: PeftConfig, model: nn.Module, tensors: dict[str, Tensor]) -> Fitted:
    """Modules that hold `tensors`, or a SettingError that says why there can be none. The model is not changed."""
    if heads := classifier_heads(model):
        config = replace(config, modules_to_save=[*config.modules_to_save, *heads])
    if isinstance(config, QuantizedLoraConfig):
        _check_quantized(config, model)
    adapters = config._adapters_for(model)
    if config._trained_biases(model, list(adapters)):
        raise SettingError(f"it trains the model's biases, which all requests share. {_ALONE}")
    companion = config._companion_for(model, adapters)
    adapters = adapters | _heads(config, model)
    own = {f"{PREFIX}{path}.{key}": own for path, each in adapters.items() for key, own in each._stored().items()}
    own |= companion._stored() if companion else {}
    if mismatch := fill(own, tensors, model, {}):
        raise SettingError(mismatch)
    for key, tensor in own.items():
        # One copy serves the cache and the model.
        if tensor.is_cpu and tensor.dtype == tensors[key].dtype:
            tensor.data = tensors[key]
    return Fitted(adapters, companion, own)


def _check_quantized(config: QuantizedLoraConfig, model: nn.Module) -> None:
    layers = quantized_layers(model).values()
    if {layer.double_quant for layer in layers} != {config.double_quant}:
        raise SettingError(
            f'it was trained on a quantised base. Attach load_model(name, quantize="nf4", '
            f"double_quant={config.double_quant})"
        )
    formats = {layer.compute_dtype or layer.unpacked.dtype for layer in layers}
    if config.compute_dtype is not None and formats != {config.compute_dtype}:
        raise SettingError(
            f"its compute_dtype would change the base for all requests. Load the base with dtype={config.compute_dtype}"
        )


def _heads(config: PeftConfig, model: nn.Module) -> dict[str, Adapter]:
    """Only heads: elsewhere a model may read a module's weights without calling it, and so miss the adapter's."""
    if not config.modules_to_save:
        return {}
    layers, transformer = linear_layers(model), find_transformer(model)
    output = None if transformer is None else unwrapped(transformer.get_output_embeddings())
    heads: dict[str, Adapter] = {}
    for path in dict.fromkeys(each.rpartition(".")[0] for each in whole_modules(model, config.modules_to_save)):
        layer = layers.get(path)
        if type(layer) is not nn.Linear or not (layer is output or path.split(".")[0] in classifier_heads(model)):
            raise SettingError(f"it trains {path} whole, and of modules_to_save only linear heads are served. {_ALONE}")
        heads[path] = Head(layer)
    return heads
