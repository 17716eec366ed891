import gc
from contextlib import nullcontext

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from curate.errors import SettingError
from curate_train import DyLoraConfig, PeftModel, recomputing
from curate_train.forward.inner import InnerModel
from curate_train.fused.swap import fused_layers
from curate_train.loop import offload
from tiny_llms import VOCAB, assert_identical, counting, disturbed, gradients, llm, plain_loss, sft, weights, with_lora
from transformers_names import enable_checkpointing

MODELS = {
    "plain": lambda: llm(num_hidden_layers=4),
    "fused adapters": lambda: with_lora(llm(num_hidden_layers=4)),
    "dropout": lambda: with_lora(llm("gpt2", num_hidden_layers=4, attn_pdrop=0.2, resid_pdrop=0.1), lora_dropout=0.2),
    "padded": lambda: llm("bloom", num_hidden_layers=4, hidden_dropout=0.2),
}
IDS = torch.randint(VOCAB, (2, 24), generator=torch.Generator().manual_seed(0))


def loss_of(model, ids=IDS):
    return model(input_ids=ids, use_cache=False).logits.square().mean()


class Allocated(TorchDispatchMode):
    """The bytes that operations have allocated and that are still alive, whoever holds them."""

    def __init__(self, model):
        super().__init__()
        self.sizes, self.peak = {StorageWeakRef(weight.untyped_storage()): 0 for weight in model.parameters()}, 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor)):
            self.sizes.setdefault(StorageWeakRef(storage), storage.nbytes())
        self.peak = max(self.peak, self.now())
        return result

    def now(self):
        self.sizes = {storage: size for storage, size in self.sizes.items() if not storage.expired()}
        return sum(self.sizes.values())


class LateCopier:
    """A side stream that is as late as it may be: until someone waits for a copy, its target holds NaN."""

    def __init__(self):
        self.events, self._queue, self._numbers = [], [], {}

    def to_host(self, tensor):
        copy = self._copy(tensor, "out", number := len(self._numbers))
        self._numbers[StorageWeakRef(copy.tensor.untyped_storage())] = number
        return copy

    def to_device(self, tensor):
        return self._copy(tensor, "in", self._numbers[StorageWeakRef(tensor.untyped_storage())])

    def _copy(self, source, way, number):
        target, place = torch.full_like(source, torch.nan), len(self._queue)
        self._queue.append([(source, target)])
        self.events.append(f"{way} {number}")

        def wait():
            self.events.append(f"wait {way} {number}")
            for pending in filter(None, self._queue[: place + 1]):
                given, wanted = pending.pop()
                wanted.copy_(given)

        return offload.Copy(target, wait)


@pytest.fixture
def copier(monkeypatch):
    late = LateCopier()
    monkeypatch.setattr(offload, "copier_for", lambda _: late)
    return late


@pytest.mark.parametrize("name", MODELS)
def test_training_ends_with_the_same_weights(name, copier):
    def trained(**settings):
        sft(model := MODELS[name](), batch_size=4, max_steps=2, **settings).train(counting(8))
        assert not any("forward" in vars(module) for module in model.modules())
        return weights(model)

    expected = trained()
    for settings in {}, {"gradient_checkpointing_interval": 3, "offload_activations": True}:
        assert_identical(trained(gradient_checkpointing=True, **settings), expected)
    assert copier.events


@pytest.mark.parametrize(("interval", "offloads"), [(2, False), ("sqrt", True), (9, False), (1, True)])
def test_several_forward_passes_and_two_backward_passes(interval, offloads, copier):
    def found():
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            first = loss_of(model)
        with torch.no_grad():
            loss_of(model)
        loss = first * loss_of(model, IDS[:1, :7])
        loss.backward(retain_graph=True)
        return gradients(model, loss), torch.get_rng_state()

    model = MODELS["dropout"]()
    expected = found()
    with recomputing(model, interval, offload=offloads):
        assert_identical(found(), expected)


def in_two_modes():
    model = llm(attention_dropout=0.3)
    return model, lambda: loss_of(model.train()) + loss_of(model.eval())


def with_two_adapters():
    model = with_lora(llm(), modules_to_save=["input_layernorm"])
    model.add_adapter("other", model.peft_config["default"])

    def loss():
        first = loss_of(model)
        model.set_active_adapter("other")
        return first + loss_of(model.requires_grad_())

    return model.requires_grad_(), loss


def at_two_ranks():
    model = disturbed(PeftModel(llm(), DyLoraConfig()))
    return model, lambda: sum(loss_of(model) for _ in range(3))


@pytest.mark.parametrize("interval", [1, 2])
@pytest.mark.parametrize("make", [in_two_modes, with_two_adapters, at_two_ranks])
def test_a_block_runs_again_as_it_was_and_is_left_as_it_is(make, interval):
    def found(recomputes):
        model, loss = make()
        with recomputing(model, interval) if recomputes else nullcontext():
            own = gradients(model, loss())
        return own, loss_of(model)

    assert_identical(found(True), found(False))


def test_features_and_attention_maps_are_the_true_ones():
    def found():
        inside = inner.inside(IDS.flatten(), [20, 5, 23], features=[1, 2, 4], maps=[2, 3])
        parts = [*inside.features, *(part for glance in inside.glances for part in glance[:2])]
        return parts, gradients(model, sum(part.square().sum() for part in parts))

    model = MODELS["plain"]()
    with fused_layers(model), InnerModel(model).active() as inner:
        expected = found()
        with recomputing(model, 3):
            assert_identical(found(), expected)


@pytest.mark.parametrize("change", [torch.mul, torch.Tensor.mul_])
def test_what_happens_between_two_blocks_is_not_lost(change):
    model = MODELS["plain"]()
    model.model.layers[1].register_forward_hook(lambda _, __, output: change(output, 2))
    expected = gradients(model, loss_of(model))
    with recomputing(model, 4):
        assert_identical(gradients(model, loss_of(model)), expected)


def test_the_bytes_that_are_kept_also_in_evaluation_mode():
    def measure(context):
        with context, Allocated(model) as memory:
            loss = loss_of(model)
            kept = memory.now()
            gradients(model, loss)
            assert memory.now() < one_input / 2
        return kept, memory.peak

    model, one_input = with_lora(llm(num_hidden_layers=9), r=1, target_modules=["q_proj"]).eval(), IDS.numel() * 32 * 4
    gc.disable()  # Memory that only the collector frees would pile up on a GPU.
    try:
        usual, each, third = map(measure, [nullcontext(), recomputing(model), recomputing(model, "sqrt")])
    finally:
        gc.enable()
    assert each[0] < usual[0] / 5 and each[1] < usual[1] / 2
    assert each[0] - third[0] == 6 * one_input
    assert third[1] <= each[1] - 3 * one_input


def test_a_stretch_is_remade_once():
    model, runs = llm(num_hidden_layers=5), []
    for number, block in enumerate(model.model.layers):
        block.input_layernorm.register_forward_hook(lambda *_, number=number: runs.append(number))
    with recomputing(model, 3):
        loss_of(model).backward()
    assert runs == [0, 1, 2, 3, 4, *(3, 4, 3), *(0, 1, 2, 1, 0)]


def test_copies_overlap_with_the_blocks(copier):
    model = llm(num_hidden_layers=3)
    for number, block in enumerate(model.model.layers):
        block.input_layernorm.register_forward_hook(lambda *_, number=number: copier.events.append(f"run {number}"))
    with recomputing(model, offload=True):
        loss_of(model).backward()
    assert copier.events == [
        *("out 0", "run 0", "wait out 0", "out 1", "run 1", "wait out 1", "out 2", "run 2"),
        *("wait out 2", "in 1", "run 2", "wait in 1", "in 0", "run 1", "wait in 0", "run 0"),
    ]


def test_only_the_newest_input_stays_on_the_device(copier):
    model, inputs = llm(num_hidden_layers=4), []
    for block in model.model.layers:
        block.register_forward_pre_hook(lambda _, given: inputs.append(StorageWeakRef(given[0].untyped_storage())))
    with recomputing(model, offload=True):
        loss = loss_of(model)
    assert loss.requires_grad and [each.expired() for each in inputs] == [True, True, True, False]


@pytest.mark.gpu
@pytest.mark.parametrize("interval", [1, 3])
def test_offloading_from_a_gpu(interval):
    def measure(offloads):
        torch.manual_seed(0)
        before = torch.cuda.memory_allocated()
        with recomputing(model, interval, offload=offloads):
            loss = loss_of(model, ids)
        kept = torch.cuda.memory_allocated() - before
        return kept, gradients(model, loss)

    model = with_lora(llm(num_hidden_layers=9, hidden_size=512), lora_dropout=0.2).cuda()
    ids = torch.randint(VOCAB, (32, 128), device="cuda")
    measure(False)
    (usual, expected), (kept, found) = measure(False), measure(True)
    assert usual - kept >= (9 // interval - 1.5) * ids.numel() * 512 * 4
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


def test_a_call_with_a_cache_is_right_and_says_that_it_saves_nothing(caplog):
    model = llm()
    expected = gradients(model, plain_loss(model, counting(1))), model(IDS).logits
    with recomputing(model, 2):
        assert_identical((gradients(model, plain_loss(model, counting(1))), model(IDS).logits), expected)
    assert caplog.text.count("saves nothing") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"interval": wrong}, "whole number") for wrong in (0, True, 1.0, "2", None)),
        ({"offload": "yes"}, "True or False"),
        ({"offload": True}, "nowhere to move"),
        ({"model": "a name"}, "must be a torch.nn.Module"),
        ({"model": torch.nn.Linear(2, 2)}, "marks no block"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(SettingError, match=message), recomputing(**{"model": llm()} | arguments):
        pass


def test_an_interval_that_transformers_own_switch_would_undo_is_refused():
    enable_checkpointing(model := llm())
    with pytest.raises(SettingError, match="_checkpointing_disable"), recomputing(model, 2):
        pass
