"""Loaders under torch's DataLoader, DDP and transformers' Trainer."""

import json
import os
import pickle
import subprocess
import sys
from itertools import chain
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from curate import CurateError, Pipeline
from curate_train.data.loaders import LengthBucketingIterator, Loader, WeightedDataMixer
from loaded import epoch_of, numbers, rows

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")


def arguments(path, **settings):
    from transformers import TrainingArguments

    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "save_strategy": "no"}
    return TrainingArguments(str(path), **quiet | {"per_device_train_batch_size": 4, "learning_rate": 0.02} | settings)


def train(model, args, loader, resume=None, **settings):
    """The trainer, and the numbers of the rows that the model trained on."""
    from transformers import Trainer

    seen = []

    def note(module, _, inputs):
        seen.extend(inputs["input_ids"][inputs["position_ids"] == 0].tolist() if module.training else ())

    model.register_forward_pre_hook(note, with_kwargs=True)
    trainer = Trainer(model, args, **loader.for_trainer(args), **settings)
    trainer.train(resume)
    return trainer, seen


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_repeat_no_row_and_keep_the_order(persistent):
    data = Pipeline(rows(45))
    loader, plain = (LengthBucketingIterator(data, [8], 4) for _ in range(2))
    workers = DataLoader(loader, batch_size=None, num_workers=2, collate_fn=numbers, persistent_workers=persistent)
    for epoch in range(2):
        loader.set_epoch(epoch)
        assert list(workers) == list(map(numbers, plain))
    with pytest.raises(CurateError, match="read ahead"):
        loader.state_dict()


def test_a_pickled_loader_goes_on_from_the_same_place():
    loader = LengthBucketingIterator(Pipeline(rows(20)), [8], 4)
    next(iter(loader))
    assert epoch_of(pickle.loads(pickle.dumps(loader))) == epoch_of(loader)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_the_trainer_learns_from_the_loaders_order(workers, tiny_llama, tmp_path):
    def mixer():
        return WeightedDataMixer({"a": (rows(21), 1), "b": (rows(20, 21, 8), 1)}, by="tokens", seed=3, batch_size=4)

    args = arguments(tmp_path, num_train_epochs=3, gradient_accumulation_steps=2, dataloader_num_workers=workers)
    model, held_out = tiny_llama(), rows(8, first=50)
    before = model(**next(iter(Loader(held_out, batch_size=8)))).loss.item()
    trainer, seen = train(model, args, mixer(), eval_dataset=held_out)
    plain = mixer()
    batches = [numbers(batch) for _ in range(4) for batch in plain]
    assert seen == list(chain(*batches[: 3 * len(mixer())]))
    assert trainer.evaluate()["eval_loss"] < before / 2


@pytest.mark.slow
def test_the_trainer_resumes_in_a_later_epoch(tiny_llama, tmp_path):
    args = arguments(tmp_path, num_train_epochs=3, save_strategy="steps", save_steps=7)
    unbroken, seen = train(tiny_llama(), args, Loader(rows(18)))
    resumed, rest = train(tiny_llama(), args, Loader(rows(18)), resume=str(tmp_path / "checkpoint-7"))
    assert rest == seen[18 + 2 * 4 :]
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


def test_trainer_settings_that_would_lose_rows_are_refused(tmp_path):
    with pytest.raises(CurateError, match="split_batches"):
        Loader(rows(3)).for_trainer(arguments(tmp_path, accelerator_config={"split_batches": True}))
    with pytest.raises(CurateError, match="batch_size=2, and the trainer 4"):
        Loader(rows(3), batch_size=2).for_trainer(arguments(tmp_path))


@pytest.mark.slow
def test_two_ranks_in_a_users_loop_and_in_the_trainer(tiny_llama, tmp_path):
    tiny_llama().save_pretrained(tmp_path / "model")
    shared = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    command = [sys.executable, Path(__file__).with_name("one_rank.py"), tmp_path]
    ranks = [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"})
        for rank in "01"
    ]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    data = [{"input_ids": [number] + [1] * (1 + number % 4)} for number in range(1, 10)]
    model = tiny_llama()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in Loader(data, batch_size=4):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(torch.load(tmp_path / "loop.pt"), model.state_dict())
    seen = [json.loads((tmp_path / f"seen{rank}.json").read_text()) for rank in "01"]
    assert sorted(chain(*seen)) == list(range(10))  # 0 is the filler of the rank with no rows left.
    alone, _ = train(tiny_llama(), arguments(tmp_path, num_train_epochs=1, optim="sgd"), Loader(data))
    torch.testing.assert_close(torch.load(tmp_path / "trainer.pt"), alone.model.state_dict())
