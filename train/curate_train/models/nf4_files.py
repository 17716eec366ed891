"""A model in NF4 as a folder, in the layout that transformers writes and reads through bitsandbytes."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.pytorch_utils import Conv1D

from curate.errors import InputError
from curate_train.models.quantized import quantized_layers
from curate_train.precision.nf4 import BLOCK, GROUP, Packed, levels, scale_levels
from curate_train.precision.nf4_layer import NF4Linear
from curate_train.precision.policy import name_of

# Its key in config.json. A folder that transformers wrote has none.
NOTE, FORMAT_VERSION = "curate_nf4", 1
# Follows the key of a packed weight, and holds JSON.
STATE = ".quant_state.bitsandbytes__nf4"
_CPU = torch.device("cpu")
# The code of zero, twice.
_FILLING = 0x77


def describes_nf4(config: Any) -> bool:
    found = getattr(config, "quantization_config", None)
    return isinstance(found, dict) and bool(found.get("load_in_4bit")) and found.get("bnb_4bit_quant_type") == "nf4"


def take_note(config: Any, source: str) -> None:
    """Refuse a later format. The note leaves the config, as the model may be saved again in another one."""
    note = vars(config).pop(NOTE, {"format_version": FORMAT_VERSION})
    if not isinstance(note, dict) or type(version := note.get("format_version")) is not int:
        raise InputError(f"{source}: {NOTE} in config.json is damaged: {note!r:.80}.")
    if version > FORMAT_VERSION:
        raise InputError(f"{source} was written by a newer version of curate. Upgrade to load it.")


def save(transformer: Any, tensors: Mapping[str, Tensor], folder: Path) -> None:
    """`tensors` is the model's state, under the names that it has without adapters."""
    layers, state = quantized_layers(transformer), dict(tensors)
    for path, layer in layers.items():
        for name in layer._parameters.keys() - {"bias"}:
            state.pop(f"{path}.{name}", None)
        state |= {f"{path}.weight{suffix}": tensor for suffix, tensor in _stored(layer).items()}
    # Going back to a checkpoint's older names may also cut or join weights, which packed ones cannot be.
    type(transformer).save_pretrained(transformer, folder, state_dict=state, save_original_format=False)
    first = next(iter(layers.values()))
    plain = [path for path, each in transformer.named_modules() if isinstance(each, nn.Linear | Conv1D)]
    config = json.loads((folder / "config.json").read_text())
    config[NOTE] = {"format_version": FORMAT_VERSION}
    config["quantization_config"] = {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": first.double_quant,
        "bnb_4bit_compute_dtype": name_of(first.compute_dtype or first.unpacked.dtype),
        "llm_int8_skip_modules": [path.removesuffix(".base_layer") for path in plain if ".adapters." not in path],
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _stored(layer: NF4Linear) -> dict[str, Tensor]:
    shape, codes, scales, statistics = layer.packed
    state = {"quant_type": "nf4", "blocksize": BLOCK, "dtype": name_of(layer.unpacked.dtype), "shape": shape}
    tensors = {"": codes[: (shape[0] * shape[1] + 1) // 2, None], ".absmax": scales, ".quant_map": levels(_CPU).clone()}
    if statistics is not None:
        state |= {"nested_blocksize": GROUP, "nested_dtype": "float32", "nested_offset": float(statistics[-1])}
        tensors |= {".nested_absmax": statistics[:-1].clone(), ".nested_quant_map": scale_levels(_CPU).clone()}
    return tensors | {STATE: torch.frombuffer(bytearray(json.dumps(state).encode()), dtype=torch.uint8)}


def read_packed(key: str, read: Callable[[str], Tensor]) -> Packed:
    """The kernels check no bounds, so every size is checked here."""
    try:
        state = json.loads(read(key + STATE).numpy().tobytes())
        outputs, inputs = map(int, state["shape"])
        codes, scales = read(key).view(torch.uint8).view(-1), read(f"{key}.absmax").view(-1)
        blocks, statistics = -(-outputs * inputs // BLOCK), None
        fits = state["blocksize"] == BLOCK and len(codes) == (outputs * inputs + 1) // 2 and len(scales) == blocks
        fits &= torch.equal(read(f"{key}.quant_map"), levels(_CPU))
        if "nested_offset" in state:
            statistics = pad(read(f"{key}.nested_absmax").float().view(-1), (0, 1), value=state["nested_offset"])
            fits &= state["nested_blocksize"] == GROUP and len(statistics) == -(-blocks // GROUP) + 1
            fits &= torch.allclose(read(f"{key}.nested_quant_map"), scale_levels(_CPU), rtol=1e-6, atol=0)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The packed weight {key} is damaged: {error!r}.") from error
    if not fits or scales.dtype != (torch.float32 if statistics is None else torch.uint8):
        raise InputError(f"The packed weight {key} is damaged, or is not NF4 in blocks of {BLOCK}.")
    whole = pad(codes, (0, blocks * BLOCK // 2 - len(codes)), value=_FILLING)
    return Packed((outputs, inputs), whole, scales.clone(), statistics)
