"""Continued pretraining: a domain's data with general data mixed in, and a held-out loss for each."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from torch import nn

from curate.errors import InputError, SettingError
from curate.settings import check_number, refuse
from curate_train.adapters.config import PeftConfig
from curate_train.adapters.model import PeftModel
from curate_train.data.catalog import Catalog, Shelf
from curate_train.data.feed import Feed, has_split
from curate_train.data.loaders import LengthBucketingIterator, WeightedDataMixer
from curate_train.loop import ranks
from curate_train.loop.callbacks import Callback, Record, TrainingRun
from curate_train.loop.held_out import HeldOutSets
from curate_train.loop.optimizer import OptimizerFactory
from curate_train.loop.run import Loop
from curate_train.objectives.next_token import NextToken
from curate_train.trainers.domain_mix import DomainMix
from curate_train.trainers.sft import SFTConfig, SFTTrainingPipeline
from curate_train.trainers.trainer import warn_if_moved

log = logging.getLogger("curate")
DEFAULT_RATIO = 0.7
_NAME = "ContinuedPretrainingWorkflow"
_HELD_OUT_BY = {"domain": "eval_data", "general": "general_eval_data"}
# A run's share may miss the ratio by this part of the smaller source's share, without a warning.
_SHARE_TOLERANCE = 0.1


class ContinuedPretrainingWorkflow(SFTTrainingPipeline):
    """Goes on pretraining on a domain's data, with general data mixed in. An epoch is one pass over the domain's.

    It also takes the keywords of `SFTTrainingPipeline`.

    Args:
        model: A causal model of transformers.
        sft_config: The settings.
        general_iterator: The general data: whatever a trainer takes.
        domain_iterator: The domain's data, for `run`. Leave it out to give it to `train`.
        domain_mix_ratio: The domain's share of the tokens.
        peft_config: If given, the attribute `model` is a `PeftModel` around the model.
        general_eval_data: Takes the place of the general data's validation split. False does without it.
    """

    def __init__(
        self,
        model: nn.Module,
        sft_config: SFTConfig | None = None,
        *,
        general_iterator: Any,
        domain_iterator: Any = None,
        domain_mix_ratio: float = DEFAULT_RATIO,
        peft_config: PeftConfig | None = None,
        general_eval_data: Any = None,
        tokenizer: Any = None,
        callbacks: Sequence[Callback] = (),
        optimizer: OptimizerFactory | None = None,
    ) -> None:
        super().__init__(model, sft_config, tokenizer=tokenizer, callbacks=callbacks, optimizer=optimizer)
        self.domain_iterator, self.general_iterator = domain_iterator, general_iterator
        self.domain_mix_ratio, self.general_eval_data = domain_mix_ratio, general_eval_data
        check_number(self, "domain_mix_ratio", high=1)
        if not domain_mix_ratio:
            refuse(self, "domain_mix_ratio", "above 0, or no domain data would be trained on")
        if general_iterator is None:
            refuse(self, "general_iterator", "data, which is evaluated on even with domain_mix_ratio=1")
        if peft_config is not None:
            self.model = PeftModel(model, peft_config)

    def run(self, eval_data: Any = None) -> TrainingRun:
        """Train. `eval_data` takes the place of the domain's validation split, and False turns all evaluation off."""
        return self.train(None, eval_data)

    def train(self, data: Any, eval_data: Any = None) -> TrainingRun:
        """As `run`, for a workflow that has no `domain_iterator`: `data` is the domain's."""
        if data is not None and self.domain_iterator is not None:
            raise SettingError(f"{_NAME} has a domain_iterator, so call run(), and give no other data to train on.")
        domain, ratio = self._domain(data), float(self.domain_mix_ratio)
        if eval_data is False and self.general_eval_data is not None and self.general_eval_data is not False:
            refuse(self, "general_eval_data", "left out when evaluation is off")
        if ratio == 1 and (eval_data is False or self.general_eval_data is False):
            refuse(self, "domain_mix_ratio", "below 1 if the general data is not evaluated on, or it would have no use")
        sources = {"domain": (domain, ratio), "general": (self.general_iterator, 1 - ratio)}
        for source, _ in sources.values():
            if isinstance(source, LengthBucketingIterator):
                raise SettingError(f"{_NAME} would break up a LengthBucketingIterator's batches. Pass what is in it.")
            warn_if_moved(source)
        with closing(self._open(WeightedDataMixer(sources, by="tokens", epoch_of="domain"), training=True)) as feed:
            held_out = {} if eval_data is False else self._held_out(domain, eval_data)
            mix = DomainMix(feed)
            _check_vocabularies(feed, held_out)
            _check_apart(*mix.shelves(), held_out)
            if ranks.is_first():
                _warn_of_plan(mix.totals(self.config.max_steps or mix.total_steps(self.config.num_epochs)), ratio)
            self._admit(feed)
            return self._fit(self._loop(held_out), mix)

    def evaluate(self, data: Any = None, split: str | None = None) -> Record:
        """The figures of one evaluation, on both. `data` takes the place of the domain's validation split.

        `split` names another split of both, but not of `general_eval_data`, which is held out already.
        """
        if data is False:
            raise SettingError(f"{_NAME}.evaluate takes the domain's held-out data, or None. It cannot be False.")
        held_out = self._held_out(self._domain(data), data, split)
        _check_vocabularies(held_out["domain"], held_out)
        return self._loop(held_out).evaluate()

    def _domain(self, data: Any) -> Any:
        if data is None and self.domain_iterator is None:
            raise SettingError(f"{_NAME} needs the domain's data, as domain_iterator.")
        return self.domain_iterator if data is None else data

    def _held_out(self, domain: Any, eval_data: Any, split: str | None = None) -> dict[str, Feed]:
        feeds = {}
        pairs = {"domain": (domain, eval_data), "general": (self.general_iterator, self.general_eval_data)}
        for name, (source, given) in pairs.items():
            if given is None and split is None and not has_split(source, "validation"):
                raise InputError(
                    f"The {name} data has no validation split, so its held-out loss cannot be measured. Put "
                    "StratifiedSplitter in its pipeline (--split in `curate clean`) with a share large enough for a "
                    f"row, give {_HELD_OUT_BY[name]}, or turn evaluation off."
                )
            if given is not False:
                own = split if name == "domain" or given is None else None
                feeds[name] = self._open(source if given is None else given, training=False, split=own)
        return feeds

    def _loop(self, held_out: Mapping[str, Feed]) -> Loop:
        ratio = float(self.domain_mix_ratio)
        weights = {"domain": ratio, "general": 1 - ratio}
        sets = HeldOutSets({name: (feed, weights[name]) for name, feed in held_out.items()}) if held_out else None
        return Loop(_AtRatio(self.model, self.config, ratio), self.config, sets)


class _AtRatio(NextToken):
    """So that a checkpoint of another ratio is refused by that name, and not only by the hash of its order."""

    def __init__(self, model: nn.Module, config: SFTConfig, ratio: float) -> None:
        super().__init__(model, config.max_seq_length, config.pass_tokens)
        self._ratio = ratio

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"domain_mix_ratio": self._ratio}


def _check_vocabularies(first: Feed, held_out: Mapping[str, Feed]) -> None:
    """Each feed has checked its own sources, and a model with no tokenizer checks none."""
    together = Catalog()
    for feed in (first, *held_out.values()):
        for shelf in feed.order.catalog.shelves:
            together.add(shelf.split, shelf.split.name)


def _check_apart(domain: list[Shelf], general: list[Shelf], held_out: Mapping[str, Feed]) -> None:
    """By content, so that a copy of a folder, or a loader around it, is found too."""

    def overlap(some: list[Shelf], others: list[Shelf]) -> bool:
        return not {shelf.split.digest for shelf in some}.isdisjoint(shelf.split.digest for shelf in others)

    if overlap(domain, general):
        raise InputError("The general data is, or includes, the domain data. Give each its own rows.")
    for name, feed in held_out.items():
        if overlap(feed.order.catalog.shelves, domain + general):
            raise InputError(
                f"The rows for the held-out {name} loss are also trained on. Give other rows as {_HELD_OUT_BY[name]}."
            )


def _warn_of_plan(totals: Record, ratio: float) -> None:
    if (passes := totals.get("general_passes", 0)) > 1:
        log.warning(
            f"The general data repeats: this run goes through it {passes:.2f} times. To see each row once, give more "
            "of it or raise domain_mix_ratio."
        )
    if abs(totals["domain_share"] - ratio) > _SHARE_TOLERANCE * min(ratio, 1 - ratio):
        log.warning(
            f"{totals['domain_share']:.1%} of this run's tokens are the domain's, and not {ratio:.1%}: it has too few "
            "rows for their lengths. Pack both sources to a shorter length, or train for longer."
        )
