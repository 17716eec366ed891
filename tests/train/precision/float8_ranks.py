"""Runs in FP8 that must end the same on one process and on two, as `float8_ranks.py FOLDER PROCESS`."""

import sys
from pathlib import Path
from unittest import mock

import torch

from curate_train import Callback, FP8ScaleManager
from curate_train.trainers import trainer
from tiny_llms import counting, llm, sft, weights, with_lora


class Scales(Callback):
    """The histories after each step."""

    def __init__(self):
        self.steps = []

    def on_step_end(self, run, record):
        (scales,) = (each for each in run.model.modules() if isinstance(each, FP8ScaleManager))
        self.steps.append(torch.stack([scales._magnitudes(name).history for name in scales.names]))


def outcome(adapted=False, callbacks=(), eval_data=None, **settings):
    """Three steps. The last has one row, so that a second rank has none."""
    model, scales = with_lora(llm()) if adapted else llm(), Scales()
    usual = {"precision": "fp8", "batch_size": 8, "learning_rate": 0.1}
    # FP32 around the products on every machine: BF16's rounding depends on how a step is cut.
    with mock.patch("curate_train.precision.policy.has_bf16", return_value=False):
        sft(model, [scales, *callbacks], torch.optim.SGD, **usual | settings).train(counting(17), eval_data)
    return {"weights": weights(model), "scales": scales.steps[-1]}


if __name__ == "__main__":
    folder, process = Path(sys.argv[1]), int(sys.argv[2])
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=process, world_size=2)
    trainer.reporters = lambda _: []
    cases = [(adapted, mode) for adapted in (False, True) for mode in ("ddp", "fsdp")]
    found = {(adapted, mode): outcome(adapted, batch_size=4, distribution=mode) for adapted, mode in cases}
    torch.save(found, folder / f"{process}.pt")
    torch.distributed.destroy_process_group()
