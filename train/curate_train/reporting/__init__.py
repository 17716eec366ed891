"""The callbacks that a config asks for."""

from curate_train.loop.callbacks import Callback
from curate_train.loop.config import LoopConfig
from curate_train.reporting.events import TensorBoardEvents
from curate_train.reporting.jsonl import MetricsFile
from curate_train.reporting.plot import CurvesFile
from curate_train.reporting.progress import progress_display


def reporters(config: LoopConfig) -> list[Callback]:
    chosen: list[Callback] = []
    if config.logs:
        chosen += [MetricsFile(config.logs), CurvesFile(config.logs)]
        if config.tensorboard:
            chosen.append(TensorBoardEvents(config.logs))
    if config.progress:
        chosen.append(progress_display())
    return chosen
