"""The callbacks that a config asks for."""

from curate_train.loop.callbacks import Callback
from curate_train.loop.config import LoopConfig
from curate_train.reporting.jsonl import MetricsFile


def reporters(config: LoopConfig) -> list[Callback]:
    return [MetricsFile(config.logs)] if config.logs else []
