"""Adam8bit on the DTensors of a user's own FSDP2 loop, with one real rank."""

import copy

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from curate import CurateError
from curate_train import Adam8bit
from tiny_llms import assert_identical


@pytest.fixture
def models(tmp_path, monkeypatch):
    """A plain one, and a sharded copy."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(40, 64), nn.Tanh(), nn.Linear(64, 3), nn.Tanh())
    yield plain, fully_shard(copy.deepcopy(plain), mesh=init_device_mesh("cpu", (1,)))
    distributed.destroy_process_group()


def train(model, optimizer, steps):
    for step in steps:
        model(torch.randn(8, 40, generator=torch.Generator().manual_seed(step))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [weight.full_tensor() if hasattr(weight, "placements") else weight for weight in model.parameters()]


@pytest.mark.parametrize("kind", [Adam8bit, torch.optim.AdamW])
def test_shards_train_and_resume_as_plain_weights_do(models, kind):
    before, results = [weight.detach().clone() for weight in models[0].parameters()], []
    for model in models:
        train(model, first := kind(model.parameters()), range(3))
        (second := Adam8bit(model.parameters())).load_state_dict(first.state_dict())
        results.append(train(model, second, range(3, 6)))
    assert_identical(*results)
    assert not any(map(torch.equal, before, results[1]))


def test_the_state_of_another_ranks_shard_is_refused(models):
    train(models[1], optimizer := Adam8bit(models[1].parameters()), [0])
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["offsets"] = (64, 0)
    with pytest.raises(CurateError, match="Each rank must save and load its own"):
        optimizer.load_state_dict(saved)
