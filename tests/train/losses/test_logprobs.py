import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from curate_train.losses import logprobs
from curate_train.losses.logprobs import Head, token_logprobs


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(logprobs, "CPU_TILE", (32, 64))


def problem(rows=70, vocab=150, width=12, dtype=torch.float64, device="cpu"):
    torch.manual_seed(0)
    hidden, weight, bias = (torch.randn(shape).to(device, dtype) for shape in ((rows, width), (vocab, width), (vocab,)))
    # The first and last columns of tiles are among the targets.
    targets = torch.tensor([0, 63, 64, vocab - 1, *torch.randint(vocab, (rows,))])[:rows]
    return hidden, weight, bias, targets.to(device)


def whole(hidden, weight, bias, targets, scale=1.0, softcap=None, temperature=1.0):
    logits = (hidden @ weight.T + (0 if bias is None else bias)) * scale
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    return -torch.nn.functional.cross_entropy(logits / temperature, targets, reduction="none")


def assert_same(ours, theirs, inputs, **tolerance):
    upstream = torch.randn_like(theirs)
    assert_close(ours, theirs, **tolerance)
    assert_close(*(torch.autograd.grad(each, inputs, upstream) for each in (ours, theirs)), **tolerance)


@pytest.mark.parametrize("rows", [0, 1, 70])
@pytest.mark.parametrize("trained", ["hidden", "hidden weight bias", "weight", "hidden bias"])
@pytest.mark.parametrize(("scale", "softcap", "temperature"), [(1, None, 1), (0.3, None, 0.7), (2, 3, 1.6)])
def test_values_and_gradients_are_those_of_whole_logits(small_tiles, rows, trained, scale, softcap, temperature):
    hidden, weight, bias, targets = problem(rows)
    inputs = [{"hidden": hidden, "weight": weight, "bias": bias}[name].requires_grad_() for name in trained.split()]
    bias = None if trained == "weight" else bias
    ours = token_logprobs(hidden, Head(weight, bias, scale, softcap).at_temperature(temperature), targets)
    assert_same(ours, whole(hidden, weight, bias, targets, scale, softcap, temperature), inputs)


def test_huge_logits_stay_finite(small_tiles):
    hidden, weight, bias, targets = problem()
    hidden = (hidden * 1000).requires_grad_()
    assert_same(token_logprobs(hidden, Head(weight, bias), targets), whole(hidden, weight, bias, targets), [hidden])


@pytest.mark.parametrize("head_trains", [False, True])
def test_bf16_keeps_the_small_gradients_of_targets_that_are_nearly_certain(small_tiles, head_trains):
    _, weight, _, targets = problem(width=64, dtype=torch.bfloat16)
    hidden = (weight[targets] / 4).requires_grad_()
    ours = token_logprobs(hidden, Head(weight.requires_grad_(head_trains)), targets)
    theirs = whole(hidden.double(), weight.double(), None, targets)
    assert ours.dtype == torch.float32 and theirs.median() > -0.01
    got, expected = (torch.autograd.grad(each.sum(), hidden)[0].double() for each in (ours, theirs))
    assert ((got - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.05


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.elements = max([self.elements, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


@pytest.mark.parametrize("head_trains", [False, True])
def test_tokens_times_vocabulary_is_never_allocated_or_kept(head_trains):
    rows, vocab, kept = 1200, 20_000, []
    hidden, weight, _, targets = problem(rows, vocab, width=4, dtype=torch.float32)
    saving = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x)
    with Largest() as largest, saving:
        token_logprobs(hidden.requires_grad_(), Head(weight.requires_grad_(head_trains)), targets).sum().backward()
    assert rows < largest.elements < rows * vocab / 8
    assert rows < sum(kept) < rows * vocab / 100


@pytest.mark.gpu
@pytest.mark.parametrize("head_trains", [False, True])
def test_on_a_gpu(head_trains):
    hidden, weight, bias, targets = problem(4200, 17_000, device="cuda")
    inputs = [part.requires_grad_() for part in ((hidden, weight, bias) if head_trains else (hidden,))]
    assert_same(token_logprobs(hidden, Head(weight, bias), targets), whole(hidden, weight, bias, targets), inputs)
