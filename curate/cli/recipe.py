"""The pipeline behind `curate clean`. Each field is a flag."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import curate
from curate.cli.kinds import Kind, excluded, kind_of
from curate.errors import SettingError

if TYPE_CHECKING:
    from curate.io.source import Source

FILTERS = {
    "quality": "TextQualityFilter",
    "gopher-quality": "GopherQualityFilter",
    "gopher-repetition": "GopherRepetitionFilter",
    "c4": "C4Filter",
    "fineweb": "FineWebFilter",
}
_MIN_CHAT_WORDS = 8


@dataclass(frozen=True)
class Recipe:
    """None leaves a setting at the default of the stage that takes it."""

    inputs: tuple[str, ...]
    format: str | None = None
    delimiter: str | None = None
    no_quotes: bool = False
    columns: tuple[str, ...] | None = None
    header: bool | None = None
    skip_rows: int | None = None
    sheet: str | None = None
    unit: str | None = None
    keep_html: bool = False
    encoding: str | None = None
    input_split: tuple[str, ...] | None = None
    hub_config: str | None = None
    on_error: str | None = None
    chat: bool | None = None
    mapping: tuple[str, ...] = ()
    system_prompt: str | None = None
    text_column: str | None = None
    block_domains: tuple[str, ...] = ()
    extract: bool = False
    repair: bool = False
    language: tuple[str, ...] = ()
    block_words: tuple[str, ...] = ()
    filters: tuple[str, ...] = ("quality",)
    min_words: int | None = None
    max_words: int | None = None
    remove_html: bool = False
    dedup: str = "near"
    threshold: float | None = None
    against: tuple[str, ...] = ()
    save_index: str | None = None
    index_rows: str | None = None
    decontaminate: tuple[str, ...] = ()
    boilerplate: int | None = None
    toxicity: float | None = None
    toxicity_model: str | None = None
    semantic_dedup: float | None = None
    semantic_decontaminate: bool = False
    embedding_model: str | None = None
    split: tuple[float, ...] = ()
    stratify_by: tuple[str, ...] = ()
    group_by: tuple[str, ...] = ()
    seed: int | None = None
    pii: str | None = None
    tokenizer: str | None = None
    chat_template: str | None = None
    max_length: int | None = None
    truncate: bool = False
    sample_rows: int | None = None
    sample_tokens: int | None = None
    shuffle: bool = False
    pack: int | None = None
    buckets: tuple[int, ...] = ()

    def pipeline(self, out: str | None) -> "curate.Pipeline":
        source = self._source()
        # Other formats, such as JSONL with pages in it, are read with their markup anyway.
        if self.extract and _formats(source, excluded(out)) & {"html", "warc"}:
            source = replace(self, keep_html=True)._source()
        mapping = {ours: yours or None for ours, yours in (pair.split("=", 1) for pair in self.mapping)}
        formatter = curate.InstructionDataFormatter(system_prompt=self.system_prompt, columns=mapping or None)
        if self.text_column is not None:
            kind = Kind(text_column=self.text_column)
        else:
            chat = True if self.mapping or self.system_prompt is not None else self.chat
            kind = kind_of(source, out, chat)
        stages = [
            *self._preparing(kind),
            *self._filtering(kind),
            *self._matching(kind),
            *self._modelling(kind),
            *self._splitting(),
            # Masked earlier, all addresses would be one to the deduplicators and to --group-by.
            *([curate.PiiRedactor(**_given(action=self.pii))] if self.pii else []),
            *self._tokenising(kind),
            *self._arranging(),
        ]
        return curate.Pipeline(source, [formatter, *stages] if kind.chat else stages)

    def _source(self) -> "Source":
        named = [
            self.text_column,
            *(pair.partition("=")[2] for pair in self.mapping),
            *self.stratify_by,
            *self.group_by,
        ]
        as_they_are = ("format", "on_error", "encoding", "columns", "header", "skip_rows", "sheet", "unit", "keep_html")
        return curate.read(
            self.inputs,
            delimiter="\t" if self.delimiter == r"\t" else self.delimiter,
            quote=None if self.no_quotes else '"',
            match_columns=list(dict.fromkeys(filter(None, named))) or None,
            split=self.input_split,
            config=self.hub_config,
            **_given(**{name: getattr(self, name) for name in as_they_are}),
        )

    def _preparing(self, kind: Kind) -> Iterator["curate.Stage"]:
        columns = kind.text_column
        if self.block_domains:
            yield curate.DomainBlocklistFilter(files=self.block_domains)
        if self.extract:
            yield curate.MainContentExtractor(columns=columns)
        if self.repair:
            yield curate.TextRepairer(columns=columns)
        if self.language:
            yield curate.LanguageFilter(self.language, columns=columns)
        if self.block_words:
            yield curate.WordBlocklistFilter(files=self.block_words, columns=columns)

    def _filtering(self, kind: Kind) -> Iterator["curate.Stage"]:
        columns = kind.text_column
        for name in self.filters:
            if name == "quality":
                least = _MIN_CHAT_WORDS if kind.chat and self.min_words is None else self.min_words
                limits = _given(min_tokens=least, max_tokens=self.max_words)
                yield curate.TextQualityFilter(columns=columns, remove_html=self.remove_html, **limits)
            elif name != "none":
                yield getattr(curate, FILTERS[name])(columns=columns)

    def _matching(self, kind: Kind) -> Iterator["curate.Stage"]:
        columns = kind.text_column
        index = _given(against=self.against or None, save_index=self.save_index, index_rows=self.index_rows)
        if self.dedup != "none":
            yield curate.ExactDeduplicator(columns=columns, **(index if self.dedup == "exact" else {}))
        if self.dedup == "near":
            yield curate.TextDeduplicator(columns=columns, **index, **_given(threshold=self.threshold))
        if self.decontaminate:
            yield curate.NGramDecontaminator(self._benchmarks(), columns=columns)
        # Last, or it would empty every copy of a page, and take a repeated question from beside its answer.
        if self.boilerplate:
            yield curate.BoilerplateRemover(min_rows=self.boilerplate, columns=columns)

    def _benchmarks(self) -> dict[str, "Source"]:
        names = [Path(path).name for path in self.decontaminate]
        return {
            name if name and names.count(name) == 1 else path: _benchmark(path)
            for name, path in zip(names, self.decontaminate, strict=True)
        }

    def _modelling(self, kind: Kind) -> Iterator["curate.Stage"]:
        columns, embedding = kind.text_column, _given(model=self.embedding_model)
        if self.toxicity:
            yield curate.ToxicityFilter(threshold=self.toxicity, columns=columns, **_given(model=self.toxicity_model))
        if self.semantic_dedup:
            yield curate.SemanticDeduplicator(self.semantic_dedup, columns=columns, **embedding)
        if self.semantic_decontaminate:
            yield curate.SemanticDecontaminator(self._benchmarks(), columns=columns, **embedding)

    def _splitting(self) -> Iterator["curate.Stage"]:
        if self.split:
            train, validation, test = self.split
            rest = _given(by=self.stratify_by or None, group_by=self.group_by or None, seed=self.seed)
            yield curate.StratifiedSplitter(train=train, validation=validation, test=test, **rest)

    def _tokenising(self, kind: Kind) -> Iterator["curate.Stage"]:
        if self.tokenizer is None:
            return
        if not kind.chat and self.chat_template is not None:
            raise SettingError("--chat-template has no effect on documents. If these rows are chats, pass --chat.")
        if not kind.chat and self.truncate and not self.max_length:
            raise SettingError("--truncate has no effect here: a long document continues in the next pack.")
        settings = _given(chat_template=self.chat_template, max_length=self.max_length, column=kind.text_column)
        yield curate.Tokenize(self.tokenizer, **settings, **(self._overflow if self.max_length else {}))

    @property
    def _overflow(self) -> dict[str, Any]:
        return {"overflow": "truncate"} if self.truncate else {}

    def _arranging(self) -> Iterator["curate.Stage"]:
        seed = _given(seed=self.seed)
        if self.sample_rows or self.sample_tokens:
            yield curate.Sampler(rows=self.sample_rows, tokens=self.sample_tokens, **seed)
        if self.shuffle:
            yield curate.Shuffler(**seed)
        if self.pack:
            yield curate.SequencePacker(self.pack, **self._overflow)
        if self.pack and self.shuffle:  # The packer puts its own order on the packs.
            yield curate.Shuffler(**seed)
        if self.buckets:
            yield curate.LengthBucketer(self.buckets)


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _formats(source: "Source", exclude: str | None = None) -> set[str]:
    from curate.io.paths import Listing
    from curate.io.read import FileSource

    if not isinstance(source, FileSource):
        return set()
    return {file.format for file in Listing(source.patterns, Path.cwd(), source.options, exclude).files}


def _benchmark(path: str) -> "Source":
    from curate.io.options import TABLES

    source = curate.read(path)
    # A table may have no header. Read as an item, a header is harmless: single words are never a leak.
    return curate.read(path, header=False) if _formats(source) & set(TABLES) else source
