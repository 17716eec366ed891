"""Calling a model behind virtual tokens.

The caller never sees them: masks, positions, labels and logits are those of the caller's own tokens. Only a cache is
longer.
"""

import copy
import inspect
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Mapping
from functools import cache, partial, wraps
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import StaticCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from curate.errors import InputError, SettingError
from curate_train.adapters.companion import Companion
from curate_train.data.sequences import IGNORED
from curate_train.forward.attention import is_visiting
from curate_train.forward.virtual import Slots, VirtualTokens, position_limit

# transformers has had all three.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# On a cache: how many of the caller's tokens its first call had.
_FIRST_WIDTH = "_curate_first_width"


class Leader(Companion, VirtualTokens):
    """Makes room for the virtual tokens in a call. A method says what fills it."""

    # Whether the last virtual token has an output, from which the first real token can be predicted.
    predicts: bool

    @abstractmethod
    def run_packed(self, model: Any, inputs: dict[str, Any]) -> Any:
        """For a row that `lead` has laid out."""

    @abstractmethod
    def run_padded(self, model: Any, inputs: dict[str, Any], slots: Slots) -> Any:
        """For rows that have placeholders in `slots`."""

    def call(self, model: Any, *arguments: Any, **keywords: Any) -> Any:
        inputs = _by_name(model, arguments, keywords)
        if is_visiting():
            return self.run_packed(model, inputs)
        wants_dict = inputs.get("return_dict", getattr(model.config, "return_dict", True))
        if (tokens := inputs.get("input_ids", inputs.get("inputs_embeds"))) is None or tokens.ndim < 2:
            raise InputError("Give the model input_ids of the shape [rows, tokens], or inputs_embeds.")
        _check_supported(inputs)
        held, inputs = _held(inputs.get(cache_name(model))), inputs | {"return_dict": True}
        if not held and (starts := _starts_in_pack(inputs, tokens)):
            output = self._each_alone(model, inputs, tokens, starts)
        else:
            output = self._padded(model, inputs, tokens, held)
        return output if wants_dict else output.to_tuple()

    def _padded(self, model: Any, inputs: dict[str, Any], tokens: Tensor, held: int) -> Any:
        (rows, width), mask = tokens.shape[:2], inputs.get("attention_mask")
        before = max(0, held - self.count)
        padding = torch.zeros(rows, dtype=torch.long, device=tokens.device)
        if mask is not None:
            if mask.shape[1] != before + width:
                raise InputError(
                    f"attention_mask covers {mask.shape[1]:,} tokens, and must cover {before + width:,}: the new ones "
                    "and those in the cache, without the virtual ones. A cache must come from this adapter."
                )
            first = getattr(inputs[cache_name(model)], _FIRST_WIDTH, None) if held else None
            padding = (mask[:, :first].cumsum(1) == 0).sum(1)
            inputs["attention_mask"] = Slots.after(padding, self.count, mask.shape[1]).widen(mask, 1)
        positions = self._positions(model, inputs.get("position_ids"), mask, before, tokens)
        takes_positions = "position_ids" in _parameters(model.__class__) or "position_ids" in inputs
        if held:
            return model(**inputs | ({"position_ids": positions} if takes_positions else {}))
        slots = Slots.after(padding, self.count, width)
        if takes_positions:
            inputs["position_ids"] = slots.write(torch.arange(self.count), slots.widen(positions))
        output = self.run_padded(model, inputs | self._widened(inputs, slots, tokens), slots)
        if (filled := output.get(cache_name(model))) is not None:
            setattr(filled, _FIRST_WIDTH, width)
        return _last_tokens(output, width) if not torch.is_tensor(inputs.get("logits_to_keep")) else output

    def _positions(self, model: Any, given: Tensor | None, mask: Tensor | None, before: int, tokens: Tensor) -> Tensor:
        width = tokens.shape[1]
        if given is not None:
            own = given
        elif mask is None:
            own = torch.arange(before, before + width, device=tokens.device)[None]
        else:
            # Padding on the right counts on, as it does in transformers.
            seen = mask.long().cumsum(1)
            own = (((mask != 0) | (seen == seen[:, -1:])).cumsum(1) - 1).clamp(min=0)[:, -width:]
        if (limit := position_limit(model.config.get_text_config())) is None:
            return own + self.count
        longest = int((own if mask is None else own * (mask[:, -width:] != 0)).max()) + 1
        if longest > limit - self.count:
            raise InputError(
                f"A sequence has {longest:,} tokens, and the model has only {limit - self.count:,} positions behind "
                f"its {self.count:,} virtual tokens. Shorten it, or lower max_new_tokens."
            )
        return (own + self.count).clamp(max=limit - 1)

    def _widened(self, inputs: Mapping[str, Any], slots: Slots, tokens: Tensor) -> dict[str, Any]:
        names = [name for name in inputs if name in ("input_ids", "inputs_embeds") or name.endswith("token_type_ids")]
        wide = {name: slots.widen(inputs[name]) for name in names}
        for name in ("labels", "shift_labels"):
            # A classifier's labels belong to rows, not to tokens.
            if name in inputs and inputs[name].shape == tokens.shape[:2] and not inputs[name].is_floating_point():
                wide[name] = slots.widen(inputs[name], IGNORED)
                if name == "labels" and not self.predicts:
                    wide[name] = wide[name].masked_fill(pad(slots.taken, (1, -1)).to(wide[name].device), IGNORED)
        if torch.is_tensor(kept := inputs.get("logits_to_keep")):
            wide["logits_to_keep"] = torch.arange(self.count, slots.taken.shape[1], device=tokens.device)[kept]
        return wide

    def _each_alone(self, model: Any, inputs: Mapping[str, Any], tokens: Tensor, starts: list[int]) -> Any:
        """A pack in transformers' form, where positions restart."""
        flat = {name: inputs[name] for name in ("input_ids", "inputs_embeds", "position_ids") if name in inputs}
        if others := sorted(inputs.keys() - {*flat, "labels", "num_items_in_batch", "use_cache", "return_dict"}):
            raise InputError(f"With virtual tokens, a pack cannot be given {others[0]}. Pad its sequences instead.")
        flat = {name: each.expand(len(tokens), *each.shape[1:]).flatten(0, 1) for name, each in flat.items()}
        parts = []
        for start, end in pairwise([*starts, tokens.shape[:2].numel()]):
            own = {name: each[None, start:end] for name, each in flat.items()}
            parts.append(self.call(model, **own, use_cache=False, return_dict=True).logits[0])
        logits, loss = torch.cat(parts).unflatten(0, tokens.shape[:2]), None
        if (labels := inputs.get("labels")) is not None:
            targets = labels.flatten().index_fill(0, labels.new_tensor(starts), IGNORED).view_as(labels)
            divisor = inputs.get("num_items_in_batch")
            loss = model.loss_function(logits, targets, logits.shape[-1], num_items_in_batch=divisor)
        return CausalLMOutputWithPast(loss=loss, logits=logits)

    def generate(self, model: Any, *arguments: Any, **keywords: Any) -> Any:
        if any(_held(keywords.get(name)) for name in _CACHE_NAMES):
            raise InputError(
                "With virtual tokens, generate cannot go on from a filled cache. Give it the whole text and no cache."
            )
        # A twin shares the weights, so the model itself stays as it is for other threads.
        twin = copy.copy(model)
        twin.forward = wraps(model.forward)(partial(self.call, model))
        twin._forward_hooks, twin._forward_pre_hooks = OrderedDict(), OrderedDict()
        return twin.generate(*arguments, **keywords)


@cache
def _parameters(kind: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(kind.forward).parameters)[1:]


def cache_name(model: Any) -> str:
    names = _parameters(model.__class__)
    return next((name for name in _CACHE_NAMES if name in names), _CACHE_NAMES[1])


def _by_name(model: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that are None, and with the cache under the name that the model has for it."""
    named = [*zip(_parameters(model.__class__), arguments, strict=False), *keywords.items()]
    return {cache_name(model) if name in _CACHE_NAMES else name: value for name, value in named if value is not None}


def _check_supported(inputs: Mapping[str, Any]) -> None:
    if any(isinstance(inputs.get(name), StaticCache) for name in _CACHE_NAMES):
        raise SettingError("A static cache has no room for virtual tokens. Leave cache_implementation out.")
    for name in ("attention_mask", "position_ids"):
        if name in inputs and getattr(inputs[name], "ndim", None) != 2:
            raise InputError(f"With virtual tokens, {name} must have the shape [rows, tokens].")


def _held(past: Any) -> int:
    """The tokens in a cache, the virtual ones too."""
    return 0 if past is None else int(past.get_seq_length())


def _starts_in_pack(inputs: Mapping[str, Any], tokens: Tensor) -> list[int]:
    """Where sequences begin in the flattened rows, or nothing if each row is one sequence."""
    if "attention_mask" in inputs or "position_ids" not in inputs:
        return []
    begins = pad(inputs["position_ids"].diff() != 1, (1, 0), value=True).expand(tokens.shape[:2])
    starts: list[int] = begins.flatten().nonzero()[:, 0].tolist()
    return starts if len(starts) > len(tokens) else []


def _last_tokens(output: Any, width: int) -> Any:
    for name in ("logits", "last_hidden_state"):
        if name in output and output[name].ndim == 3:
            output[name] = output[name][:, -width:].contiguous()
    if "hidden_states" in output:
        output["hidden_states"] = tuple(each[:, -width:] for each in output["hidden_states"])
    if "attentions" in output:
        output["attentions"] = tuple(each[:, :, -width:] for each in output["attentions"])
    return output
