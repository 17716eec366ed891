"""Prompts to a teacher's replies, filtered, deduplicated, split and tokenised for a student.

    curate run pipelines/generate.py --out out/replies --input "prompts/*.jsonl" \\
        --set teacher=HuggingFaceTB/SmolLM2-360M-Instruct --set tokenizer=HuggingFaceTB/SmolLM2-135M-Instruct

For a teacher on a server, add --set url=https://HOST/v1 --set key_env=MY_API_KEY. The defaults are the bundled sample
and its toy tokenizer, and a small teacher that is downloaded.
"""

from collections.abc import Sequence
from pathlib import Path

from curate import (
    Endpoint,
    Generate,
    InstructionDataFormatter,
    Pipeline,
    StratifiedSplitter,
    TextDeduplicator,
    TextQualityFilter,
    Tokenize,
    read,
    sample,
)


def build(
    inputs: Sequence[str | Path] = (sample.INSTRUCT / "dolly.jsonl",),
    teacher: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    url: str | None = None,
    key_env: str | None = None,
    tokenizer: str | Path = sample.TOKENIZER,
    max_new_tokens: int = 256,
) -> Pipeline:
    model = teacher if url is None and key_env is None else Endpoint(url or "", teacher, key_env=key_env)
    return Pipeline(
        read(inputs),
        [
            InstructionDataFormatter(),
            # A reply that was cut off would teach the student to stop in mid-sentence.
            Generate(model, max_new_tokens=max_new_tokens, on_truncation="drop"),
            TextQualityFilter(min_tokens=8),
            TextDeduplicator(threshold=0.85),
            StratifiedSplitter(train=0.9, validation=0.1, test=0),
            Tokenize(tokenizer),
        ],
    )
