import pytest
import torch

from curate_train.loop.recompute import recomputing
from tiny_llms import assert_identical, counting, gradients, llm, plain_loss, sft, weights, with_lora


@pytest.mark.parametrize("make", [llm, lambda: with_lora(llm()), lambda: with_lora(llm("gpt2"), lora_dropout=0.2)])
def test_training_ends_with_the_same_weights(make):
    models = {on: make() for on in (False, True)}
    for on, model in models.items():
        sft(model, gradient_checkpointing=on).train(counting(16))
        assert not any("forward" in vars(module) for module in model.modules())
    assert_identical(weights(models[True]), weights(models[False]))


def test_far_less_is_kept_also_in_evaluation_mode():
    def measure():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda kept: sizes.append(kept.numel()) or kept, lambda x: x):
            loss = plain_loss(model, counting(2))
        return sum(sizes), gradients(model, loss)

    model = with_lora(llm()).eval()
    usual, expected = measure()
    with recomputing(model):
        kept, found = measure()
    assert kept < usual / 3
    assert_identical(found, expected)
