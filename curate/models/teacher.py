"""A teacher in this process: batched, with a KV cache, and with a random stream of its own for each reply."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from curate.chat.messages import Unusable
from curate.errors import CurateError, SettingError
from curate.generation.requests import Answer, Prompt, Reply, Request, Sampling, missing, refusal
from curate.memo import Memo
from curate.models.loading import Model, by_length, need
from curate.models.surprise import check_causal
from curate.tokens import Tokenizer, load_tokenizer
from curate.tokens.chat_encoder import ChatEncoder
from curate.tokens.template import FAMILIES, ChatTemplate
from curate.tokens.tokenizer import sha256

# Of prompts and replies in one batch. Each step reads all the weights, so even a CPU gains from many rows.
BATCH_TOKENS = 16384


class LocalTeacher:
    """Loads no weights until a reply is missing from the memo."""

    def __init__(
        self, model: Model, dtype: str, template: ChatTemplate | None, sampling: Sampling, batch_tokens: int | None
    ) -> None:
        self._model, self._dtype, self._given_template, self._sampling = model, dtype, template, sampling
        self._batch_tokens = batch_tokens or BATCH_TOKENS

    @cached_property
    def identity(self) -> dict[str, Any]:
        # Not under Tokenize's names, by which a trainer finds the student's template.
        template = sha256(json.dumps(self._template.facts(), sort_keys=True))
        return self._model.facts() | {"teacher_template_sha256": template, "dtype": self._dtype}

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._model.tokenizer)

    @cached_property
    def _template(self) -> ChatTemplate:
        if self._given_template is not None:
            return self._given_template._with_tokens(self._tokenizer.tokens)
        if not self._tokenizer.chat_template:
            raise SettingError(
                f"Generate: {self._model.name} has no chat template. Choose an instruction-tuned model, or pass "
                f"chat_template=, with Jinja text, another model's name or a family: {', '.join(FAMILIES)}."
            )
        return ChatTemplate(self._tokenizer.chat_template, tokens=self._tokenizer.tokens)

    @cached_property
    def _chat(self) -> ChatEncoder:
        return ChatEncoder(self._tokenizer, self._template)

    @cached_property
    def _controls(self) -> set[int]:
        return {self._tokenizer.encoder.vocabulary[token] for token in self._tokenizer.special}

    @cached_property
    def _stops(self) -> list[int]:
        """The model's own, and the token with which the template ends a reply."""
        turns = [{"role": "user", "content": "Yes?"}, {"role": "assistant", "content": "No"}]
        [encoded] = self._chat.encode([self._chat.render(turns, None)])
        closing = [token for token in encoded.ids[slice(*encoded.turns[1])].tolist() if token in self._controls][-1:]
        own = self._model.files.json("generation_config.json").get("eos_token_id")
        stops = {*(own if isinstance(own, list) else [own]), self._tokenizer.id_of("eos_token"), *closing}
        return sorted(stop for stop in stops if stop is not None)

    @cached_property
    def _room(self) -> int:
        """The most tokens of a prompt."""
        check_causal(self._model)
        if (room := self._model.max_length - self._sampling.max_new_tokens) < 1:
            raise SettingError(
                f"Generate: max_new_tokens leaves no room for a prompt in the {self._model.max_length:,} positions "
                f"of {self._model.name}."
            )
        return room

    def answer(self, requests: Sequence[Request], count: int, memo: Memo) -> list[list[Answer]]:
        results: dict[str, list[Answer]] = {}
        jobs: list[tuple[Request, int, NDArray[np.int32]]] = []
        for request in requests:
            with memo.entry(request.key) as entry:
                answers = results[request.key] = cast(list[Answer], entry.records)
            if numbers := missing(answers, count):
                try:
                    ids = self._encoded(request.prompt)
                    jobs += [(request, number, ids) for number in numbers]
                except Unusable as error:
                    answers.append(refusal(error.reason, str(error)))
        # The sort is stable, so a prompt's replies are made in their order.
        lengths = np.array([len(ids) + self._sampling.max_new_tokens for *_, ids in jobs], np.int64)
        for places in by_length(lengths, self._batch_tokens):
            batch = [jobs[place] for place in places]
            seeds = [request.seed(number) for request, number, _ in batch]
            written = self._sample([ids for *_, ids in batch], seeds, memo.check_running)
            for (request, number, ids), tokens in zip(batch, written, strict=True):
                with memo.entry(request.key) as entry:
                    if len(entry.records) == number:  # Else another worker had the same prompt, and was first.
                        reply = self._reply(tokens, request.prompt)
                        entry.add({"replies": [reply], "prompt_tokens": len(ids), "completion_tokens": len(tokens)})
                    results[request.key] = cast(list[Answer], entry.records)
        return list(results.values())

    def _encoded(self, prompt: Prompt) -> NDArray[np.int32]:
        rendered = self._chat.render(prompt.messages, prompt.tools, prompt=True)
        if rendered.lacks_tools:
            raise Unusable("template_refused", "the chat template would not show the teacher the row's tools")
        ids = self._chat.encode([rendered])[0].ids
        if len(ids) > self._room:
            raise Unusable("too_long", f"the prompt has {len(ids)} tokens, and max_new_tokens leaves {self._room}")
        return ids

    def _sample(
        self, prompts: list[NDArray[np.int32]], seeds: list[int], check_running: Callable[[], None]
    ) -> list[list[int]]:
        """The tokens of each reply, with the one that stopped it."""
        torch, transformers, model, sampling = need("torch"), need("transformers"), self._model, self._sampling
        width = max(map(len, prompts))
        mask = np.arange(width, 0, -1) <= np.array([[len(ids)] for ids in prompts])
        padded = np.full(mask.shape, model.pad_id, np.int64)
        padded[mask] = np.concatenate(prompts)
        dice = np.stack([np.random.default_rng(seed).random(sampling.max_new_tokens) for seed in seeds])
        nucleus = transformers.TopPLogitsWarper(sampling.top_p) if sampling.top_p < 1 else None

        def draw(ids: Any, logits: Any) -> Any:
            """Leaves one token for greedy search to take. Its own sampling shares one stream among the rows."""
            check_running()
            if not logits.amax(1).isfinite().all():
                raise CurateError(f"{model.name} gave numbers that are not finite, in {self._dtype}.")
            if not sampling.temperature:
                return logits
            scaled = logits / sampling.temperature
            totals = (nucleus(ids, scaled) if nucleus else scaled).softmax(1).double().cumsum(1)
            rolled = torch.from_numpy(dice[:, ids.shape[1] - width, None]).to(totals.device) * totals[:, -1:]
            return torch.full_like(logits, -torch.inf).scatter(1, (totals <= rolled).sum(1, keepdim=True), 0)

        with model.running():
            # In place of the model's own, whose penalties and top-k would apply unasked.
            model.network.generation_config = transformers.GenerationConfig(
                max_new_tokens=sampling.max_new_tokens,
                eos_token_id=self._stops or None,
                pad_token_id=model.pad_id,
                do_sample=False,
                use_cache=True,
            )
            ids, seen = (torch.from_numpy(array).to(model.device, torch.int64) for array in (padded, mask))
            rows = model.network.generate(ids, attention_mask=seen, logits_processor=[draw])[:, width:].tolist()
        return [row[: next((at + 1 for at, token in enumerate(row) if token in self._stops), None)] for row in rows]

    def _reply(self, tokens: list[int], prompt: Prompt) -> Reply:
        has_stopped = tokens[-1] in self._stops
        tokens = tokens[:-1] if has_stopped else tokens
        text = self._model.encoder.decode(tokens, skip_special_tokens=False)
        if calls_tool(text, prompt.tools or []):
            return {"reason": "unparsed_tool_call", "problem": "only a server turns a call into tool_calls"}
        if stray := [token for token in tokens if token in self._controls]:
            return {"reason": "malformed_reply", "problem": f"it holds {self._model.encoder.id_to_token(stray[0])}"}
        return {"message": {"role": "assistant", "content": text}, "truncated": not has_stopped}


def calls_tool(text: str, tools: list[dict[str, Any]]) -> bool:
    """Each family of models writes calls in its own way, which would be stored as if it were prose."""
    names = [tool["function"].get("name") for tool in tools if isinstance(tool.get("function"), dict)]
    return any(name in names for name in re.findall(r"""(?:name["']\s*:\s*["']|<function=)([\w.-]+)""", text))
