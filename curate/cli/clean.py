"""`curate clean`: the flags for the common job, and the check that each one given has an effect."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

import click
from click.core import ParameterSource

from curate.cli.execution import COUNT, Execution, execution_options
from curate.cli.recipe import FILTERS, Recipe
from curate.errors import CurateError

_FORMATS = "jsonl, json, parquet, arrow, csv, tsv, xlsx, text, html, warc or hub"
_NATURAL = click.IntRange(min=0)
_SHARE = click.FloatRange(0, 1, min_open=True)
# The library's messages name its arguments. These are their flags here.
_FLAGS = {
    r"\bformat=": "--format",
    r"\bdelimiter=": "--delimiter",
    r"\bquote=None": "--no-quotes",
    r"\bheader=True": "--header",
    r"\bheader=False": "--no-header",
    r"\bunit=": "--unit",
    r"\bskip_rows=": "--skip-rows",
    r"\bsheet=": "--sheet",
    r"\bencoding=": "--encoding",
    r"\bkeep_html=": "--keep-html",
    r"\bsplit=": "--input-split",
    r"\bconfig=": "--hub-config",
    r"\bmatch_columns=": "--text-column",
    r"\bcolumns=\[|read: columns=": "--columns",
    r"\bcolumns=\{": "--map prompt=question --map completion=answer (or, for documents, --text-column)",
    r"\bcolumns=,": "--text-column",
    r"\bchat_template=": "--chat-template",
    r"\bmin_tokens\b": "--min-words",
    r"\bmax_tokens\b": "--max-words",
    r"\buse LengthBucketer": "--buckets in place of --pack",
}


class _Listed(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """Values with commas between them."""

    name = "list"

    def __init__(self, item: click.ParamType) -> None:  # type: ignore[type-arg, unused-ignore]
        self._item = item

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[Any, ...]:
        return tuple(self._item.convert(part.strip(), param, ctx) for part in value.split(","))


@click.command()
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@execution_options
@click.option("--format", metavar="NAME", help=f"{_FORMATS}.  [default: by file name]")
@click.option("--on-error", type=click.Choice(["raise", "skip"]), help="skip drops unreadable lines.  [default: raise]")
@click.option("--encoding", metavar="NAME", help="Of the text, such as cp1251.  [default: by the content]")
@click.option("--delimiter", metavar="CHAR", help=r"What separates CSV cells; \t for a tab.")
@click.option("--no-quotes", is_flag=True, help="Quotes in CSV cells are ordinary characters.")
@click.option("--columns", type=_Listed(click.STRING), metavar="A,B", help="Names for the columns of a table.")
@click.option("--header/--no-header", default=None, help="Whether a table's first row is a header.")
@click.option("--skip-rows", type=_NATURAL, metavar="N", help="Lines before a table.  [default: those that are titles]")
@click.option("--sheet", metavar="NAME", help="Which sheet of a workbook, if several hold data.")
@click.option("--keep-html", is_flag=True, help="Read web pages as their markup, not their visible text.")
@click.option("--input-split", type=_Listed(click.STRING), metavar="A,B", help="Of an output folder or a Hub data set.")
@click.option("--hub-config", metavar="NAME", help="Which configuration of a Hub data set.")
@click.option("--unit", metavar="NAME", help="A text file's rows: line, paragraph or file.  [default: line]")
@click.option("--chat/--no-chat", default=None, help="Format rows as chats or preferences.  [default: by the columns]")
@click.option("--map", "mapping", multiple=True, metavar="OURS=YOURS", help="A chat column, as in prompt=question.")
@click.option("--system-prompt", metavar="TEXT", help="Open the chats that have no system prompt with this one.")
@click.option("--text-column", metavar="NAME", help="The column that holds each document.  [default: text]")
@click.option("--block-domains", multiple=True, metavar="FILE", help="Drop rows with a url in this list. Repeatable.")
@click.option("--extract", is_flag=True, help="Keep only the main content of web pages. Needs the extra `extract`.")
@click.option("--repair", is_flag=True, help="Undo mojibake, and normalise Unicode to NFC.")
@click.option("--language", type=_Listed(click.STRING), metavar="A,B", help="Keep only these languages, as in en,de.")
@click.option("--block-words", multiple=True, metavar="FILE", help="Drop rows with a word in this list. Repeatable.")
@click.option(
    "--filter",
    "filters",
    type=_Listed(click.Choice([*FILTERS, "none"])),
    multiple=True,
    metavar="A,B",
    help=f"Filters, in order, from: {', '.join(FILTERS)}; or none.  [default: quality]",
)
@click.option("--min-words", type=_NATURAL, metavar="N", help="For the quality filter.  [default: 50; 8 for chats]")
@click.option("--max-words", type=COUNT, metavar="N", help="For the quality filter.  [default: 8192]")
@click.option("--remove-html", is_flag=True, help="Have the quality filter strip markup first.")
@click.option("--dedup", type=click.Choice(["near", "exact", "none"]), help="near includes exact.  [default: near]")
@click.option("--threshold", type=float, metavar="X", help="The similarity of near-duplicates.  [default: 0.85]")
@click.option("--against", multiple=True, metavar="INDEX", help="Drop the twins of a saved index's rows. Repeatable.")
@click.option("--save-index", metavar="INDEX", help="Save an index to this folder, for a later run's --against.")
@click.option("--index-rows", type=click.Choice(["kept", "all"]), help="all for a held-out set.  [default: kept]")
@click.option("--decontaminate", multiple=True, metavar="PATH", help="Drop rows that leak this benchmark. Repeatable.")
@click.option("--boilerplate", type=click.IntRange(min=2), metavar="N", help="Remove lines that N or more rows have.")
@click.option("--toxicity", type=_SHARE, metavar="X", help="Drop rows at least this likely to be toxic, such as 0.5.")
@click.option("--toxicity-model", metavar="MODEL", help="With a label named toxic.  [default: unitary/toxic-bert]")
@click.option("--semantic-dedup", type=_SHARE, metavar="X", help="Drop rewordings from this cosine up, such as 0.95.")
@click.option("--semantic-decontaminate", is_flag=True, help="Also drop paraphrases of the benchmarks' items.")
@click.option("--embedding-model", metavar="MODEL", help="For the semantic flags.  [default: all-MiniLM-L6-v2]")
@click.option("--split", type=_Listed(click.FLOAT), metavar="T,V,T", help="Train, validation and test: 0.8,0.1,0.1.")
@click.option("--stratify-by", multiple=True, metavar="COLUMN", help="Keep this column's shares in every split.")
@click.option("--group-by", multiple=True, metavar="COLUMN", help="Keep rows that agree here in one split.")
@click.option("--seed", type=_NATURAL, metavar="N", help="For the split, sample and shuffle.  [default: 42]")
@click.option("--pii", type=click.Choice(["mask", "replace", "drop"]), help="What to do with personal data and keys.")
@click.option("--tokenizer", metavar="MODEL", help="Tokenise for this model: a hub name or a folder.")
@click.option("--chat-template", metavar="NAME", help="A family, such as chatml, or a model.  [default: the model's]")
@click.option("--max-length", type=COUNT, metavar="N", help="Drop rows of more tokens than this.")
@click.option("--truncate", is_flag=True, help="Cut short, instead of dropping, what is too long for the row or pack.")
@click.option("--sample-rows", type=COUNT, metavar="N", help="Keep at most N rows of train, at random.")
@click.option("--sample-tokens", type=COUNT, metavar="N", help="Keep at most N tokens of train, in random rows.")
@click.option("--shuffle", is_flag=True, help="Put the rows, and then the packs, in a random order.")
@click.option("--pack", type=COUNT, metavar="N", help="Pack rows into sequences of up to N tokens.")
@click.option("--buckets", type=_Listed(COUNT), metavar="A,B", help="Add a length bucket, given boundaries in tokens.")
@click.pass_context
def clean(context: click.Context, /, **flags: Any) -> None:
    """Clean files, globs or folders, with no code.

    With no flags but --out, this formats chats, filters by quality, and removes exact and near duplicates.
    """
    execution = Execution(**{field.name: flags.pop(field.name) for field in fields(Execution)})
    given = {name for name in flags if context.get_parameter_source(name) is not ParameterSource.DEFAULT}
    flags["filters"] = tuple(name for names in flags["filters"] for name in names)
    recipe = Recipe(**{name: flags[name] for name in given})
    _check(recipe, given)
    try:
        summary = execution.execute(recipe.pipeline(execution.out))
    except CurateError as error:
        if hints := [flag for argument, flag in _FLAGS.items() if re.search(argument, str(error))]:
            raise CurateError(f"{error}\nOn the command line: {', '.join(hints)}.") from error
        raise
    if summary is not None and summary.rows_kept and recipe.split:
        _warn_of_empty_splits(recipe.split, summary.splits)


def _warn_of_empty_splits(shares: Sequence[float], written: Mapping[str, int]) -> None:
    for name, share in zip(("train", "validation", "test"), shares, strict=True):
        if share and not written.get(name):
            click.echo(
                f"No row came to the {name} split. Give it more than {share:g} in --split, or add rows.", err=True
            )


def _check(recipe: Recipe, given: set[str]) -> None:
    needs = [
        ("min_words max_words remove_html", "quality" in recipe.filters, "the filter named quality"),
        ("threshold", recipe.dedup == "near", "--dedup near"),
        ("against save_index", recipe.dedup != "none", "--dedup near or exact"),
        ("index_rows", recipe.save_index is not None, "--save-index"),
        ("toxicity_model", recipe.toxicity, "--toxicity"),
        ("semantic_decontaminate", recipe.decontaminate, "--decontaminate"),
        ("embedding_model", given & {"semantic_dedup", "semantic_decontaminate"}, "one of the --semantic flags"),
        ("stratify_by group_by", recipe.split, "--split"),
        ("seed", given & {"split", "sample_rows", "sample_tokens", "shuffle"}, "--split, --shuffle or a --sample flag"),
        ("chat_template max_length sample_tokens pack buckets", recipe.tokenizer is not None, "--tokenizer"),
        ("truncate", recipe.max_length or recipe.pack, "--max-length or --pack"),
    ]
    for names, met, requirement in needs:
        if not met and (idle := [name for name in names.split() if name in given]):
            raise click.UsageError(f"--{idle[0].replace('_', '-')} has no effect without {requirement}.")
    for_chats = given & {"mapping", "system_prompt"} or recipe.chat
    if for_chats and (recipe.chat is False or recipe.text_column is not None):
        raise click.UsageError("--chat, --map and --system-prompt are for chats; --no-chat and --text-column are not.")
    if "none" in recipe.filters and len(recipe.filters) > 1:
        raise click.UsageError("--filter none cannot go with other filters.")
    if recipe.pack and recipe.buckets:
        raise click.UsageError("Pass --pack or --buckets, not both: packs are all of about one length.")
    if recipe.sample_rows and recipe.sample_tokens:
        raise click.UsageError("Pass --sample-rows or --sample-tokens, not both.")
    if recipe.extract and recipe.keep_html:
        raise click.UsageError("Pass --extract or --keep-html, not both: --extract reads the markup, and removes it.")
    if recipe.split and len(recipe.split) != 3:
        raise click.UsageError("--split takes three shares, for train, validation and test, as in 0.9,0.1,0.")
    if any("=" not in pair for pair in recipe.mapping):
        raise click.UsageError("--map takes OURS=YOURS, as in --map prompt=question --map completion=answer.")
    if len({pair.partition("=")[0] for pair in recipe.mapping}) < len(recipe.mapping):
        raise click.UsageError("--map gives one name two columns.")
