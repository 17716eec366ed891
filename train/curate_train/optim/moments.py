"""One weight's state in Adam8bit: plain tensors and numbers, and the way to and from AdamW's."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from curate.errors import SettingError
from curate_train.optim.blocks import count_blocks, dequantize_blocks, quantize_blocks
from curate_train.parallel.shards import is_spread, local, part_for, region_of

FORMAT_VERSION = 1
State = dict[str, Any]
# Elements that are in FP32 at once. A GPU needs more of them to hide the cost of a launch.
CPU_CHUNK, DEVICE_CHUNK = 1 << 18, 1 << 22


class Moments(NamedTuple):
    """The codes are flat, in the weight's row-major order. `scales` is [blocks, 2], for m and v."""

    m_codes: Tensor
    v_codes: Tensor
    scales: Tensor

    def part(self, span: slice, block_size: int) -> "Moments":
        """Views. `span` starts where a block does."""
        blocks = slice(span.start // block_size, count_blocks(span.stop, block_size))
        return Moments(self.m_codes[span], self.v_codes[span], self.scales[blocks])


def moments_of(state: Mapping[str, Any]) -> Moments:
    return Moments(state["m_codes"], state["v_codes"], state["scales"])


def chunks(elements: int, block_size: int, device: torch.device, first: int = 0) -> Iterator[slice]:
    """Of whole blocks."""
    size = max(1, (CPU_CHUNK if device.type == "cpu" else DEVICE_CHUNK) // block_size) * block_size
    return (slice(start, min(start + size, elements)) for start in range(first, elements, size))


def new_state(weight: Tensor, block_size: int, paged: bool) -> State:
    own = local(weight)
    place: dict[str, Any] = {"device": "cpu" if paged else own.device, "pin_memory": paged and own.is_cuda}
    return {
        "format_version": FORMAT_VERSION,
        "step": 0,
        "block_size": block_size,
        "m_codes": torch.zeros(own.numel(), dtype=torch.int8, **place),
        "v_codes": torch.zeros(own.numel(), dtype=torch.uint8, **place),
        "scales": torch.zeros(count_blocks(own.numel(), block_size), 2, dtype=torch.float32, **place),
        # To torch's distributed checkpoints plain tensors are the same on all ranks, so they keep only one rank's.
        **({"offsets": tuple(region_of(weight).offsets)} if is_spread(weight) else {}),
    }


def unpack_state(state: Mapping[str, Any], shape: Sequence[int]) -> State:
    """One weight's state as AdamW holds it: `step`, and `exp_avg` and `exp_avg_sq` in FP32 and the given shape."""
    _check_packed(state, prod(shape))
    m_codes, v_codes, scales = map(local, moments_of(state))
    return {
        "step": torch.tensor(float(state["step"]), dtype=torch.float32),
        "exp_avg": dequantize_blocks(m_codes, scales[:, 0], state["block_size"]).view(tuple(shape)),
        "exp_avg_sq": dequantize_blocks(v_codes, scales[:, 1], state["block_size"]).view(tuple(shape)),
    }


def adopted(saved: Mapping[str, Any], weight: Tensor, block_size: int, paged: bool) -> State:
    """A copy of a state in either form, for this weight and where it belongs."""
    state = new_state(weight, block_size, paged)
    if saved.keys() != {"step", "exp_avg", "exp_avg_sq"}:
        _check_packed(saved, local(weight).numel())
        if "offsets" in saved and "offsets" in state and tuple(saved["offsets"]) != state["offsets"]:
            raise SettingError(
                f"This state is of the shard at {list(saved['offsets'])}, and this rank's is at "
                f"{list(state['offsets'])}. Each rank must save and load its own state_dict() of Adam8bit"
            )
        if saved["block_size"] == block_size:
            for own, theirs in zip(moments_of(state), moments_of(saved), strict=True):
                own.copy_(local(theirs))
            return state | {"step": int(saved["step"])}
        saved = unpack_state(saved, local(weight).shape)
    for column, name in enumerate(("exp_avg", "exp_avg_sq")):
        values = _own_part(saved[name], weight).reshape(-1)
        for span in chunks(len(values), block_size, values.device):
            part = moments_of(state).part(span, block_size)
            codes, scales = quantize_blocks(values[span], block_size, signed=name == "exp_avg")
            part[column].copy_(codes)
            part.scales[:, column].copy_(scales)
    return state | {"step": int(saved["step"])}


def _own_part(values: Tensor, weight: Tensor) -> Tensor:
    if local(values).shape == local(weight).shape:
        return local(values)
    if values.shape == weight.shape and not is_spread(values):
        return part_for(weight, values)
    raise SettingError(f"A moment of shape {list(values.shape)} does not fit a weight of shape {list(weight.shape)}")


def _check_packed(state: Mapping[str, Any], elements: int) -> None:
    if state.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise SettingError(
            f"This state of Adam8bit has format {state['format_version']}, and this version of curate reads "
            f"{FORMAT_VERSION}. Upgrade curate"
        )
    if not state.keys() >= {"format_version", "step", "block_size", *Moments._fields}:
        raise SettingError(f"Adam8bit takes its own state or AdamW's, and this one has {', '.join(map(str, state))}")
    blocks = count_blocks(elements, state["block_size"])
    needed = [(torch.int8, [elements]), (torch.uint8, [elements]), (torch.float32, [blocks, 2])]
    for name, (dtype, shape) in zip(Moments._fields, needed, strict=True):
        if (found := local(state[name])).dtype != dtype or list(found.shape) != shape:
            raise SettingError(
                f"A weight of {elements} numbers needs {name} of {dtype} {shape}, and this state's are "
                f"{found.dtype} {list(found.shape)}"
            )
