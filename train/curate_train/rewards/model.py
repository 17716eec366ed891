"""A reward model as a reward."""

import math
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property

import torch
from torch import nn

from curate.chat.messages import Unusable, read_messages
from curate.errors import SettingError
from curate.tokens import load_tokenizer
from curate.tokens.chat_encoder import ChatEncoder
from curate.tokens.template import ChatTemplate
from curate_train.forward.frozen import check_unshared, frozen, same_vocabulary
from curate_train.forward.scores import Scorer
from curate_train.models.parts import evaluating
from curate_train.models.scoring import load_reward_model
from curate_train.models.tokenizer import after_reply, end_of_turn, tokenizer_of
from curate_train.models.weights import sample_digest
from curate_train.objectives.objective import CPU_PASS_TOKENS, spans_within
from curate_train.rewards.base import RewardFunction, Sample, Score, require

_GPU_PASS_TOKENS = 16384


class ModelRewardFunction(RewardFunction):
    """The output of a sequence classifier, or of the one that a name or folder holds, on a prompt and its completion.

    `label` chooses among several outputs, by name or number.
    """

    name = "model"

    def __init__(self, model: nn.Module | str | os.PathLike[str], label: str | int | None = None) -> None:
        self.model = model if isinstance(model, nn.Module) else load_reward_model(model)
        self._scorer, self._tokenizer = Scorer(self.model), tokenizer_of(self.model)
        names = self._scorer.transformer.config.id2label
        chosen = [number for number, name in names.items() if label in (number, name, None)]
        if len(chosen) != 1:
            raise SettingError(f"label is {label!r}, and must be one of the model's outputs: {list(names.values())}.")
        self._output: int = chosen[0]
        self._is_active = False
        # Whether the policy's ids mean the same to this model.
        self._reads_ids = self._tokenizer is None

    def _identity(self) -> object:
        return [self._output, sample_digest(self.model.parameters())]

    def _check(self, columns: Collection[str]) -> None:
        if self._tokenizer is None or "completion" not in columns:
            require(self.name, ("prompt_ids", "completion_ids"), columns)
        else:
            require(self.name, ("prompt",), columns)

    @contextmanager
    def _active(self, policy: nn.Module) -> Iterator[None]:
        check_unshared(policy, self.model, "reward model")
        reads_ids = same_vocabulary(policy, self.model)
        if not reads_ids and (self._tokenizer is None or tokenizer_of(policy) is None):
            raise SettingError("The reward model has another vocabulary than the policy, so both need a tokenizer.")
        with frozen(self._scorer, next(policy.parameters()).device, fuse=True):
            self._is_active, self._reads_ids = True, reads_ids
            try:
                yield
            finally:
                self._is_active, self._reads_ids = False, self._tokenizer is None

    @torch.no_grad()
    def _scores(self, samples: Sequence[Sample]) -> list[Score]:
        scores: dict[int, Score] = {}
        encoded: dict[int, list[int]] = {}
        for place, sample in enumerate(samples):
            try:
                encoded[place] = self._checked(self._ids(sample))
            except Unusable as error:
                scores[place] = Score(None, failure=f"the reward model cannot read it: {error}")
        places, lengths = list(encoded), [len(ids) for ids in encoded.values()]
        with ExitStack() as stack:
            if not self._is_active:
                stack.enter_context(evaluating(self.model))
                stack.enter_context(self._scorer.active())
            for span in spans_within(
                lengths, CPU_PASS_TOKENS if self._scorer.device.type == "cpu" else _GPU_PASS_TOKENS
            ):
                ids = torch.tensor([token for place in places[span] for token in encoded[place]])
                values = self._scorer.scores(ids, lengths[span], ["A completion"] * len(places[span]))
                for place, value in zip(places[span], values[:, self._output].tolist(), strict=True):
                    is_finite = math.isfinite(value)
                    scores[place] = Score(value) if is_finite else Score(None, failure=f"the reward model gave {value}")
        return [scores[place] for place in range(len(samples))]

    def _checked(self, ids: list[int]) -> list[int]:
        if not 0 < len(ids) <= (limit := self._scorer.max_positions or math.inf):
            raise Unusable("too_long", f"it has {len(ids):,} tokens, and the model {limit:,} positions")
        return ids

    def _ids(self, sample: Sample) -> list[int]:
        """A conversation is encoded as Tokenize would have, which is how a reward model of ours has seen them."""
        prompt, text = sample.get("prompt"), sample.get("completion")
        if text is None or (self._reads_ids and "prompt_ids" in sample and not self._renders(prompt)):
            return self._closed([*sample["prompt_ids"]], [*sample["completion_ids"]])
        if self._chat is not None:
            turns = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
            messages = read_messages([*turns, {"role": "assistant", "content": text}], [])
            ids: list[int] = self._chat.encode([self._chat.render(messages, sample.get("tools"))])[0].ids.tolist()
            return ids
        if isinstance(prompt, list):
            prompt = "\n\n".join(message["content"] for message in read_messages(prompt, []))
        return list(self._tokenizer(prompt, text, split_special_tokens=True)["input_ids"])

    def _renders(self, prompt: object) -> bool:
        return isinstance(prompt, list) and self._chat is not None

    def _closed(self, prompt: list[int], reply: list[int]) -> list[int]:
        """A score is read at the last token, so a conversation must end as its template ends one."""
        end, closing = self._closing
        if end not in prompt or reply[-len(closing) :] == closing:
            return prompt + reply
        has_stopped = reply[-1:] in ([end], [self._tokenizer.eos_token_id])
        return prompt + reply[: -1 if has_stopped else None] + closing

    @cached_property
    def _closing(self) -> tuple[int | None, list[int]]:
        return (None, []) if self._chat is None else (end_of_turn(self._tokenizer), after_reply(self._tokenizer))

    def _models(self) -> list[nn.Module]:
        return [self.model]

    @cached_property
    def _chat(self) -> ChatEncoder | None:
        if self._tokenizer is None or not self._tokenizer.chat_template:
            return None
        tokenizer = load_tokenizer(self._tokenizer)
        return ChatEncoder(tokenizer, ChatTemplate(self._tokenizer.get_chat_template(), tokens=tokenizer.tokens))
