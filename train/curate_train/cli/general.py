"""What `pretrain` has beside the other commands: the flags for the general data, and the mix in the summary."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from curate.settings import refuse
from curate_train.cli.data import check_exists, check_kind
from curate_train.loop.callbacks import Record
from curate_train.trainers.pretraining import DEFAULT_RATIO


@dataclass(frozen=True, kw_only=True)
class GeneralFlags:
    """The data that is mixed in with the domain's, which is --data.

    Args:
        general_data: A pipeline's output folder, with text like that on which the model was pretrained.
        domain_mix_ratio: The domain's share of the tokens. With 1, the general data is only evaluated on.
        general_eval_data: Another folder to measure forgetting on. By default the general data's validation split.
        evaluate_general: Whether to measure it at all.
    """

    general_data: str
    domain_mix_ratio: float = DEFAULT_RATIO
    general_eval_data: str | None = None
    evaluate_general: bool = True

    def __post_init__(self) -> None:
        for name in ("general_data", "general_eval_data"):
            if getattr(self, name) == "":
                refuse(self, name, "a name")
        if self.general_eval_data is not None and not self.evaluate_general:
            refuse(self, "evaluate_general", "true when general_eval_data is given")

    def keywords(self, load: object) -> dict[str, Any]:
        check_exists(self.general_data, self.general_eval_data)
        check_kind("pretrain", self.general_data, self.general_eval_data)
        return {
            "general_iterator": self.general_data,
            "domain_mix_ratio": self.domain_mix_ratio,
            "general_eval_data": self.evaluate_general and self.general_eval_data,
        }


def describe_mix(history: Sequence[Record]) -> list[str]:
    """No lines for a run of another kind."""
    if not history or "domain_share" not in (last := history[-1]):
        return []
    domain, general = (sum(record[f"tokens_{name}"] for record in history) for name in ("domain", "general"))
    passes = f", which is {last['general_passes']:.3g} of a pass over that data" if general else ""
    if last.get("general_passes", 0) > 1:
        passes = f", which is {last['general_passes']:.2f} passes over that data"
    return [f"Tokens: {domain:,} of the domain ({last['domain_share']:.1%}) and {general:,} general{passes}."]
