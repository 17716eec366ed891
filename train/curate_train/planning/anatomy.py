"""The sizes of a model's parts, read from a copy on the meta device, which has shapes and no values."""

import copy
import os
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.modeling_layers import GradientCheckpointingLayer

from curate.errors import InputError, SettingError
from curate_train.adapters import files
from curate_train.adapters.layer import LINEAR, shape_of
from curate_train.adapters.targets import ALL_LINEAR, find_targets
from curate_train.forward.virtual import position_limit
from curate_train.models import nf4_files
from curate_train.models.loading import folder_named
from curate_train.models.processor import reads_images
from curate_train.models.quantized import quantizable
from curate_train.parallel import spreading, tensor


class Weight(NamedTuple):
    """`adapter_width` is its inputs and outputs together, if "all-linear" puts an adapter there."""

    size: int
    is_matrix: bool
    in_block: bool
    is_quantizable: bool
    is_cut: bool
    adapter_width: int


class Norm(NamedTuple):
    """It reads the residual stream, a layer's output, or each attention head. `rows` is how many a token has."""

    width: int
    rows: int
    kind: Literal["rms", "layer", "other"]
    reads: Literal["stream", "output", "heads"]


class Attention(NamedTuple):
    """`queries` and `keys` are widths over all heads. `readers` is how many linear layers take its input."""

    heads: int
    queries: int
    keys: int
    readers: int
    rotates: bool
    has_dropout: bool
    has_softcap: bool


class FeedForward(NamedTuple):
    """`inner` is how many tensors its activation keeps, beside its output. A token passes `chosen` of the `experts`."""

    width: int
    readers: int
    is_gated: bool
    is_fused: bool
    inner: int
    experts: int = 0
    chosen: int = 1


class Block(NamedTuple):
    """The sizes are those of its linear layers' weights, the largest of them, and its stacks of experts."""

    norms: tuple[Norm, ...]
    attention: Attention | None
    feeds: tuple[FeedForward, ...]
    dropouts: int
    linears: int
    linear_size: int
    largest: int
    stack_size: int
    adapter_width: int


@dataclass(frozen=True)
class Anatomy:
    """`weights` and `blocks` count equal ones. `tensor_sizes` are the values of `tensor_parallel` that it allows."""

    family: str
    hidden: int
    vocabulary: int
    is_tied: bool
    weights: Counter[Weight]
    blocks: Counter[Block]
    saved: torch.dtype
    is_packed: bool
    max_positions: int | None
    can_shard: bool
    tensor_sizes: tuple[int, ...]

    @property
    def parameters(self) -> int:
        return sum(weight.size * count for weight, count in self.weights.items())

    @property
    def depth(self) -> int:
        return self.blocks.total()


def read_anatomy(name: str | os.PathLike[str]) -> Anatomy:
    """Of a hub name or a folder. Only config.json is read."""
    folder = folder_named(name)
    if folder is not None and (folder / files.CONFIG).is_file():
        base = files.read_options(folder).get("base_model_name_or_path")
        raise InputError(f"{name} is an adapter. Plan for its base model{f', {base}' if base else ''}.")
    try:
        config = AutoConfig.from_pretrained(str(folder or name), trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"The config of {name} could not be read: {cause}") from error
    return anatomy_of(config)


def anatomy_of(config: Any) -> Anatomy:
    is_packed, text = bool(nf4_files.describes_nf4(config)), config.get_text_config()
    if getattr(config, "quantization_config", None) and not is_packed:
        raise InputError("The model is quantised, and not in NF4, so it cannot train. Plan for its unquantised form.")
    model = _hollow(config)
    if not (blocks := [*filter(_is_block, model.get_decoder().modules())]):
        raise InputError(f"transformers marks no blocks in {type(model).__name__}, so its memory cannot be estimated.")
    heads = getattr(text, "num_attention_heads", None) or 1
    styles = {size: _styles(model, size) for size in range(2, heads + 1) if heads % size == 0}
    cut = {layer.weight for layers in styles.values() for layer in layers}
    packed = {layer.weight for layer in quantizable(model).values()}
    adapted = {layer.weight: sum(shape_of(layer)) for layer in find_targets(model, ALL_LINEAR).values()}
    within = {weight for block in blocks for weight in block.parameters()}
    weights = (
        Weight(each.numel(), each.ndim > 1, each in within, each in packed, each in cut, adapted.get(each, 0))
        for each in model.parameters()
    )
    embedding, can_shard = model.get_input_embeddings().weight, spreading._blocks(model) is not None
    return Anatomy(
        family=text.model_type,
        hidden=text.hidden_size,
        vocabulary=len(embedding),
        is_tied=model.get_output_embeddings().weight is embedding,
        weights=Counter(weights),
        blocks=Counter(_block(block, text, adapted) for block in blocks),
        saved=config.dtype or torch.float32,
        is_packed=is_packed,
        max_positions=position_limit(text),
        can_shard=can_shard,
        tensor_sizes=tuple(size for size, layers in styles.items() if layers and can_shard),
    )


def _hollow(config: Any) -> Any:
    loader: Any = AutoModelForImageTextToText if reads_images(config) else AutoModelForCausalLM
    plain = copy.deepcopy(config)
    vars(plain).pop("quantization_config", None)
    if config.is_encoder_decoder or type(config) not in loader._model_mapping:
        raise InputError(f"The model is a {config.model_type}, which is not a causal language model.")
    try:
        with torch.device("meta"):
            return loader.from_config(plain, trust_remote_code=False)
    except (ValueError, RuntimeError, ArithmeticError) as error:
        raise InputError(f"No {config.model_type} can be built from this config: {error}") from error


def _is_block(module: nn.Module) -> bool:
    return isinstance(module, GradientCheckpointingLayer)


def _styles(model: Any, size: int) -> list[Any]:
    """The layers that tensor parallelism would cut, or none if it is refused."""
    try:
        return [layer for layer, style in tensor.styles_in(model, size).items() if style != tensor.BY_HEADS]
    except SettingError:
        return []


def _block(block: Any, config: Any, adapted: dict[Any, int]) -> Block:
    attending = next((each for each in block.modules() if "Attention" in type(each).__name__), None)
    inside = set() if attending is None else set(attending.modules())
    attention = None if attending is None else _attention(attending, config)
    norms: list[Norm] = []
    for name, module in block.named_modules():
        if "Norm" not in (title := type(module).__name__):
            continue
        kind: Any = "rms" if title.endswith("RMSNorm") else "layer" if isinstance(module, nn.LayerNorm) else "other"
        if attention is not None and module in inside:
            width = attention.queries if name.rpartition(".")[2].startswith("q") else attention.keys
            norms.append(Norm(width, width * attention.heads // attention.queries, kind, "heads"))
        else:
            is_extra = sum(each.reads == "stream" for each in norms) == 2
            norms.append(Norm(config.hidden_size, 1, kind, "output" if is_extra else "stream"))
    feeds = (_feed_forward(each, config) for each in block.modules() if each not in inside)
    dropouts = (name for name, each in block.named_modules() if isinstance(each, nn.Dropout) and each.p)
    sizes = [each.weight.numel() for each in block.modules() if isinstance(each, LINEAR)]
    return Block(
        norms=tuple(norms),
        attention=attention,
        feeds=tuple(filter(None, feeds)),
        dropouts=sum(not name.endswith(("attn_dropout", "attention_dropout")) for name in dropouts),
        linears=sum(weight in adapted for weight in block.parameters()),
        linear_size=sum(sizes),
        largest=max(sizes, default=0),
        stack_size=sum(weight.numel() for weight in block.parameters() if weight.ndim > 2),
        adapter_width=sum(adapted.get(weight, 0) for weight in block.parameters()),
    )


def _attention(module: nn.Module, config: Any) -> Attention:
    heads = config.num_attention_heads
    width = getattr(module, "head_dim", None) or config.hidden_size // heads
    return Attention(
        heads=heads,
        queries=heads * width,
        keys=(getattr(config, "num_key_value_heads", None) or heads) * width,
        readers=max(1, sum(isinstance(each, LINEAR) for each in module.modules()) - 1),
        rotates=hasattr(config, "rope_parameters"),
        has_dropout=any(getattr(config, name, 0) for name in ("attention_dropout", "attn_pdrop")),
        has_softcap=bool(getattr(config, "attn_logit_softcapping", None)),
    )


def _feed_forward(module: Any, config: Any) -> FeedForward | None:
    activation = next((each for each in module.children() if "activation" in type(each).__module__), None)
    if stacks := [weight for weight in module.parameters(recurse=False) if weight.ndim == 3]:
        if not (chosen := getattr(config, "num_experts_per_tok", None)):
            return None
        width = min(weight[0].numel() for weight in stacks) // config.hidden_size
        is_gated = sum(weight[0].numel() for weight in stacks) == 3 * width * config.hidden_size
        return FeedForward(width, 1, is_gated, False, _kept_by(activation), len(stacks[0]), chosen)
    shapes = [shape_of(each) for each in module.children() if isinstance(each, LINEAR)]
    widths = [inputs for outputs, inputs in shapes if outputs == config.hidden_size]
    if len(shapes) < 2 or not widths:
        return None
    is_gated = sum(outputs for outputs, _ in shapes) - config.hidden_size >= 2 * widths[-1]
    is_fused = set(module._modules) == {"gate_proj", "up_proj", "down_proj", "act_fn"} and "SiLU" in repr(activation)
    return FeedForward(widths[-1], len(shapes) - 1, is_gated, is_fused, _kept_by(activation))


def _kept_by(activation: nn.Module | None) -> int:
    """GPT-2's GELU, which is written out in Python, keeps four tensors, and ReLU none."""
    if activation is None or activation.state_dict():
        return 1
    kept: list[Tensor] = []
    noting = torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.detach()), lambda each: each)
    with torch.inference_mode(False), torch.enable_grad(), noting:
        output = activation(torch.ones(2, device="cpu", requires_grad=True).clone())
    return len({each.data_ptr() for each in kept if each.ndim} - {output.data_ptr()})
