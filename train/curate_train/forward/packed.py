"""A causal language model as objectives see it: the states of a flat row of sequences, and log-probabilities from them.

Nothing here goes by a model's name. Each short cut is tried on a few tokens against the model's own forward pass, and a
model that fails the trial takes the plain way, with a warning.
"""

import logging
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from curate.errors import InputError, SettingError
from curate_train.forward import attention
from curate_train.forward.layout import Layout
from curate_train.forward.sharing import MIN_SHARED, share_starts
from curate_train.forward.virtual import VirtualTokens, position_limit
from curate_train.fused.head import token_logprobs, token_logprobs_and_entropies
from curate_train.losses.logprobs import Head
from curate_train.models.parts import agree, evaluating, transformer_of
from curate_train.precision.policy import compute_dtype

log = logging.getLogger("curate")
# On a CPU each new shape of a BF16 product compiles code that is then kept, so token counts are rounded up to this.
_CPU_MULTIPLE = 32
_CHUNK_LOGITS = 1 << 24


def _steady_length(config: Any) -> float:
    """Up to this length, the rotary frequencies do not depend on the length."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [math.inf]
    for each in (rope, *rope.values()):
        kind = each.get("rope_type", "") if isinstance(each, dict) else ""
        if kind == "longrope":
            limits.append(each["original_max_position_embeddings"])
        elif "dynamic" in kind:
            limits.append(config.max_position_embeddings - 1)
    return min(limits)


class PackedModel:
    """Use it within `active()`. Without `needs_logits` the model needs no language head, and gives only `states`."""

    def __init__(self, model: nn.Module, *, needs_logits: bool = True) -> None:
        self.model, self._needs_logits = model, needs_logits
        self.transformer = transformer_of(model)
        self.config = self.transformer.config.get_text_config()
        self._adapted: Any = next((each for each in model.modules() if hasattr(type(each), "_active_companion")), None)
        self.isolates = False
        self._reads_logits = False
        self._scale, self._softcap = 1.0, None
        self._steady_length = _steady_length(self.config)
        if (needs_logits and self._output is None) or self.transformer.config.is_encoder_decoder:
            raise SettingError(
                f"{type(self.transformer).__name__} is not a causal language model with an output head. "
                "Load it with load_model or AutoModelForCausalLM."
            )
        if getattr(self.config, "output_router_logits", False):
            raise SettingError(
                "The experts' balancing loss is not supported. Set config.output_router_logits to False."
            )

    @property
    def _output(self) -> Any:
        return self.transformer.get_output_embeddings()

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def vocab_size(self) -> int:
        return int(self.transformer.get_input_embeddings().weight.shape[0])

    @property
    def max_positions(self) -> int | None:
        """The longest sequence that fits behind any virtual tokens, or None where there is no limit."""
        limit = position_limit(self.config)
        return None if limit is None else limit - self._virtual_count

    @property
    def _virtual(self) -> VirtualTokens | None:
        """Looked up each time, as a trainer may switch the adapter off for its reference."""
        companion = None if self._adapted is None else self._adapted._active_companion
        return companion if isinstance(companion, VirtualTokens) else None

    @property
    def _virtual_count(self) -> int:
        if (virtual := self._virtual) is not None:
            return virtual.count
        # peft's own prompt methods.
        return int(getattr(getattr(self.model, "active_peft_config", None), "num_virtual_tokens", 0))

    def check_ids(self, input_ids: Tensor, lengths: Sequence[int], origins: Sequence[str]) -> None:
        """Refuse what would end in an index error deep in the model, or on a GPU in a dead process."""
        if len(wrong := ((input_ids < 0) | (input_ids >= self.vocab_size)).nonzero()):
            origin = origins[bisect_right(list(accumulate(lengths)), int(wrong[0]))]
            raise InputError(
                f"{origin}: the token id {int(input_ids[wrong[0]])} is outside the model's vocabulary of "
                f"{self.vocab_size:,}. Tokenise with the model's tokenizer, or call resize_token_embeddings."
            )
        if (limit := self.max_positions) is not None and limit < (longest := max(lengths, default=0)):
            behind = f" behind its {self._virtual_count:,} virtual tokens" if self._virtual_count else ""
            raise InputError(
                f"{origins[lengths.index(longest)]}: {longest:,} tokens, and the model has only {limit:,} positions"
                f"{behind}. Use Tokenize(max_length={limit}), or for documents SequencePacker(max_length={limit})."
            )

    @contextmanager
    def active(self) -> Iterator["PackedModel"]:
        own = self.config._attn_implementation
        try:
            self._try_short_cuts(own)
            yield self
        finally:
            self._use_attention(own)

    def _use_attention(self, name: str) -> None:
        # Not `set_attn_implementation`, which would change an image encoder's too.
        self.config._attn_implementation_internal = name

    def _try_short_cuts(self, own: str) -> None:
        name = type(self.transformer).__name__
        ids = torch.randint(self.vocab_size, (MIN_SHARED + 8,), generator=torch.Generator().manual_seed(0))
        first, second = ids[:-4], ids[-4:]
        self.isolates, self._reads_logits = False, False
        with torch.no_grad(), evaluating(self.model):
            if self._needs_logits and not self._fit_head(first):
                self._reads_logits = True
                log.warning(f"{name} changes its logits in a way that is not known, so they are held whole in memory.")
            if obstacle := self._obstacle(own, first, second):
                self.isolates = False
                self._use_attention(own)
                self._check_causal(first)
                log.warning(f"Sequences in {name} cannot be kept apart in a pack: {obstacle}. They are padded instead.")

    def _check_causal(self, ids: Tensor) -> None:
        """A model that sees its targets would reach a loss of zero and learn nothing."""
        other = torch.cat([ids[:2], (ids[2:] + 1) % self.vocab_size])
        if not agree(*(self.states(each, [len(ids)])[:2] for each in (ids, other))):
            raise SettingError(
                f"In {type(self.transformer).__name__}, a token sees later tokens, so it cannot learn to predict them. "
                "Use a causal model. One like BERT needs is_decoder=True in its config."
            )

    def _fit_head(self, ids: Tensor) -> bool:
        logits = self.model(input_ids=ids[None].to(self.device), use_cache=False).logits[0, -len(ids) :]
        try:
            states = self.states(ids, [len(ids)])
        except (IndexError, RuntimeError):
            return False
        self._softcap = getattr(self.config, "final_logit_softcapping", None)
        divisor = getattr(self.config, "logits_scaling", None) or 1.0
        for scale in (getattr(self.config, "logit_scale", None) or 1 / divisor, 1.0):
            self._scale = scale
            if agree(self.logits(states), logits):
                return True
        return False

    def _obstacle(self, own: str, first: Tensor, second: Tensor) -> str | None:
        """Try a pack in which `first` comes last, after a stranger and after a sequence that begins as it does."""
        if any(isinstance(module, nn.Conv1d) for module in self.transformer.get_decoder().modules()):
            return "it has convolutions along the sequence"
        if getattr(self.config, "attn_temperature_tuning", False):
            return "it scales attention by a token's place in the row"
        # A prefix unsettles a model, so that in BF16 rounding alone would fail the comparison.
        plainly = nullcontext if self._virtual is None else self._adapted.disable_adapters
        with plainly():
            alone = self.states(first, [len(first)])
        attention.register()
        self._use_attention(attention.IMPLEMENTATIONS.get(own, attention.IMPLEMENTATIONS["sdpa"]))
        self.isolates = True
        pack = [second, torch.cat([first[:MIN_SHARED], second]), first]
        try:
            with plainly():
                together = self.states(torch.cat(pack), [len(sequence) for sequence in pack])
            if self._virtual is not None:
                self.states(second, [len(second)])
        except attention.CannotIsolate as error:
            return str(error)
        except Exception as error:
            return f"it does not work with transformers' attention interface ({type(error).__name__})"
        return None if agree(together[-len(first) :], alone) else "a trial gave other results than each one alone"

    def states(self, input_ids: Tensor, lengths: Sequence[int], wanted: Tensor | None = None) -> Tensor:
        """What the output head is given, for each token of the sequences or for those at the indices `wanted`."""
        steady = self._steady_length - self._virtual_count
        if len(lengths) > 1 and max(lengths) > steady:
            # The longest sequence of a call chooses the rotary frequencies of all, so each long one goes alone.
            runs = groupby(enumerate(lengths), lambda each: each[0] if each[1] > steady else None)
            groups = [[length for _, length in run] for _, run in runs]
            states = torch.cat(list(map(self.states, input_ids.split([sum(group) for group in groups]), groups)))
            places = torch.arange(len(states))
        elif self.isolates:
            ids, layout, places = share_starts(input_ids, lengths)
            states = self._flat_states(ids, layout)
        else:
            rows = pad_sequence(list(input_ids.split(list(lengths))), batch_first=True).to(self.device)
            real = torch.arange(rows.shape[1]) < torch.tensor(lengths)[:, None]
            states = self._run(input_ids=rows, attention_mask=real.to(rows))
            # An adapter may have put tokens of its own in front.
            states, places = states[:, -rows.shape[1] :].flatten(0, 1), real.flatten().nonzero()[:, 0]
        return states.index_select(0, (places if wanted is None else places[wanted]).to(states.device))

    def _flat_states(self, ids: Tensor, layout: Layout) -> Tensor:
        own, device = len(ids), self.device
        if (virtual := self._virtual) is not None:
            ids, layout = virtual.lead(ids, layout)
        count = len(ids)
        if filler := -count % _CPU_MULTIPLE if device.type == "cpu" else 0:
            ids, layout = pad(ids, (0, filler)), layout.with_run(filler)
        positions = layout.positions()
        positions[count:] = 0
        row = ids[None].to(device)
        with attention.visiting(layout) as visit:
            # With a mask of ones, transformers does not look for the sequences itself.
            states = self._run(
                input_ids=row, position_ids=positions[None].to(device), attention_mask=torch.ones_like(row)
            )
        if not visit.layers or len(visit.layers) < getattr(self.config, "num_hidden_layers", 0):
            raise attention.CannotIsolate("not all of its layers use transformers' attention interface")
        return states[0, count - own :]

    def _run(self, **inputs: Tensor) -> Tensor:
        """Call the whole model, so that every wrapper runs, but take the head's input and leave it no positions."""
        if self._reads_logits:
            logits: Tensor = self.model(**inputs, use_cache=False).logits
            return logits
        if self._output is None:
            return self._run_without_head(**inputs)
        taken = []

        def take(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            taken.append(arguments[0])
            return arguments[0][:, :0]

        with self._output.register_forward_pre_hook(take):
            self.model(**inputs, use_cache=False)
        return taken[0]

    def _run_without_head(self, **inputs: Tensor) -> Tensor:
        taken: list[Tensor] = []
        # A classifier refuses several rows unless it has a padding token. What it pools by that is not used.
        own = getattr(self.config, "pad_token_id", None)
        self.config.pad_token_id = own or 0
        try:
            with self.transformer.base_model.register_forward_hook(lambda _, __, output: taken.append(output[0])):
                output = self.model(**inputs, use_cache=False)
        finally:
            self.config.pad_token_id = own
        # peft goes past the hooks of the model that it wraps, which matters if that has no head at all.
        return taken[0] if taken else output.last_hidden_state

    def _check_has_logits(self) -> None:
        if not self._needs_logits:
            raise SettingError("With needs_logits=False, PackedModel gives only states.")

    def logits(self, states: Tensor) -> Tensor:
        """For a few rows at a time."""
        self._check_has_logits()
        if self._reads_logits:
            return states.float()
        logits: Tensor = self._output(states).float()
        logits = logits if self._scale == 1 else logits * self._scale
        return self._softcap * torch.tanh(logits / self._softcap) if self._softcap else logits

    def logprobs(self, states: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """The log-probability of each target, from the state in the same row."""
        if (tiled := self._for_tiles(states, targets, temperature)) is None:
            return self._in_chunks(states, targets, temperature, with_entropies=False)[0]
        return token_logprobs(*tiled)[: len(targets)]

    def logprobs_and_entropies(
        self, states: Tensor, targets: Tensor, temperature: float, entropy_trains: bool = False
    ) -> tuple[Tensor, ...]:
        if entropy_trains or (tiled := self._for_tiles(states, targets, temperature)) is None:
            logprobs, entropies = self._in_chunks(states, targets, temperature, with_entropies=True)
            return logprobs, entropies if entropy_trains else entropies.detach()
        return tuple(each[: len(targets)] for each in token_logprobs_and_entropies(*tiled))

    @property
    def head(self) -> Head | None:
        """None if the logits are more than a matrix product, a scale and a cap."""
        if type(output := self._output) is not nn.Linear or self._reads_logits:
            return None
        return Head(output.weight, output.bias, self._scale, self._softcap)

    def _for_tiles(self, states: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Head, Tensor] | None:
        """The arguments of the tiled head, if it can stand for this model's."""
        self._check_has_logits()
        if (head := self.head) is None:
            return None
        filler = -len(targets) % _CPU_MULTIPLE if states.is_cpu else 0
        states = pad(states.to(compute_dtype(states)), (0, 0, 0, filler))
        return states, head.at_temperature(temperature), pad(targets.to(states.device), (0, filler))

    def _in_chunks(self, states: Tensor, targets: Tensor, temperature: float, with_entropies: bool) -> Tensor:
        def picked(states: Tensor, targets: Tensor) -> Tensor:
            logprobs = (self.logits(states) / temperature).log_softmax(-1)
            own = logprobs.gather(1, targets[:, None])[:, 0]
            # Some models rule a token out with −inf.
            return torch.stack([own, -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(1)] if with_entropies else [own])

        rows = max(1, _CHUNK_LOGITS // self.vocab_size)
        chunks = zip(states.split(rows), targets.to(states.device).split(rows), strict=True)
        return torch.cat([checkpoint(picked, *chunk, use_reentrant=False) for chunk in chunks], 1)
