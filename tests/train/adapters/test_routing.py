import random
from collections import Counter

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

from curate.errors import SettingError
from curate_train import LoraConfig, PeftModel
from curate_train.adapters.tiles import deal
from curate_train.loop.recompute import recomputing
from tiny_llms import VOCAB, disturbed, gradients, llm
from transformers_names import enable_checkpointing

CONFIGS = {
    "wide": LoraConfig(r=6, lora_alpha=3, target_modules="all-linear"),
    "narrow": LoraConfig(r=2, lora_alpha=5, target_modules="all-linear", seed=1),
    "usual": LoraConfig(r=4, seed=2),
}
NAMES = ["narrow", None, "wide", "usual", "narrow"]


def adapted(base, configs=CONFIGS):
    (first, config), *others = configs.items()
    model = disturbed(PeftModel(base, config, first))
    for name, config in others:
        model.add_adapter(name, config)
        model.set_active_adapter(name)
        disturbed(model)
    return model.eval()


def tokens(rows, length, seed=0):
    return torch.randint(1, VOCAB, (rows, length), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def one_by_one(model, names, ids, call):
    outputs = []
    for name, row in zip(names, ids.split(1), strict=True):
        if name is None:
            with model.disable_adapters():
                outputs.append(call(row))
        else:
            model.set_active_adapter(name)
            outputs.append(call(row))
    return torch.cat(outputs)


def assert_rows_as_alone(model, names, ids, tolerance=1e-4):
    with torch.no_grad():
        mixed = model(ids, adapter_names=names).logits
    alone = one_by_one(model, names, ids, lambda row: model(row).logits)
    assert_close(mixed, alone, rtol=tolerance, atol=tolerance)


# OPT's feed-forward layers, and Qwen's shared expert, see all the rows' tokens end to end.
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32}),
        ("qwen2_moe", {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}),
    ],
)
def test_any_mixture_gives_each_row_what_it_gets_alone(kind, settings):
    model, rng = adapted(llm(kind, **settings)), random.Random(0)
    for length in (1, 3, 5, 33):
        names = rng.choices([None, *CONFIGS], [1, 1, 5, 1], k=rng.randint(9, 14))
        assert_rows_as_alone(model, names, tokens(len(names), length))
    assert_rows_as_alone(model, ["wide", "wide", None, None], tokens(4, 4))
    assert_rows_as_alone(model, ["narrow"] * 2, tokens(2, 4))


def test_tiles_hold_each_row_once_with_its_own_adapter_and_little_padding():
    rng = random.Random(0)
    for _ in range(300):
        owners = rng.choices(range(6), [rng.random() ** 4 for _ in range(6)], k=rng.randint(1, 40))
        tiles = deal(owners, 1, torch.device("cpu"))
        rows, places = (range(len(owners)) if each is None else each.tolist() for each in tiles[1:])
        size = len(rows) // len(tiles.owners)
        assert [rows[place] for place in places] == list(range(len(owners)))
        assert [owners[row] for row in rows] == [owner for owner in tiles.owners for _ in range(size)]
        assert len(tiles.owners) <= 2 * len(set(owners)) and len(rows) <= 2 * len(owners)


@pytest.mark.parametrize("names", [NAMES, ["wide"]])
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16(names, autocast):
    model, ids = adapted(llm()), tokens(len(names), 3)
    exact = model(ids, adapter_names=names).logits
    with torch.autocast("cpu", enabled=autocast), torch.no_grad():
        rounded = (model if autocast else adapted(llm().bfloat16()))(ids, adapter_names=names).logits
    assert rounded.dtype == torch.bfloat16
    assert (rounded - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("settings", [{}, {"num_beams": 3}, {"num_beams": 4, "num_return_sequences": 2}])
@pytest.mark.parametrize("names", [NAMES, ["wide", None, "wide", "wide", None, "wide", None]])
def test_generate(names, settings):
    model, ids = adapted(llm()), tokens(len(names), 4)
    # In a generation config, the number of beams is not among the keywords.
    config = transformers.GenerationConfig(max_new_tokens=4, **settings)
    mixed = model.generate(input_ids=ids, adapter_names=names, generation_config=config)
    assert torch.equal(mixed, one_by_one(model, names, ids, lambda row: model.generate(row, generation_config=config)))


def test_several_samples_of_a_row_all_have_its_adapter():
    model, ids = adapted(llm()), tokens(5, 4)
    settings = {"do_sample": True, "num_return_sequences": 2, "output_logits": True, "return_dict_in_generate": True}
    sampled = model.generate(ids, adapter_names=NAMES, max_new_tokens=3, **settings)
    names = [name for name in NAMES for _ in range(2)]
    alone = one_by_one(model, names, sampled.sequences, lambda row: model(row).logits[:, 3:-1])
    assert_close(torch.stack(sampled.logits, 1), alone, rtol=1e-4, atol=1e-4)


def test_an_encoder_sees_rows_and_its_decoder_beams():
    config = transformers.T5Config(vocab_size=VOCAB, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    config.decoder_start_token_id, config.eos_token_id = 0, None
    torch.manual_seed(0)
    model, ids = adapted(transformers.T5ForConditionalGeneration(config)), tokens(5, 4)
    settings = {"num_beams": 2, "max_new_tokens": 2, "output_scores": True, "return_dict_in_generate": True}
    alone = one_by_one(model, NAMES, ids, lambda row: model.generate(row, **settings).sequences_scores)
    assert_close(model.generate(ids, adapter_names=NAMES, **settings).sequences_scores, alone)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_each_row_passes_through_the_base_layer_once(dropout, monkeypatch):
    model = adapted(llm(), CONFIGS | {"usual": LoraConfig(lora_dropout=dropout)}).train()
    watched, seen, forward = model.model.layers[0].self_attn.q_proj.base_layer, [], nn.Linear.forward
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: seen.append((self, len(x))) or forward(self, x))
    model(tokens(5, 3), adapter_names=NAMES)
    assert Counter(rows for layer, rows in seen if layer is watched) == Counter([4, 1] if dropout else [5])


def test_a_layer_with_a_hook_is_served_group_by_group():
    model = adapted(llm("opt", ffn_dim=48, word_embed_proj_dim=32))
    model.model.decoder.layers[0].fc1.base_layer.register_forward_hook(lambda _, __, output: 2 * output)
    assert_rows_as_alone(model, NAMES, tokens(5, 3))


def test_a_broken_adapter_spoils_only_its_own_rows():
    model, ids = adapted(llm()), tokens(12, 2)
    names = ["wide", "usual", None] * 4
    before = model(ids, adapter_names=names).logits
    for weight in model.model.layers[0].self_attn.q_proj.adapters["usual"].parameters():
        weight.data.fill_(torch.inf)
    model.model.layers[0].self_attn.v_proj.adapters["usual"].lora_B.data.fill_(torch.nan)
    after, others = model(ids, adapter_names=names).logits, [name != "usual" for name in names]
    assert after[1].isnan().all() and torch.equal(after[others], before[others])


def test_gradients_come_from_the_adapters_own_rows_also_when_recomputed():
    model, ids = adapted(llm()), tokens(5, 4)
    model.set_active_adapter("narrow")
    alone = gradients(model, model(ids[[0, 4]]).logits.square().sum())
    with recomputing(model):
        mixed = gradients(model, model(ids, adapter_names=NAMES, use_cache=False).logits.square().sum())
    assert_close(mixed, alone, rtol=1e-3, atol=1e-3)
    enable_checkpointing(model.train())
    with pytest.raises(SettingError, match="gradient checkpointing"):
        model(ids, adapter_names=NAMES)


def test_another_model_called_meanwhile_keeps_its_own_adapter():
    model, other, seen = adapted(llm()), adapted(llm(seed=1)), []

    def processor(_, scores):
        seen.append(other(tokens(3, 2)).logits)
        return scores

    model.generate(tokens(2, 2), adapter_names=["wide", None], max_new_tokens=1, logits_processor=[processor])
    assert_close(seen[0], other(tokens(3, 2)).logits)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["wide", "wid"], "no adapter named 'wid'. There are: wide, narrow, usual"),
        ("wid", "no adapter named 'wid'"),
        (["wide"], "1 entries, and the batch has 2 rows"),
        (["wide", None] * 2, "4 entries, and the batch has 2 rows"),
        ([], "a name or None for each row"),
        ([["wide"], None], "a name or None for each row"),
        ({"wide", "usual"}, "a name or None for each row"),
    ],
)
def test_wrong_names_are_refused(names, message):
    model = adapted(llm())
    for call in (model, lambda *given, **named: model.generate(*given, **named, num_beams=2, max_new_tokens=1)):
        with pytest.raises(SettingError, match=message):
            call(tokens(2, 2), adapter_names=names)


def test_trained_biases_never_reach_another_adapters_rows():
    model, ids = adapted(llm("gpt2"), CONFIGS | {"biased": LoraConfig(bias_mode="all")}), tokens(2, 3)
    assert_close(model(ids, adapter_names="biased").logits, model(ids).logits)
    for active, names in [("biased", ["wide", None]), ("biased", ["biased", None]), ("wide", ["biased"] * 2)]:
        model.set_active_adapter(active)
        with pytest.raises(SettingError, match="'biased' trains biases"):
            model(ids, adapter_names=names)
    assert_rows_as_alone(model, ["narrow", None], ids)


class Chooser(nn.Module):
    """Sends its input to one layer, after `change`."""

    def __init__(self, name, change):
        super().__init__()
        self.name, self.change = name, change
        self.add_module(name, nn.Sequential(nn.Linear(4, 4)))

    def forward(self, x):
        return self.get_submodule(self.name)(self.change(x))


@pytest.mark.parametrize(
    ("base", "target", "message"),
    [
        (lambda: Chooser("experts", lambda x: x.flatten(0, 1)[[3, 0]]), "0", "chosen tokens"),
        (lambda: Chooser("some", lambda x: x.flatten(0, 1)[:3]), "0", r"shape \[3, 4\], and the batch has 2 rows"),
        (lambda: Chooser("windows", lambda x: x.view(4, 1, 4)), "0", r"shape \[4, 1, 4\]"),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8), "linear1", "time before the batch"),
    ],
)
def test_layers_that_do_not_see_rows_take_one_adapter_a_batch(base, target, message):
    model, x = adapted(base(), {"only": LoraConfig(target_modules=[target])}), torch.randn(2, 2, 4)
    assert_close(model(x, adapter_names=["only"] * 2), model(x))
    with pytest.raises(SettingError, match=message):
        model(x, adapter_names=["only", None])
