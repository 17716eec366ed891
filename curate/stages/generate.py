"""Replies, or preference pairs by best-of-n, from a local model or a server."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from curate.buffers import constant
from curate.chat.columns import take
from curate.chat.drops import Drops
from curate.chat.messages import Unusable
from curate.chat.names import MESSAGE_COLUMNS
from curate.errors import SettingError
from curate.generation.choice import Candidate, Scorer, columns_of, kept, unload
from curate.generation.endpoint import Endpoint
from curate.generation.requests import (
    Answer,
    Prompt,
    Reply,
    Request,
    Sampling,
    Teacher,
    check_prompts,
    first_answers,
    key_of,
    prompt_of,
)
from curate.ledger import Ledger, origin_of
from curate.memo import Memo
from curate.models.loading import Model, ModelName, check_model_settings
from curate.models.surprise import HEAD
from curate.models.teacher import LocalTeacher
from curate.schema import RENDERED, TEACHER_TARGETS, TOKEN_COLUMNS, reserved_last, user_columns
from curate.settings import check_choice, check_number, refuse
from curate.stage import Stage
from curate.tokens.template import ChatTemplate, as_template
from curate.values import to_rows

_MARKS = [f"{reply}_{mark}" for reply in ("reply", "chosen", "rejected") for mark in ("score", "truncated")]
# These are of the old reply, so not even a scorer gets them.
_BY_TOKEN = (*TOKEN_COLUMNS, "loss_mask", TEACHER_TARGETS)
# These hold the prompt, or describe a reply that the row no longer has.
_SPENT = frozenset({*MESSAGE_COLUMNS, *_MARKS, "generated_by"})
_LOCAL_ONLY = {"chat_template": None, "device": "auto", "dtype": "float32", "batch_tokens": None}


@dataclass(frozen=True)
class Generate(Stage):
    """Have `model`, a hub name, a folder or an `Endpoint`, write `n` replies to each row's prompt.

    `keep="all"` gives a conversation for each reply. By the `scorer`, `"best"` gives one conversation, and `"pair"` a
    preference pair of the best and the worst, if they are `min_margin` apart. A reply that reaches `max_new_tokens` is
    marked, or left out with `on_truncation="drop"`. Replies are stored as they come, and never asked for again.
    """

    model: ModelName | Endpoint
    _: KW_ONLY
    n: int = 1
    keep: Literal["all", "best", "pair"] = "all"
    scorer: Any = None
    min_margin: float = 0
    max_new_tokens: int = 512
    temperature: float = 0.7
    top_p: float = 1.0
    seed: int = 0
    on_truncation: Literal["mark", "drop"] = "mark"
    column: str | None = None
    chat_template: ChatTemplate | str | None = None
    device: str = "auto"
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    batch_tokens: int | None = None

    def __post_init__(self) -> None:
        check_number(self, "n", "max_new_tokens", low=1, whole=True)
        check_number(self, "seed", whole=True)
        check_number(self, "min_margin")
        check_number(self, "temperature", high=100)
        check_number(self, "top_p", low=1e-6, high=1)
        check_choice(self, "keep", ("all", "best", "pair"))
        check_choice(self, "on_truncation", ("mark", "drop"))
        if not isinstance(self.column, str | None):
            refuse(self, "column", "a column name, or None")
        if self.keep != "all" and (self.n < 2 or self.scorer is None):
            raise SettingError(f"Generate: keep={self.keep!r} needs a scorer, and an n of at least 2.")
        if self.min_margin and self.keep != "pair":
            refuse(self, "min_margin", '0 unless keep is "pair"')
        if not self.temperature and (self.n > 1 or self.top_p < 1):
            refuse(self, "temperature", "above 0 for n or top_p to have an effect")
        if self.scorer is not None:
            Scorer(self.scorer)
        if isinstance(self.model, Endpoint):
            if given := [name for name, default in _LOCAL_ONLY.items() if getattr(self, name) != default]:
                raise SettingError(f"Generate: {given[0]} is for a local model, and has no effect on an Endpoint.")
            return
        if "://" in str(self.model):
            raise SettingError("Generate: for a model on a server, pass Endpoint(url, model).")
        check_model_settings(self)
        object.__setattr__(self, "chat_template", as_template(self, "chat_template"))

    @property
    def is_costly(self) -> bool:
        return True

    @property
    def runs_python(self) -> bool:
        """Threads share one copy of a model, and one pause after a Retry-After."""
        return self.scorer is not None

    @property
    def wants_gpu(self) -> bool:
        return not isinstance(self.model, Endpoint) and self.device != "cpu"

    @property
    def _sampling(self) -> Sampling:
        return Sampling(int(self.max_new_tokens), float(self.temperature), float(self.top_p), int(self.seed))

    @cached_property
    def _teacher(self) -> Teacher:
        if isinstance(self.model, Endpoint):
            from curate.generation.remote import RemoteTeacher

            return RemoteTeacher(self.model, self._sampling)
        model = Model(self.model, HEAD, self.device, self.dtype)
        template = self.chat_template if isinstance(self.chat_template, ChatTemplate) else None
        return LocalTeacher(model, self.dtype, template, self._sampling, self.batch_tokens)

    @cached_property
    def _scorer(self) -> Scorer | None:
        return None if self.scorer is None else Scorer(self.scorer)

    def __getstate__(self) -> dict[str, Any]:
        unload(self.scorer)
        return super().__getstate__()

    def facts(self) -> dict[str, Any]:
        return dict(self._teacher.identity)

    def check(self, schema: pa.Schema) -> None:
        check_prompts(self, schema, self.column)
        if self._scorer is not None:
            self._scorer.check([name for name in user_columns(schema) if name not in _BY_TOKEN])

    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        batch = batch.drop_columns([name for name in _BY_TOKEN if name in batch.schema.names])
        rows, drops = to_rows(batch), Drops(batch)
        requests: dict[int, Request] = {}
        for place, row in enumerate(rows):
            with drops.catching(place):
                prompt, had_reply = prompt_of(row, self.column)
                key = key_of(self._teacher.identity, self._sampling, prompt)
                requests[place] = Request(key, prompt, origin_of(batch, place))
                ledger.count("earlier replies removed", had_reply or bool(row.get("chosen") or row.get("completion")))
        replies = self._replies(list(requests.values()), ledger)
        places, chosen = [], []
        for place, request in requests.items():
            with drops.catching(place):
                candidates = self._candidates(rows[place], request.prompt, replies[request.key], ledger)
                for picked in kept(candidates, self.keep, self.min_margin):
                    places.append(place)
                    chosen.append(picked)
                    ledger.count("truncated", any(each.truncated for each in picked))
        drops.record(ledger)
        prompts = [requests[place].prompt.messages for place in places]
        columns = columns_of(prompts, chosen, self.keep == "pair", self._scorer is not None)
        name = self.model.model if isinstance(self.model, Endpoint) else os.fspath(self.model)
        columns["generated_by"] = constant(name, len(places))
        result = take(batch.drop_columns(self._spent(batch.schema)), places)
        for at, (name, values) in enumerate(columns.items()):
            result = result.add_column(at, name, values)
        return reserved_last(result)

    def _spent(self, schema: pa.Schema) -> list[str]:
        names = set(schema.names)
        spent = names & (_SPENT | {"label"} if "completion" in names else _SPENT)
        if "text" in names:
            is_prompt = (
                self.column == "text" if self.column else names.isdisjoint(("messages", "prompt", "instruction"))
            )
            if is_prompt or RENDERED.items() <= (schema.field("text").metadata or {}).items():
                spent.add("text")
        return list(spent)

    def _replies(self, requests: Sequence[Request], ledger: Ledger) -> dict[str, list[Reply]]:
        distinct = {request.key: request for request in requests}
        ledger.count("repeated prompts", len(requests) - len(distinct))
        replies: dict[str, list[Reply]] = {key: [] for key in distinct}
        for key, answers in zip(distinct, self._answers(list(distinct.values()), ledger.memo), strict=True):
            for answer in first_answers(answers, self.n):
                replies[key] += answer["replies"]
                ledger.count("prompt tokens", answer.get("prompt_tokens", 0))
                ledger.count("completion tokens", answer.get("completion_tokens", 0))
                ledger.count("answers without token counts", "prompt_tokens" not in answer)
        return replies

    def _answers(self, requests: Sequence[Request], memo: Memo | None) -> list[list[Answer]]:
        if memo is not None:
            return self._teacher.answer(requests, self.n, memo)
        with tempfile.TemporaryDirectory() as folder:  # `process` was called by hand.
            return self._teacher.answer(requests, self.n, Memo(Path(folder), lambda: None))

    def _candidates(self, row: dict[str, Any], prompt: Prompt, replies: list[Reply], ledger: Ledger) -> list[Candidate]:
        """Those that can be used, with their scores. If they are too few, the row goes for the first fault."""
        usable: list[Candidate] = []
        faults: list[Unusable] = []
        for reply in replies:
            if "reason" in reply:
                faults.append(Unusable(reply["reason"], reply["problem"]))
            elif not reply["message"]["content"].strip() and "tool_calls" not in reply["message"]:
                faults.append(Unusable("empty_reply", "it has no text" + ", and was cut off" * reply["truncated"]))
            elif reply["truncated"] and self.on_truncation == "drop":
                faults.append(Unusable("truncated", "the reply was cut off"))
            elif self.keep != "all" and any(each.message == reply["message"] for each in usable):
                faults.append(Unusable("identical_replies", "the replies do not differ"))
            else:
                usable.append(Candidate(reply["message"], reply["truncated"]))
        if self._scorer is not None and usable:
            scored = list(zip(usable, self._scorer.scores(row, prompt.messages, usable), strict=True))
            usable = [each._replace(score=score) for each, score in scored if not isinstance(score, str)]
            faults[:0] = [Unusable("scorer_failed", score) for _, score in scored if isinstance(score, str)]
            ledger.measure("score", np.array([each.score for each in usable]))
        if len(usable) < (2 if self.keep == "pair" else 1):
            raise faults[0]
        for fault in faults:
            ledger.count(f"replies left out: {fault.reason}")
        return usable
