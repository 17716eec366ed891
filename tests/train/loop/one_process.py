"""A training script, as `one_process.py FOLDER killed` or as `one_process.py FOLDER RANK`."""

import os
import signal
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

import tiny_alignment
from curate_train.loop import storage
from tiny_llms import counting, llm, sft, weights, with_lora


def with_dropout(folder, model):
    settings = {"batch_size": 2, "gradient_accumulation_steps": 2, "num_epochs": 3, "warmup_steps": 2}
    trainer = sft(model, checkpoint_dir=folder, save_every_n_steps=2, keep_last=2, **settings)
    return trainer.train(counting(14), counting(3, seed=1))


def dropping_model():
    return with_lora(llm(attention_dropout=0.1), lora_dropout=0.2)


def uneven(folder, batch_size, seed=0):
    """Of two ranks, the second has nothing in an epoch's last step, and nothing to evaluate."""
    settings = {"batch_size": batch_size, "num_epochs": 2, "pass_tokens": 16, "adam_epsilon": 1e-4}
    return sft(llm(seed=seed), checkpoint_dir=folder, **settings).train(counting(9), counting(2, seed=1))


def aligned(batch_size):
    """The weights that each trainer ends with. Of two ranks, the second has nothing in the last round."""
    found = {}
    for name in (*tiny_alignment.PREFERENCE, *tiny_alignment.ONLINE):
        own = {"mini_batch_size": 2, "ppo_epochs": 2} if name == "PPO" else {}
        trainer = tiny_alignment.plain_descent(name, llm(), batch_size=batch_size, **own)
        run = trainer.train(tiny_alignment.rows_for(name, 10), tiny_alignment.rows_for(name, 2, seed=1))
        found |= {f"{name}.{key}": weight for key, weight in weights(run.model).items()}
    return found


def die_at(call):
    """A function that lets SIGKILL end this process when it is called for that time."""
    calls = []

    def count(*_):
        calls.append(None)
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)

    return count


def main(folder, role):
    if role == "killed":
        model, (moment, _, call) = dropping_model(), os.environ["KILL_AT"].partition(":")
        count = die_at(int(call or 0))
        if moment == "backward":
            model.model.layers[0].mlp.up_proj.adapters["default"].lora_A.register_hook(count)
        elif moment == "save":
            storage.save_file = lambda *arguments: (save_file(*arguments), count())
        run = with_dropout(folder / "run", model)
    else:
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=int(role), world_size=2)
        run = uneven(folder / "run", batch_size=2, seed=int(role))
        save_file(aligned(batch_size=2), folder / f"aligned{role}.safetensors")
        torch.distributed.destroy_process_group()
    save_file(weights(run.model), folder / f"{role}.safetensors")
    (folder / f"{role}.txt").write_text(str(run.resumed_from))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
