"""The commands and their flags. Each imports what does its work only when it runs."""

import click

# A command's trainer, by its name in curate_train, and its summary. The flags come from the trainer's config class.
TRAINERS = {"sft": ("SFTTrainingPipeline", "Fine-tune a model on tokenised conversations or documents.")}


def trainer_command(name: str) -> click.Command:
    @click.command(
        name, help=TRAINERS[name][1], add_help_option=False, context_settings={"ignore_unknown_options": True}
    )
    @click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
    def command(arguments: tuple[str, ...]) -> None:
        from curate_train.cli.train import run_command

        run_command(name, *TRAINERS[name], list(arguments))

    return command


@click.command(context_settings={"show_default": True})
@click.option("--model", required=True, help="A hub name, a model's or an adapter's folder, or the --out of a run.")
@click.option("--prompt", help="Answer this, and end.")
@click.option("--system", help="The system prompt.")
@click.option("--temperature", default=0.7, help="0 always takes the likeliest token.")
@click.option("--max-new-tokens", default=256, help="The longest reply.")
@click.option("--seed", type=int, help="Makes the replies the same each time.")
@click.option("--device", default="auto", help="auto, cpu, cuda or cuda:N.")
def chat(model: str, prompt: str | None, **settings: object) -> None:
    """Talk to a model.

    Each line is one message. /reset forgets the conversation, Ctrl-C breaks off a reply, and Ctrl-D ends.
    """
    from curate_train.cli.chat import ChatSettings, run_chat

    run_chat(model, prompt, ChatSettings(**settings))  # type: ignore[arg-type]


@click.command(context_settings={"show_default": True})
@click.option("--data", required=True, metavar="DIR", help="The output folder of `curate demo`.")
@click.option("--out", default="runs/demo", metavar="DIR", help="Where the model and its curves go.")
def demo(data: str, out: str) -> None:
    """Train a tiny model on the output of `curate demo`, offline."""
    from curate_train.cli.demo import run_demo

    run_demo(data, out)
