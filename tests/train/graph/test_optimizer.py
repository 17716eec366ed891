import copy
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from curate.errors import SettingError
from curate_train import GraphOptimizer, PeftModel, QLoraConfig
from tiny_llms import VOCAB, assert_identical, disturbed, gradients, llm, weights

Outputs = namedtuple("Outputs", "unused output loss")


class Branching(nn.Module):
    def __init__(self, between=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Dropout(0.0), nn.Tanh())
        self.head, self.side, self.between = nn.Linear(16, 1), nn.Linear(16, 64), between

    def forward(self, x, labels):
        output = self.head(self.between(hidden := self.body(x)))
        return Outputs(nn.functional.dropout(self.side(hidden), 0.5).double(), output, mse_loss(output, labels))


def batch(rows):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(rows))
    return {"x": x, "labels": x.sum(1, keepdim=True)}


def flops(model, inputs):
    with FlopCounterMode(display=False) as counter:
        model(**inputs)
    return counter.get_total_flops()


def test_dead_code_goes_and_the_model_trains_as_it_would_have():
    def train(module):
        optimizer, losses = torch.optim.SGD(module.parameters(), lr=0.1), []
        for rows in range(8, 40):
            torch.manual_seed(rows)
            output = module(**batch(rows))
            losses.append(loss := output["loss"] if isinstance(output, dict) else output.loss)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return losses

    model, twin = Branching(), Branching()
    state = torch.get_rng_state()
    optimized = GraphOptimizer.optimize(model, "output", "loss", inputs=batch(5))
    assert_identical((weights(model), torch.get_rng_state()), (weights(twin), state))
    assert optimized.graph_for(**batch(5)).code.count("aten.dropout") == 1
    losses = train(optimized)
    assert_identical(losses, train(twin))
    assert_identical(weights(model), weights(twin))
    assert losses[-1] < losses[0] / 5

    # It follows the mode, though it was made in another.
    with torch.no_grad():
        found = optimized.eval()(**batch(1))
    assert list(found) == ["output", "loss"]
    assert_identical(found["output"], twin.eval()(**batch(1)).output)
    assert flops(twin, batch(1)) - flops(optimized, batch(1)) == 2 * 16 * 64


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [lambda: llm(tie_word_embeddings=True), lambda: disturbed(PeftModel(llm(), QLoraConfig()))]
)
def test_a_language_model_at_other_sizes(make):
    model, ids = make(), torch.randint(VOCAB, (4, 9), generator=torch.Generator().manual_seed(0))
    example = {"input_ids": (first := ids[:2, :5]), "labels": first, "use_cache": False}
    optimized = GraphOptimizer.optimize(model, "logits", "loss", inputs=example)
    inputs = {"labels": ids.flip(0), "input_ids": ids, "use_cache": False}
    ours, theirs = optimized(**inputs), model(**inputs)
    assert_close(ours["logits"], theirs.logits)
    assert_close(gradients(model, ours["loss"]), gradients(model, theirs.loss))
    with pytest.raises(SettingError, match="only if it is given labels"):
        optimized(input_ids=ids, use_cache=False)
    if isinstance(model, PeftModel):
        inferring = GraphOptimizer.optimize(model, "logits", inputs=example, loss=None)
        with model.disable_adapters():
            assert_close(inferring(**inputs)["logits"], model(**inputs).logits)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.act, self.temperature, self.calls = nn.Linear(4, 1), nn.Tanh(), 1.0, 0

    def forward(self, x, labels):
        self.calls += 1
        gap = self.act(self.layer(x)) / self.temperature - labels
        return {"loss": gap.square().sum() if len(x) < 8 else gap.abs().sum()}


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "temperature", 2.0),
        lambda model: setattr(model.act, "__class__", nn.Sigmoid),
        lambda model: setattr(model.act, "forward", torch.sin),
        lambda model: model.layer.register_forward_hook(lambda _, __, output: -output),
    ],
)
def test_it_follows_a_change_of_the_model(change):
    optimized = GraphOptimizer.optimize(model := Tempered(), "loss", inputs=batch(5))
    change(model)
    found = optimized(**batch(5))
    assert optimized.graph_for(**batch(5)) is optimized.graph_for(**batch(5))
    assert_close(found, model(**batch(5)))


def test_a_branch_on_a_size_gets_its_own_graph():
    optimized = GraphOptimizer.optimize(model := Tempered(), "loss", inputs=batch(5))
    for rows in (9, 5):
        assert_close(optimized(**batch(rows)), copy.deepcopy(model)(**batch(rows)))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, upstream):
        return -upstream


def cut_off(module):
    next(node for node in module.graph.nodes if "tanh" in node.name).target = torch.ops.aten.detach.default


@pytest.mark.parametrize(
    ("model", "outputs", "settings", "message"),
    [
        (Branching, ["output"], {}, "removed as dead code"),
        (Branching, [], {}, "name the outputs"),
        (Branching, ["logits", "loss"], {}, "no output 'logits'"),
        (Branching, ["output"], {"loss": "output"}, "must be one number"),
        (lambda: Branching().requires_grad_(False), ["loss"], {}, "weights that train"),
        (Branching, ["loss"], {"inputs": [1]}, "dict of keywords"),
        (Branching, ["loss"], {"passes": ["dce"]}, "list of functions"),
        (Branching, ["loss"], {"passes": [cut_off]}, "no longer depends on body.0"),
        (lambda: Branching(Reversed.apply), ["loss"], {}, "does not give the model's gradients"),
        (lambda: Branching(lambda x: x if x.sum() > 0 else -x), ["loss"], {}, "cannot make a graph"),
        (nn.Tanh, ["loss"], {"inputs": {"input": torch.ones(2)}}, "must name its outputs"),
        (str, ["loss"], {}, "must be a torch.nn.Module"),
    ],
)
def test_refusals(model, outputs, settings, message):
    with pytest.raises(SettingError, match=message):
        GraphOptimizer.optimize(model(), *outputs, **{"inputs": batch(5)} | settings)
