"""One of two processes that train on nine rows, first in a plain DDP loop and then in the Trainer."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from curate_train.data.loaders import Loader

folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
loader = Loader([{"input_ids": [number] + [1] * (1 + number % 4)} for number in range(1, 10)], batch_size=2)
dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)

model = torch.nn.parallel.DistributedDataParallel(AutoModelForCausalLM.from_pretrained(folder / "model"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in loader:
    targets = torch.tensor(batch.num_targets)
    dist.all_reduce(targets)
    (model(**batch).loss * batch.num_targets * dist.get_world_size() / targets).backward()
    optimizer.step()
    optimizer.zero_grad()

seen = []
second = AutoModelForCausalLM.from_pretrained(folder / "model")
second.register_forward_pre_hook(
    lambda _, __, inputs: seen.extend(inputs["input_ids"][inputs["position_ids"] == 0].tolist()), with_kwargs=True
)
quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "save_strategy": "no", "ddp_backend": "gloo"}
settings = {"per_device_train_batch_size": 2, "learning_rate": 0.02, "num_train_epochs": 1, "optim": "sgd"}
args = TrainingArguments(str(folder), **quiet, **settings)
Trainer(second, args, **loader.for_trainer(args)).train()

(folder / f"seen{rank}.json").write_text(json.dumps(seen))
if rank == 0:
    torch.save(model.module.state_dict(), folder / "loop.pt")
    torch.save(second.state_dict(), folder / "trainer.pt")
dist.destroy_process_group()
