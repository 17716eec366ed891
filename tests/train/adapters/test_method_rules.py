"""What sets each method apart."""

import json
import os
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from curate.errors import SettingError
from curate_train import (
    AdaLoraConfig,
    AdapterConfig,
    DoraConfig,
    DyLoraConfig,
    IA3Config,
    LoraConfig,
    PeftModel,
)
from curate_train.adapters.saving import stored
from tiny_llms import assert_identical, counting, disturbed, llm, logits_alone, plain_loss, sft, trainable, weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = list(range(1, 13))


def one_layer(config, inputs=2, outputs=2):
    torch.manual_seed(0)
    return PeftModel(nn.Sequential(nn.Linear(inputs, outputs, bias=False)), config)


def test_doras_magnitudes_have_their_own_rate_on_the_runs_schedule():
    """Adam's first step moves each weight by its rate, and that of the warm-up's second step is half the peak."""
    model = disturbed(PeftModel(llm(), DoraConfig(magnitude_lr=0.2)))
    before = weights(model)
    settings = {"learning_rate": 0.01, "warmup_steps": 2, "max_steps": 2, "adam_epsilon": 1e-12}
    assert sft(model, **settings).train(counting(8)).history[-1]["learning_rate"] == 0.005
    for name, weight in trainable(model).items():
        moved = (weight - before[name]).abs().median().item()
        assert moved == pytest.approx(0.1 if name.endswith("magnitude") else 0.005, rel=1e-3)


def test_dora_without_its_decomposition_is_lora():
    model = PeftModel(llm(), DoraConfig(r=3, use_dora_decomposition=False))
    assert model.peft_config == {"default": LoraConfig(r=3)}


def test_doras_rows_have_their_magnitudes_also_after_the_base_changes():
    model = disturbed(one_layer(DoraConfig(r=2, target_modules=["0"]), 5, 3))
    layer = model.wrapped[0]
    for _ in range(2):
        assert_close(model(torch.eye(5)).norm(dim=0), layer.adapter.magnitude.abs())
        layer.base_layer.load_state_dict({"weight": torch.randn(3, 5)})


@pytest.mark.parametrize(
    ("kind", "attention", "feed_forward", "scaled"),
    [
        ("llama", "self_attn.o_proj", "mlp.down_proj", ["self_attn.k_proj", "self_attn.v_proj"]),
        ("gpt2", "attn.c_proj", "mlp.c_proj", ["attn.c_attn"]),
        ("bloom", "self_attention.dense", "mlp.dense_4h_to_h", ["self_attention.query_key_value"]),
    ],
)
def test_bottlenecks_and_ia3_find_their_places(kind, attention, feed_forward, scaled):
    def places(config):
        adapters = PeftModel(llm(kind), config)._adapters("default")
        return {path.partition(".0.")[2]: each for path, each in adapters.items() if ".0." in path}

    assert list(places(AdapterConfig(placement="AFTER_ATTN"))) == [attention]
    assert list(places(AdapterConfig(placement="after_ff"))) == [feed_forward]
    assert list(places(AdapterConfig())) == [attention, feed_forward]
    on_inputs = {path: each.on_inputs for path, each in places(IA3Config()).items()}
    assert on_inputs == dict.fromkeys(scaled, False) | {feed_forward: True}


def test_the_first_format_of_a_bottleneck_is_still_read():
    """With h = (3, 1): down is (1, -1) with the bias 1, and up is (2, 10) with the biases (0, 1)."""
    network = nn.Sequential(nn.Linear(2, 2, bias=False))
    nn.init.eye_(network[0].weight)
    model = PeftModel.from_pretrained(network, Path(__file__).parent / "bottleneck_1")
    assert model(torch.tensor([[3.0, 1.0], [1.0, 3.0]])).tolist() == [[3 + 2 * 3, 1 + 10 * 3 + 1], [1, 3 + 1]]


@pytest.mark.parametrize(("name", "function"), [("gelu", nn.GELU()), ("silu", nn.SiLU()), ("tanh", nn.Tanh())])
def test_a_bottlenecks_non_linearity(name, function):
    model = disturbed(one_layer(AdapterConfig(target_modules=["0"], non_linearity=name)))
    own, h = model.wrapped[0].adapter, model.wrapped[0].base_layer(x := torch.randn(4, 2))
    assert_close(model(x), h + function(h @ own.down_weight.T + own.down_bias) @ own.up_weight.T + own.up_bias)


def test_dylora_serves_saves_and_merges_at_the_chosen_rank(tmp_path):
    model = disturbed(one_layer(DyLoraConfig(min_r=2, max_r=5, lora_alpha=6, target_modules=["0"]))).eval()
    layer = model.wrapped[0]
    expected = layer.weight + 6 / 3 * layer.adapter.lora_B[:, :3] @ layer.adapter.lora_A[:3]
    model.set_serving_rank(3)
    assert_close(model(torch.eye(2)).T, expected)
    for wrong in (1, 6, 3.0):
        with pytest.raises(SettingError, match="from 2 to 5"):
            model.set_serving_rank(wrong)
    model.save_adapters(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["r"] == 3
    loaded = one_layer(LoraConfig(target_modules=["0"])).eval()
    with pytest.raises(SettingError, match="Only DyLoRA"):
        loaded.set_serving_rank(2)
    loaded.load_adapters(tmp_path)
    assert_close(loaded.merge_and_unload()[0].weight, expected)
    model.load_adapters(tmp_path)
    assert (model.peft_config["default"].min_r, model.peft_config["default"].max_r) == (2, 3)


def test_dylora_trains_the_first_ranks_up_to_one_that_is_drawn_anew():
    def note_rank(gradient):
        used = gradient.any(0).tolist()
        assert used == sorted(used, reverse=True)
        drawn.append(sum(used))

    model, drawn = disturbed(PeftModel(llm(), DyLoraConfig(min_r=2, max_r=4))), []
    model.model.layers[0].self_attn.q_proj.adapter.lora_B.register_hook(note_rank)
    sft(model, batch_size=1, gradient_accumulation_steps=2).train(counting(24))
    assert set(drawn) == {2, 3, 4} and drawn[::2] == drawn[1::2]
    for training, ranks in ((True, {2, 3, 4}), (False, {4})):
        drawn.clear()
        torch.manual_seed(0)
        for _ in range(10):
            plain_loss(model.train(training), counting(1)).backward()
        assert set(drawn) == ranks


def left(model):
    return {path: int(each.lora_E.count_nonzero()) for path, each in model._adapters("default").items()}


def test_adalora_in_the_loop_takes_the_steps_of_peft(tmp_path):
    schedule = {"total_step": 9, "tinit": 1, "tfinal": 2, "deltaT": 2, "beta1": 0.8, "beta2": 0.6}
    ranks = {"init_r": 5, "target_r": 2, "target_modules": ["v_proj", "up_proj"]}
    config = peft.AdaLoraConfig(task_type="CAUSAL_LM", **ranks, **schedule)
    (theirs := disturbed(peft.get_peft_model(llm(), config))).save_pretrained(tmp_path / "start")
    ours, rows = (
        PeftModel.from_pretrained(llm(), tmp_path / "start"),
        [{"input_ids": IDS, "loss_mask": [False] + [True] * 11}],
    )
    settings = {"max_steps": 9, "learning_rate": 0.1, "lr_schedule": "constant", "max_grad_norm": None}
    history = sft(ours, optimizer=torch.optim.SGD, **settings).train(rows).history
    optimizer = torch.optim.SGD(trainable(theirs).values(), lr=0.1)
    for record in history:
        optimizer.zero_grad()
        (loss := theirs(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss).backward()
        optimizer.step()
        theirs.base_model.update_and_allocate(record["step"])
        assert record["loss"] + record["penalty"] == pytest.approx(loss.item(), rel=1e-4)
    assert sum(left(ours).values()) == 4 * 2 and len(set(left(ours).values())) > 1
    expected = logits_alone(theirs, IDS)
    assert_close(logits_alone(ours, IDS), expected, atol=1e-4, rtol=0)
    theirs.save_pretrained(tmp_path / "pruned")
    assert_close(logits_alone(PeftModel.from_pretrained(llm(), tmp_path / "pruned"), IDS), expected, atol=1e-4, rtol=0)


def test_adaloras_two_averages_are_those_of_peft(tmp_path):
    """Other decays often leave the same ranks, so the averages themselves are compared."""
    config = peft.AdaLoraConfig(task_type="CAUSAL_LM", total_step=20, tinit=5, beta1=0.3, beta2=0.6)
    (theirs := disturbed(peft.get_peft_model(llm(), config))).save_pretrained(tmp_path)
    ours, ids = PeftModel.from_pretrained(llm(), tmp_path), torch.tensor([IDS])
    for step in (1, 2):
        for model in (ours, theirs):
            model.zero_grad()
        for model in (ours, theirs.base_model.model):  # Beneath peft's wrapper, which adds the penalty.
            model(ids[:, step:], labels=ids[:, step:]).loss.backward()
        ours.step_hooks().after_update(step)
        theirs.base_model.update_and_allocate(step)
    budget, allocator = ours._companion("default"), theirs.base_model.rankallocator
    for own, other in ((budget.sensitivity, allocator.exp_avg_ipt), (budget.uncertainty, allocator.exp_avg_unc)):
        expected = torch.cat([each.flatten() for each in other.values()]).sort().values
        assert_close(own.sort().values, expected, rtol=1e-3, atol=1e-4 * float(expected[-1]))


def test_adalora_exports_plain_lora_with_only_the_ranks_that_are_left(tmp_path):
    model = PeftModel(llm(), AdaLoraConfig(total_steps=4, init_r=4, target_r=1, target_modules="all-linear"))
    model.save_adapters(tmp_path)
    assert_close(logits_alone(PeftModel.from_pretrained(llm(), tmp_path), IDS), logits_alone(llm(), IDS))
    sft(model, batch_size=2).train(counting(8))
    assert sum((ranks := left(model)).values()) == 14 and min(ranks.values()) == 0
    model.save_adapters(tmp_path)
    loaded, theirs = (kind.from_pretrained(llm(), tmp_path) for kind in (PeftModel, peft.PeftModel))
    assert type(loaded.peft_config["default"]) is LoraConfig and theirs.peft_config["default"].peft_type == "LORA"
    assert {path: each.r for path, each in loaded._adapters("default").items()} == {p: r for p, r in ranks.items() if r}
    for each in (loaded, theirs):
        assert_close(logits_alone(each, IDS), logits_alone(model, IDS))
    # A later run keeps the ranks.
    sft(model, batch_size=4).train(counting(8))
    assert left(model) == ranks


def test_adalora_warns_of_a_run_that_ends_before_its_schedule(caplog):
    sft(PeftModel(llm(), AdaLoraConfig(total_steps=100))).train(counting(2))
    assert "reaches target_r only at step 80. Set its total_steps to 1." in caplog.text


def test_an_adapter_that_is_not_active_takes_no_part_in_a_step():
    model = PeftModel(llm(), LoraConfig())
    model.add_adapter("idle", AdaLoraConfig(total_steps=1))
    before = {key: tensor.clone() for key, tensor in stored(model, "idle").items()}
    assert "penalty" not in sft(model).train(counting(2)).history[0]
    assert_identical(stored(model, "idle"), before)


def scheduled(batch_size):
    """Of two ranks, the second has nothing in an epoch's last step."""
    found = {}
    for config in (AdaLoraConfig(total_steps=6, delta_t=2), DyLoraConfig()):
        model = PeftModel(llm(), config)
        sft(model, batch_size=batch_size, num_epochs=2, adam_epsilon=1e-4).train(counting(9))
        found |= {f"{config.peft_type}.{name}": tensor for name, tensor in weights(model).items()}
    return found


@pytest.mark.slow
def test_two_ranks_prune_and_draw_as_one_process_does(tmp_path):
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    processes = [subprocess.Popen([sys.executable, __file__, tmp_path, rank], env=variables) for rank in "01"]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    first, second = (load_file(tmp_path / rank) for rank in "01")
    assert_identical(first, second)
    assert_close(first, scheduled(batch_size=4), atol=1e-4, rtol=0)


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=int(sys.argv[2]), world_size=2)
    save_file(scheduled(batch_size=2), Path(*sys.argv[1:]))
    torch.distributed.destroy_process_group()
