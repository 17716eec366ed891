"""`curate demo`: four `curate clean` jobs on the bundled sample, which use all of its stages that need no extra."""

import os
import shlex

import click

from curate import sample
from curate.cli.clean import clean
from curate.cli.execution import FOLDER

# Title, input, folder within the output, and flags.
_JOBS = (
    (
        "Web pages",
        sample.WEB,
        "web",
        "--filter quality,gopher-quality,gopher-repetition,c4,fineweb --remove-html --pack 512",
    ),
    (
        "Forum posts",
        sample.FORUM,
        "forum",
        "--block-domains {domains} --repair --language en --block-words {words} --min-words 8 --boilerplate 3 "
        "--pii mask --sample-rows 7 --shuffle",
    ),
    ("Preference pairs", sample.PREFERENCE, "preference", "--buckets 64,128,256"),
    ("Instruction data", sample.INSTRUCT, "", "--split 0.8,0.1,0.1 --stratify-by category --pack 512"),
)


@click.command()
@click.option("--out", type=FOLDER, required=True, metavar="DIR", help="The output folder.")
@click.pass_context
def demo(context: click.Context, out: str) -> None:
    """Run the main stages on a small bundled sample, offline.

    Instruction data goes to DIR, web pages to DIR/web, forum posts to DIR/forum and preference pairs to
    DIR/preference.
    """
    if not out:
        raise click.UsageError("Say where to write with --out DIR.")
    folder = str(sample.WEB.parent)
    click.echo(
        f"The sample is model-written, with duplicates, junk and leaks planted in it.\n\nSAMPLE={shlex.quote(folder)}"
    )
    for title, source, name, flags in _JOBS:
        arguments = [str(source), "--out", os.path.join(out, name) if name else out]  # noqa: PTH118
        arguments += ["--decontaminate", str(sample.BENCHMARK), "--tokenizer", str(sample.TOKENIZER)]
        arguments += [word.format(domains=sample.BLOCKLIST, words=sample.BLOCKED_WORDS) for word in flags.split()]
        shown = (
            f'"$SAMPLE"{word.removeprefix(folder)}' if word.startswith(folder + os.sep) else shlex.quote(word)
            for word in arguments
        )
        click.echo(f"\n# {title}\ncurate clean {' '.join(shown)}\n")
        with clean.make_context("clean", arguments, context.parent) as job:
            clean.invoke(job)
    click.echo(f"\nOpen {os.path.join(out, 'report.html')} to see what was dropped, and why.")  # noqa: PTH118
