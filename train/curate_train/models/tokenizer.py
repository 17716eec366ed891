"""A model's tokenizer: finding it, checking data against it, and saving it with the template that the data had."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from torch import nn
from transformers import AutoTokenizer
from transformers.utils.hub import cached_file

from curate.errors import InputError
from curate.tokens.tokenizer import sha256
from curate_train.models.parts import find_transformer

log = logging.getLogger("curate")
_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")


def source_of(model: nn.Module) -> str | None:
    """The name or folder that the weights came from. A model built from a config has none, whatever its config says."""
    return find_transformer(model).name_or_path or None if is_loaded(model) else None


def is_loaded(model: nn.Module) -> bool:
    # Only `from_pretrained` leaves this attribute.
    return hasattr(find_transformer(model), "_weight_conversions")


def load_tokenizer(source: str, revision: str | None = None) -> Any:
    """None if the source has no tokenizer. One that is there and does not load is an error."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)
        # Without files, transformers builds one that knows only its special tokens.
        if len(tokenizer) > len(tokenizer.all_special_ids):
            return tokenizer
        cause = "it has no vocabulary"
    except Exception as error:  # The tokenizers library raises nothing narrower.
        cause = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
    if any(_has_file(source, revision, name) for name in _FILES):
        raise InputError(
            f"The tokenizer of {source} could not be loaded ({cause}). Mend its files, or load the model with "
            "transformers and set model.tokenizer yourself."
        )
    return None


def _has_file(source: str, revision: str | None, name: str) -> bool:
    """What the hub has is in its cache by now."""
    try:
        return cached_file(source, name, revision=revision, local_files_only=True) is not None
    except (OSError, ValueError):
        return False


def tokenizer_of(model: nn.Module) -> Any:
    """The transformers model's attribute `tokenizer`, which is filled from its source on first use. It may be None."""
    if (transformer := find_transformer(model)) is None:
        return None
    if not hasattr(transformer, "tokenizer"):
        source = source_of(model)
        transformer.tokenizer = source and load_tokenizer(source)
    return transformer.tokenizer


def save_tokenizer(model: nn.Module, folder: Path) -> None:
    """With a vision-language model's processor, which has the template that knows images."""
    processor = getattr(find_transformer(model), "processor", None)
    if processor is not None:
        processor.save_pretrained(folder)
    if (tokenizer := tokenizer_of(model)) is not None:
        tokenizer.save_pretrained(folder)
    if isinstance(template := getattr(processor, "chat_template", None), str):
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")


def check_vocabulary(model: nn.Module, data_name: str, facts: Mapping[str, Any]) -> None:
    """`facts` are what Tokenize recorded."""
    if (tokenizer := tokenizer_of(model)) is None:
        if source := source_of(model):
            log.warning(
                f"{source} has no tokenizer, so nothing shows that the ids of {data_name} are the model's. To check "
                "them, give the trainer tokenizer=."
            )
        return
    if not has_vocabulary(tokenizer, facts):
        name = tokenizer.name_or_path or "the model's tokenizer"
        raise InputError(
            f"{data_name} was tokenised with another vocabulary ({facts['vocab_size']:,} tokens) than that of {name} "
            f"({len(tokenizer):,} tokens), so its ids would mean other words. Tokenise it again with the model's "
            "tokenizer, or if you changed the model's on purpose, give the trainer yours as tokenizer=."
        )


def vocabulary_facts(tokenizer: Any) -> dict[str, Any]:
    """As Tokenize would record them."""
    vocabulary = tokenizer.get_vocab()
    digest = sha256(json.dumps(sorted(vocabulary.items())))
    return {"vocabulary_sha256": digest, "vocab_size": 1 + max(vocabulary.values())}


def has_vocabulary(tokenizer: Any, facts: Mapping[str, Any]) -> bool:
    vocabulary = sorted(tokenizer.get_vocab().items())
    # Tokens that were added afterwards, such as one for padding, change the meaning of no id in the data.
    earlier = [(token, number) for token, number in vocabulary if number < facts["vocab_size"]]
    return facts["vocabulary_sha256"] in (sha256(json.dumps(vocabulary)), sha256(json.dumps(earlier)))


def adopt_template(model: nn.Module, template: str) -> None:
    """Make the model prompt and stop as its training data did."""
    tokenizer, transformer = tokenizer_of(model), find_transformer(model)
    own = getattr(tokenizer, "chat_template", None)
    if tokenizer is None or template in (own.values() if isinstance(own, dict) else [own]):
        return
    log.warning("The model takes the chat template that it is tuned with, in the place of its own.")
    tokenizer.chat_template = template
    if (end := end_of_turn(tokenizer)) is not None and transformer.generation_config is not None:
        stops = transformer.generation_config.eos_token_id
        stops = [] if stops is None else [stops] if isinstance(stops, int) else list(stops)
        transformer.generation_config.eos_token_id = stops if end in stops else [*stops, end]


def after_reply(tokenizer: Any, template: str | None = None) -> list[int]:
    """What the chat template, by default the tokenizer's, puts after a last reply."""
    texts = {"user": "A request.", "assistant": "The reply."}
    # Those of vision-language models may print only lists of parts.
    for content in (str, lambda text: [{"type": "text", "text": text}]):
        turns = [{"role": role, "content": content(text)} for role, text in texts.items()]
        with suppress(TemplateError):
            written = tokenizer.apply_chat_template(turns, chat_template=template, tokenize=False)
            if texts["assistant"] in written:
                return list(tokenizer.encode(written.rpartition(texts["assistant"])[2], add_special_tokens=False))
    return []


def end_of_turn(tokenizer: Any, template: str | None = None) -> int | None:
    """The first special token after a reply."""
    special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    ids = after_reply(tokenizer, template)
    return next((number for number in ids if number in special and number != tokenizer.unk_token_id), None)
