"""Rollouts on rows with images: reading them, sampling with them in view, and handing them to the reward."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from torch import nn

from curate.chat.messages import Unusable
from curate.errors import InputError, SchemaError
from curate.schema import user_columns, with_column
from curate.values import to_rows
from curate_train.data.replies import PROMPT, row_origins
from curate_train.rewards.base import RewardFunction, Sample, Score
from curate_train.rollouts.cached import CachedRollouts
from curate_train.rollouts.experience import IMAGES
from curate_train.rollouts.explorer import Explorer, Group
from curate_train.rollouts.interface import Completion, RolloutPrompt, Rollouts, Sampling
from curate_train.vision.images import BadImage, contents, decoded
from curate_train.vision.objective import VisionPolicyGradient
from curate_train.vision.prompts import read_prompt
from curate_train.vision.sight import Sight


class VisionExplorer(Explorer):
    """With no `root`, a row's paths start at the folder of the file that it was read from."""

    _on_long_prompts = "Its images' tokens count too. Raise max_seq_length, set image_splitting=False, or drop the row."

    def __init__(
        self,
        objective: VisionPolicyGradient,
        rollouts: Rollouts,
        reward: RewardFunction,
        max_length: int | None,
        root: Path | None,
    ) -> None:
        if isinstance(rollouts, CachedRollouts):
            rollouts = _Seeing(rollouts, objective.sights[objective.model])
        super().__init__(objective.policy, rollouts, reward, max_length)
        self._objective, self._root = objective, root

    def check(self, schema: pa.Schema) -> None:
        if lacking := [name for name in ("prompt", IMAGES) if name not in schema.names]:
            raise SchemaError(
                f"VlmGRPOTrainer needs the column {lacking[0]!r}, and the columns are: "
                f"{', '.join(user_columns(schema)) or 'none'}. Rename yours with a Map."
            )
        super().check(schema)

    def explore(
        self, micro_batches: Sequence[pa.RecordBatch], sampling: Sampling, entropy: Sequence[int]
    ) -> list[Group]:
        for sight in self._objective.sights.values():
            sight.forget()
        return super().explore(micro_batches, sampling, entropy)

    def _prompts(self, rows: pa.RecordBatch, seeds: Sequence[int], sampling: Sampling) -> list[RolloutPrompt]:
        wanted = to_rows(rows.select([name for name in ("prompt", "tools", IMAGES) if name in rows.schema.names]))
        ids, files = zip(*map(self._read, wanted, row_origins(rows)), strict=True)
        prompts = super()._prompts(with_column(rows, PROMPT, pa.array(ids, pa.list_(pa.int32()))), seeds, sampling)
        return [replace(prompt, images=own) for prompt, own in zip(prompts, files, strict=True)]

    def _read(self, row: dict[str, Any], origin: str) -> tuple[list[int], tuple[bytes, ...]]:
        prompts, folder = self._objective.prompts, self._root or Path(origin.rpartition(":")[0]).parent
        files, processed = [], []
        try:
            messages, images = read_prompt(row.get("prompt"), row.get(IMAGES))
            for image in images:
                files.append(contents(image, folder))
                processed.append(prompts.processed(files[-1]))
            return prompts.ids(messages, row.get("tools"), processed, origin), tuple(files)
        except BadImage as problem:
            raise InputError(f"{origin}: image {len(processed) + 1} {problem}.") from problem
        except Unusable as problem:
            raise InputError(f"{origin}: this row cannot be used: {problem}.") from problem

    def _samples(self, prompt: RolloutPrompt, group: Sequence[Completion]) -> list[dict[str, Any]]:
        pictures = list(map(decoded, prompt.images))
        return [sample | {IMAGES: list(pictures)} for sample in super()._samples(prompt, group)]


class _Seeing:
    def __init__(self, rollouts: CachedRollouts, sight: Sight) -> None:
        self._rollouts, self._sight = rollouts, sight

    def generate(
        self, model: nn.Module, prompts: Sequence[RolloutPrompt], sampling: Sampling
    ) -> list[list[Completion]]:
        plain = [torch.tensor(prompt.ids) for prompt in prompts]
        with self._sight.showing(plain, [prompt.images for prompt in prompts]) as shown:
            seen = [replace(prompt, ids=ids.tolist()) for prompt, ids in zip(prompts, shown, strict=True)]
            return self._rollouts.generate(model, seen, sampling)


class Blind(RewardFunction):
    """A reward that is not given the images."""

    def __init__(self, reward: RewardFunction) -> None:
        self._reward, self.name = reward, reward.name

    def _identity(self) -> object:
        return self._reward._identity()

    def _active(self, policy: nn.Module) -> AbstractContextManager[Any]:
        return self._reward._active(policy)

    def _check(self, columns: Collection[str]) -> None:
        self._reward._check([name for name in columns if name != IMAGES])

    def _scores(self, samples: Sequence[Sample]) -> list[Score]:
        return self._reward._scores([{name: each[name] for name in each if name != IMAGES} for each in samples])
