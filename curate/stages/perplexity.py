"""Difficulty as a language model's perplexity."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from curate.buffers import list_parts, to_arrow, to_numpy
from curate.chat.names import MESSAGE_COLUMNS
from curate.ledger import Ledger
from curate.models.loading import Model, ModelName
from curate.models.stage import ModelStage, check_new_column, only
from curate.models.surprise import HEAD, Targets, check_causal, mean_losses
from curate.models.windows import token_ids, window_length
from curate.schema import ORIGIN, is_json, is_list, with_column
from curate.settings import check_number, refuse
from curate.stages.tokenize import Tokenize
from curate.text.verdicts import annotated
from curate.text.view import row_texts
from curate.tokens import load_tokenizer
from curate.tokens.chat_rows import kind_of
from curate.tokens.template import ChatTemplate, as_template
from curate.values import to_rows

# Longer windows cost memory for their logits, and change the score little.
USUAL_WINDOW = 2048
_PLACE = "_place"
# For a model that was never taught a chat format.
PLAIN_CHAT = """
{%- for message in messages -%}
    {{- message.role | capitalize + ':' + (' ' + message.content if message.content else '') -}}
    {%- for call in message.get('tool_calls', []) -%}
        {{- ' ' + call.function.name + '(' + call.function.arguments | tojson + ')' -}}
    {%- endfor -%}
    {{- '\\n\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- 'Assistant:' -}}{%- endif -%}
""".strip()


@dataclass(frozen=True)
class PerplexityDifficultyScorer(ModelStage):
    """Add `column`: the perplexity of a document, of the assistant's turns, of the chosen reply, or of a bare prompt.

    It is null for a row with nothing to score. A text of more than `window` tokens is scored in sliding windows.
    """

    model: ModelName = "HuggingFaceTB/SmolLM2-135M"
    _: KW_ONLY
    column: str = "difficulty"
    chat_template: ChatTemplate | str | None = None
    window: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_new_column(self, "column")
        check_number(self, "window", low=2, whole=True, optional=True)
        if self.columns is not None and self.chat_template is not None:
            refuse(self, "chat_template", "None when `columns` makes every row a document")
        object.__setattr__(self, "chat_template", as_template(self, "chat_template"))

    @cached_property
    def _model(self) -> Model:
        return self._open(self.model, HEAD)

    @cached_property
    def _tokenize(self) -> Tokenize:
        tokenizer = load_tokenizer(self._model.tokenizer)
        plain = None if tokenizer.chat_template else "{{ bos_token }}" * bool(self._model.wrapping[0]) + PLAIN_CHAT
        return Tokenize(tokenizer, chat_template=self.chat_template or plain)

    def facts(self) -> dict[str, Any]:
        return self._model.facts()

    def check(self, schema: pa.Schema) -> None:
        super().check(schema)
        check_causal(self._model)

    def process(self, batch: pa.RecordBatch, ledger: Ledger) -> pa.RecordBatch:
        rows: list[Targets] = [(np.zeros(0, np.int32), np.zeros(0, bool))] * len(batch)
        chats = self._is_chat(batch)
        for chosen, encode in ((chats, self._chats), (~chats, self._documents)):
            if chosen.any():
                part = with_column(batch, _PLACE, to_arrow(np.arange(len(batch)))).filter(to_arrow(chosen))
                for place, targets in encode(part, ledger):
                    rows[place] = targets
        window = window_length(self._model, self.window, USUAL_WINDOW)
        scores = np.exp(mean_losses(self._model, rows, window))
        ledger.count("scored in windows", sum(len(ids) > window for ids, _ in rows))
        ledger.count("not scored", int(np.isnan(scores).sum()))
        ledger.measure(self.column, scores)
        return annotated(self, batch, **{self.column: only(scores, ~np.isnan(scores))})

    def _is_chat(self, batch: pa.RecordBatch) -> Any:
        names = [f.name for f in batch.schema if f.name in MESSAGE_COLUMNS and (is_list(f.type) or is_json(f.type))]
        if self.columns is not None or not names:
            return np.zeros(len(batch), bool)
        return np.array([kind_of(row) is not None for row in to_rows(batch.select(names))])

    def _documents(self, batch: pa.RecordBatch, ledger: Ledger) -> Iterator[tuple[int, Targets]]:
        """Something must come before the first token, for it to be predicted."""
        tokenizer = self._model.tokenizer
        marks = [number for number in (tokenizer.bos_token_id, tokenizer.eos_token_id) if number is not None]
        before = self._model.wrapping[0] or marks[:1]
        encoded = token_ids(self._model, row_texts(batch, self.columns, rejected=False))
        for place, ids in zip(batch.column(_PLACE).to_pylist(), encoded, strict=True):
            yield place, (np.array(before + ids, np.int32), np.arange(len(before) + len(ids)) >= len(before))

    def _chats(self, batch: pa.RecordBatch, ledger: Ledger) -> Iterator[tuple[int, Targets]]:
        """The ids and the loss mask are those that training would see."""
        wanted = [name for name in (*MESSAGE_COLUMNS, "tools", _PLACE, *ORIGIN) if name in batch.schema.names]
        refused = Ledger(ledger.stage)
        tokens = self._tokenize.process(batch.select(wanted), refused)
        for reason, count in refused.reasons.items():
            ledger.count(f"not scored: {reason}", count)
        whole, masks, prompts, chosen, completions = (
            _arrays(tokens, name) for name in ("input_ids", "loss_mask", "prompt_ids", "chosen_ids", "completion_ids")
        )
        for row, place in enumerate(tokens.column(_PLACE).to_pylist()):
            if len(whole[row]):
                yield place, (whole[row], masks[row])
                continue
            ids = np.concatenate([prompts[row], chosen[row], completions[row]])
            yield place, (ids, np.arange(len(ids)) >= (len(prompts[row]) if len(ids) > len(prompts[row]) else 0))


def _arrays(batch: pa.RecordBatch, name: str) -> list[Any]:
    """Empty for a row that lacks the column."""
    if name not in batch.schema.names:
        return [np.zeros(0, np.int32)] * len(batch)
    values, offsets = list_parts(batch.column(name))
    return np.split(to_numpy(values), offsets[1:-1])
