"""The commands and their flags. Each imports what does its work only when it runs."""

from typing import NamedTuple

import click


class Training(NamedTuple):
    """`trainer` is a name in curate_train. Its config class gives flags, and so does each of its `keywords`."""

    trainer: str
    summary: str
    keywords: tuple[str, ...] = ()


_ANCHORED, _ONLINE = ("reference",), ("reference", "reward")
TRAINERS = {
    "sft": Training("SFTTrainingPipeline", "Fine-tune a model on tokenised conversations or documents."),
    "pretrain": Training(
        "ContinuedPretrainingWorkflow",
        "Go on pretraining on a domain's data, with general data mixed in.",
        ("general",),
    ),
    "distill": Training("DistillationTrainer", "Learn from a teacher, or from its stored targets.", ("teacher",)),
    "dpo": Training("DPOTrainer", "Learn from preference pairs.", _ANCHORED),
    "kto": Training("KTOTrainer", "Learn from single replies that are labelled good or bad.", _ANCHORED),
    "orpo": Training("ORPOTrainer", "Fine-tune and learn from preference pairs at once."),
    "simpo": Training("SimPOTrainer", "Learn from preference pairs, with no reference."),
    "reward-model": Training("RewardModelTrainer", "Make a reward model from preference pairs."),
    "grpo": Training("GRPOTrainer", "Learn from rewards, on a group of completions of each prompt.", _ONLINE),
    "dr-grpo": Training("DrGRPOTrainer", "GRPO without its biases of length and difficulty.", _ONLINE),
    "dapo": Training("DAPOTrainer", "GRPO with dynamic sampling and a wider upper clip.", _ONLINE),
    "gspo": Training("GSPOTrainer", "GRPO that clips whole completions.", _ONLINE),
    "ppo": Training("PPOTrainer", "Learn from rewards, with a critic.", (*_ONLINE, "value_model")),
    "vlm-grpo": Training("VlmGRPOTrainer", "GRPO on prompts with images.", (*_ONLINE, "text_reward")),
    "attribute-predictor": Training("AttributePredictorTrainer", "Learn to score replies, for SteerLM."),
}


def trainer_command(name: str) -> click.Command:
    @click.command(
        name, help=TRAINERS[name].summary, add_help_option=False, context_settings={"ignore_unknown_options": True}
    )
    @click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
    def command(arguments: tuple[str, ...]) -> None:
        from curate_train.cli.train import run_command

        run_command(name, TRAINERS[name], list(arguments))

    return command


@click.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def compare(arguments: tuple[str, ...]) -> None:
    """Find which of two output folders trains a model better, on equal tokens."""
    from curate_train.cli.compare import run_compare

    run_compare(compare.help or "", arguments)


@click.command(context_settings={"show_default": True})
@click.option("--model", required=True, help="A hub name, a model's or an adapter's folder, or the --out of a run.")
@click.option("--prompt", help="Answer this, and end.")
@click.option("--system-prompt", "system", metavar="TEXT", help="Opens the conversation.")
@click.option("--attribute", "attributes", multiple=True, metavar="NAME=LEVEL", help="For SteerLM. It may be repeated.")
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
