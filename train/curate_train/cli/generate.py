"""`curate-train generate`: replies or preference pairs from a teacher."""

import json
from typing import TYPE_CHECKING, Any

import click

from curate.cli.execution import Execution, execution_options

if TYPE_CHECKING:
    from curate import Stage
    from curate.io.source import Source

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_ENDPOINT = ("key_env", "concurrency", "timeout", "retries", "on_failure", "extra")


def _json(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except ValueError as error:
        raise click.BadParameter(f"it is not JSON: {error}") from None


@click.command()
@click.option("--input", "inputs", multiple=True, required=True, metavar="PATH", help="A file, glob or folder.")
@click.option("--model", required=True, help="A hub name or a folder; with --url, the server's name for the model.")
@click.option("--column", help="The column that holds the prompt.  [default: by the rows' shape]")
@click.option("--n", type=int, help="Replies to each prompt.  [default: 1]")
@click.option("--keep", metavar="all|best|pair", help="Each reply, the best, or the best and worst.  [default: all]")
@click.option("--reward.model", "reward_model", metavar="NAME", help="Score with this reward model, or run's --out.")
@click.option("--reward.function", "reward_function", metavar="FILE.py:NAME", help="Score with it. The file is run.")
@click.option("--reward.answer", "reward_answer", metavar="COLUMN", help="Score 1 if the final number equals it.")
@click.option("--min-margin", type=float, help="The least difference of a pair's scores.")
@click.option("--max-new-tokens", type=int, help="The longest reply.  [default: 512]")
@click.option("--on-truncation", metavar="mark|drop", help="For a reply that is cut off.  [default: mark]")
@click.option("--temperature", type=float, help="0 always takes the likeliest token.  [default: 0.7]")
@click.option("--top-p", type=float, help="Sample from this much of the probability.  [default: 1]")
@click.option("--seed", type=int, help="Another gives other replies.  [default: 0]")
@click.option("--url", help="An OpenAI-compatible server, up to and including /v1.")
@click.option("--key-env", metavar="NAME", help="The environment variable that holds the server's key.")
@click.option("--concurrency", type=int, help="Requests in flight, over all workers.  [default: 8]")
@click.option("--timeout", type=float, help="Seconds for one request.  [default: 300]")
@click.option("--retries", type=int, help="Further tries of a request.  [default: 6]")
@click.option("--on-failure", metavar="stop|drop", help="When all tries of a row fail.  [default: stop]")
@click.option("--extra", metavar="JSON", callback=_json, help="More fields for each request.")
@click.option("--chat-template", help="For a local model: Jinja text, a family or another model's name.")
@click.option("--device", help="For a local model: auto, cpu, cuda or cuda:N.")
@click.option("--dtype", type=click.Choice(list(_DTYPES)), help="For a local model.")
@click.option("--batch-tokens", type=int, help="For a local model: tokens of prompts and replies in a batch.")
@click.option("--tokenizer", metavar="NAME", help="Also tokenise the rows for this student, ready to train on.")
@execution_options
def generate(inputs: tuple[str, ...], model: str, url: str | None, tokenizer: str | None, **flags: Any) -> None:
    """Have a teacher write replies, or preference pairs by best-of-n.

    Each reply is stored as it comes, so the same command (without --fresh) continues after any stop, and pays for
    none twice.
    """
    from curate import Endpoint, Generate, Pipeline, Tokenize, read

    execution = Execution(**{name: flags.pop(name) for name in Execution.__dataclass_fields__})
    flags["dtype"] = _DTYPES.get(flags["dtype"])
    given = {name: value for name, value in flags.items() if value is not None}
    remote = {name: given.pop(name) for name in _ENDPOINT if name in given}
    if remote and url is None:
        raise click.UsageError(f"--{next(iter(remote)).replace('_', '-')} has no effect without --url.")
    teacher = model if url is None else Endpoint(url, model, **remote)
    rewards = {name.removeprefix("reward_"): given.pop(name) for name in list(given) if name.startswith("reward_")}
    if rewards:
        from curate_train.cli.judges import RewardFlags
        from curate_train.models.scoring import load_reward_model

        given["scorer"] = RewardFlags(**rewards).keywords(load_reward_model)["reward"]
    source = read(list(inputs))
    stages = [*_formatting(source, given.get("column"), execution.out), Generate(teacher, **given)]
    execution.execute(Pipeline(source, stages if tokenizer is None else [*stages, Tokenize(tokenizer)]))


def _formatting(source: "Source", column: str | None, out: str | None) -> "list[Stage]":
    """Not for `messages`, nor for requests with no reply yet: the formatter would drop them, or their context."""
    from curate import InstructionDataFormatter
    from curate.chat.names import CONTENT, CONTEXT, REPLY, SOURCE_COLUMNS, SYSTEM, clean
    from curate.generation.requests import PROMPT_COLUMNS
    from curate.io.destination import Destination

    first = next(source.head(None if out is None else Destination(out).location), None)
    names = set() if first is None else set(first.schema.names)
    if first is None or column is not None or "messages" in names or CONTENT.isdisjoint(map(clean, names)):
        return []
    blank = {name for name in REPLY if name in names and not any(first.column(name).to_pylist())}
    beside = {*CONTEXT, "history", *blank}
    read_as_is = {*PROMPT_COLUMNS, *beside, *SYSTEM, "tools", "label"}
    has_others = any(clean(name) in SOURCE_COLUMNS for name in names - read_as_is)
    # A prompt alone may be a tree, a transcript or JSON text, which only the formatter reads.
    is_alone = "prompt" in names and names.isdisjoint(beside)
    return [InstructionDataFormatter()] if has_others or is_alone else []
