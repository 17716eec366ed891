"""Transfer learning that runs the frozen part once for each row, and not once in each epoch."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from curate.errors import InputError, SettingError
from curate.io.parts import DEFAULT_SPLIT
from curate_train.loop.callbacks import Callback, TrainingRun
from curate_train.loop.run import OptimizerFactory
from curate_train.transfer.config import FineTuneConfiguration
from curate_train.transfer.features import Features, featurize, model_key
from curate_train.transfer.freezing import freeze_extractor, is_held, is_paused
from curate_train.transfer.learning import TransferLearning
from curate_train.transfer.order import Extractor, find_extractor, layer_named
from curate_train.transfer.planning import plan_cut
from curate_train.transfer.rows import Rows


class TransferLearningHelper(TransferLearning):
    """Freezes through the layer `frozen_till` when it first sees data, and trains the rest on cached features.

    They stay in `cache_dir`. Without one, they are in a temporary folder for as long as this object lives.
    """

    def __init__(
        self,
        model: nn.Module,
        frozen_till: str,
        config: FineTuneConfiguration | None = None,
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        tokenizer: Any = None,
        callbacks: Sequence[Callback] = (),
        optimizer: OptimizerFactory | None = None,
    ) -> None:
        super().__init__(model, config, tokenizer=tokenizer, callbacks=callbacks, optimizer=optimizer)
        layer_named(model, frozen_till)
        is_folder = isinstance(cache_dir, str | os.PathLike) and cache_dir and "://" not in str(cache_dir)
        if cache_dir is not None and not is_folder:
            raise SettingError(f"TransferLearningHelper: cache_dir must be a local folder, or None, not {cache_dir!r}.")
        self.frozen_till, self._given_dir, self._has_frozen = frozen_till, cache_dir, False

    @cached_property
    def cache_dir(self) -> Path:
        """The folder of the features: the one that was given, or a temporary one."""
        if self._given_dir is not None:
            return Path(self._given_dir).expanduser()
        folder = tempfile.mkdtemp(prefix="curate-features-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)

    def featurize(self, data: Any, split: str = DEFAULT_SPLIT) -> Features:
        """Run the frozen part on each row of `split`, unless the cache has the result."""
        rows = self._open(data, split)
        if rows.is_random():
            raise InputError(
                "The dataset gives other values each time that a row is read, and cached features would be the same "
                "in every epoch. Turn its random augmentation off, or train with TransferLearning."
            )
        extractor = self._extractor(rows)
        with self._inference():
            return featurize(self.model, plan_cut(self.model, extractor, rows), rows, self.config, self.cache_dir)

    def fit_featurized(self, features: Features, eval_features: Features | None = None) -> TrainingRun:
        """Train the layers after the boundary. `train(data)` is `featurize` and this in one."""
        if not isinstance(features, Features) or not isinstance(eval_features, Features | None):
            raise SettingError("fit_featurized takes what featurize gives. To do both at once, call train.")
        return self.train(features, eval_features)

    def _rows(self, data: Any, split: str) -> Features:
        if not isinstance(data, Features):
            return self.featurize(data, split)
        if split != DEFAULT_SPLIT:
            raise SettingError(f"Features have no splits. Use featurize(data, {split!r}).")
        extractor = self._extractor(data.source)
        with self._inference():
            cut = plan_cut(self.model, extractor, data.source)
            if model_key(self.model, cut) == data.model_key and (features := data.under(cut)).match(self.model):
                return features
        raise SettingError(
            "The frozen weights, the boundary, the precision or the rows have changed since these features were made. "
            "Call featurize again."
        )

    def _extractor(self, rows: Rows) -> Extractor:
        model, name = self.model, self.frozen_till
        extractor = find_extractor(model, name, rows.read(np.full(2, rows.lengths.argmin()))[0])
        if {weight for weight in model.parameters() if weight.requires_grad} <= set(extractor.weights):
            raise SettingError(f"Nothing after {name} would train. Choose an earlier layer, or unfreeze a later one.")
        if not self._has_frozen:
            freeze_extractor(model, extractor)
            self._has_frozen = True
        frozen = {*extractor.weights, *extractor.modules}
        thawed = [path for path, weight in model.named_parameters() if weight in frozen and weight.requires_grad]
        thawed += [path for path, module in model.named_modules() if module in frozen and not is_held(module)]
        if thawed:
            raise SettingError(
                f"{thawed[0]} is not frozen and runs before the end of {name}, so the features would change as it "
                "trains. Make a helper with an earlier layer, or train with TransferLearning."
            )
        if not all(map(is_paused, extractor.shared)):
            freeze_extractor(model, extractor)
        return extractor
