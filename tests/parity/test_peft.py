"""Our LoRA against peft's: the same layers, folders that each reads of the other, and the same training."""

import pytest
import torch
from torch.testing import assert_close

from curate.errors import InputError
from curate_train import LoraConfig, PeftModel
from tiny_llms import counting, disturbed, gradients, llm, logits_alone, plain_loss, sft, trainable, with_lora

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
ROWS = counting(3)


@pytest.fixture(scope="module")
def peft():
    return pytest.importorskip("peft")


def by_common_name(tensors):
    def common(name):
        name = name.removeprefix("base_model.model.").removeprefix("wrapped.").removesuffix(".weight")
        return name.replace(".adapters", "").replace(".default", "")

    return {common(name): tensor for name, tensor in tensors.items()}


def assert_same_function(ours, theirs):
    assert_close(*(logits_alone(model, ROWS[0]["input_ids"]) for model in (ours, theirs)), atol=1e-4, rtol=0)
    with ours._while_training():
        slopes = [by_common_name(gradients(model, plain_loss(model, ROWS))) for model in (ours, theirs)]
    assert_close(*slopes, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        *((kind, None) for kind in ("llama", "gpt2", "bloom")),
        *((kind, "all-linear") for kind in ("llama", "gpt2")),
        ("llama", ["o_proj", "1.mlp.up_proj", "lm_head"]),
        ("llama", r".*\.0\..*\.(q|down)_proj"),
        ("gpt2", ["attn.c_proj"]),
    ],
)
def test_the_same_layers_are_targeted(peft, kind, targets):
    ours = PeftModel(llm(kind), LoraConfig(target_modules=targets or ()))
    theirs = peft.get_peft_model(llm(kind), peft.LoraConfig(target_modules=targets))
    shapes = [{name: each.shape for name, each in by_common_name(trainable(m)).items()} for m in (ours, theirs)]
    assert shapes[0] == shapes[1]


EXCHANGED = pytest.mark.parametrize(
    ("kind", "targets", "bias"),
    [
        ("llama", "all-linear", "none"),
        ("llama", ["lm_head", "0.self_attn.q_proj"], "none"),
        ("gpt2", "all-linear", "all"),
        ("gpt2", ["attn.c_proj"], "lora_only"),
    ],
)


@EXCHANGED
def test_peft_reads_our_folder(peft, kind, targets, bias, tmp_path):
    ours = with_lora(llm(kind), target_modules=targets, bias_mode=bias)
    ours.save_adapters(tmp_path)
    assert_same_function(ours, peft.PeftModel.from_pretrained(llm(kind), tmp_path, is_trainable=True))


@EXCHANGED
def test_we_read_pefts_folder(peft, kind, targets, bias, tmp_path):
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets, bias=bias, task_type="CAUSAL_LM")
    theirs = disturbed(peft.get_peft_model(llm(kind), config))
    theirs.save_pretrained(tmp_path)
    ours = PeftModel.from_pretrained(llm(kind), tmp_path)
    assert_same_function(ours, theirs)
    assert_close(ours.merge_and_unload().state_dict(), theirs.merge_and_unload().state_dict())


def test_a_folder_that_holds_another_head_is_refused(peft, tmp_path):
    peft.get_peft_model(llm(seed=1), peft.LoraConfig(target_modules=["lm_head"])).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"lm_head\.base_layer\.weight differs"):
        PeftModel.from_pretrained(llm(), tmp_path)


@pytest.mark.parametrize("method", ["lora", "dora", "head", "prompt", "prefix"])
def test_the_loop_trains_a_model_that_peft_wrapped(peft, method, caplog):
    config = {
        "lora": lambda task: peft.LoraConfig(target_modules="all-linear", **task),
        "dora": lambda task: peft.LoraConfig(target_modules=["v_proj", "lm_head"], use_dora=True, **task),
        "head": lambda task: peft.LoraConfig(modules_to_save=["lm_head"], **task),
        "prompt": lambda task: peft.PromptTuningConfig(num_virtual_tokens=3, **task),
        "prefix": lambda task: peft.PrefixTuningConfig(num_virtual_tokens=3, **task),
    }[method]({"task_type": "CAUSAL_LM"})
    model = disturbed(peft.get_peft_model(llm(), config))
    slopes = gradients(model, plain_loss(model, ROWS))
    expected = {name: weight - slopes[name] for name, weight in trainable(model).items()}
    sft(model, optimizer=torch.optim.SGD, learning_rate=1, max_grad_norm=None).train(ROWS)
    assert_close(trainable(model), expected)
    assert ("padded instead" in caplog.text) == (method in ("prompt", "prefix"))
