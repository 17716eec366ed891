"""A small sample for the demo and the example pipelines. A language model wrote all of it; it is not training data.

Rows with a `planted` column are there to be dropped, and it says why. The model labelled those too. In the
crawl, that label is the query of the page's URL.
"""

from pathlib import Path

_FOLDER = Path(__file__).parent

INSTRUCT = _FOLDER / "instruct"  # The Alpaca, Dolly, OpenAI and ShareGPT shapes, each row with a `category`.
WEB = _FOLDER / "web.jsonl"
FINEWEB = _FOLDER / "crawl.warc"
BLOCKLIST = _FOLDER / "blocklist.txt"
FORUM = _FOLDER / "forum.jsonl"  # Also has mojibake, a signature that repeats, and made-up contact details.
BLOCKED_WORDS = _FOLDER / "blocked_words.txt"
PREFERENCE = _FOLDER / "preference.jsonl"
BENCHMARK = _FOLDER / "benchmark.jsonl"
TOKENIZER = _FOLDER / "tokenizer"
