"""Each kind of adapter gives from the cache what it gave in the model that trained it, or is refused."""

import gc
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import transformers
from torch.testing import assert_close

import curate_train as ct
from curate.errors import InputError, SettingError
from curate_train import AdapterWeights, LoraAdapterCache, LoraConfig, PeftModel, load_model
from tiny_llms import VOCAB, assert_identical, disturbed, llm, weights

IDS = torch.randint(1, VOCAB, (16, 4), generator=torch.Generator().manual_seed(0))
ALL = {"target_modules": "all-linear"}
MIXABLE = {
    "lora": LoraConfig(r=2, **ALL),
    "patterns": LoraConfig(use_rslora=True, rank_pattern={r"0\..*": 3}, alpha_pattern={r"1\..*": 20}, **ALL),
    "dora": ct.DoraConfig(r=3, magnitude_lr=0.1, **ALL),
    "loha": ct.LohaConfig(r=2, **ALL),
    "lokr": ct.LokrConfig(r=2, **ALL),
    "ia3": ct.IA3Config(),
    "vera": ct.VeraConfig(projection_rank=16, **ALL),
    "bottleneck": ct.AdapterConfig(bottleneck_dim=4),
    "adalora": ct.AdaLoraConfig(total_steps=6, init_r=4, target_r=2),
    "dylora": ct.DyLoraConfig(max_r=4),
}
WITH_HEAD = LoraConfig(modules_to_save=["lm_head"])
VIRTUAL = {
    "prompt": ct.PromptTuningConfig(num_virtual_tokens=3),
    "prefix": ct.PrefixTuningConfig(num_virtual_tokens=3, encoder_hidden_size=5),
}


def tuned(base, config):
    model = disturbed(PeftModel(base, config)).eval()
    if isinstance(config, ct.DyLoraConfig):
        model.set_serving_rank(2)
    return model


def cache_of(models):
    cache = LoraAdapterCache(None)
    for name, model in models.items():
        cache.put("m", name, model)
    return cache


def close(ours, theirs):
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def quantized(**settings):
    """New adapters change nothing, so the base that QLoRA quantised is all that is left."""
    return PeftModel(llm(), ct.QLoraConfig(**settings))._unload()


@torch.no_grad()
def assert_each_row_is_its_models(served, models, names):
    ids, settings = IDS[: len(names)], {"max_new_tokens": 2, "num_beams": 2}
    rows = list(zip(names, ids.split(1), strict=True))
    close(served(ids, adapter_names=names).logits, torch.cat([models[name](row).logits for name, row in rows]))
    expected = torch.cat([models[name].generate(row, **settings) for name, row in rows])
    assert_identical(served.generate(ids, adapter_names=names, **settings), expected)


@pytest.mark.parametrize("make", [lambda: llm("qwen2"), lambda: llm("gpt2"), quantized], ids=["qwen2", "gpt2", "nf4"])
def test_all_methods_in_one_batch(make):
    configs = MIXABLE | {"head": WITH_HEAD} | ({"qlora": ct.QLoraConfig(**ALL)} if make is quantized else {})
    models = {name: tuned(make(), config) for name, config in configs.items()}
    served = cache_of(models).attach(make(), "m")
    assert_each_row_is_its_models(served, models | {None: make().eval()}, [*models, None, "dora", "head"])
    assert_identical(weights(served.unload()), weights(make()))


def test_all_methods_in_one_batch_of_a_peft_model(tmp_path):
    models, holder = {name: tuned(llm(), config) for name, config in MIXABLE.items()}, tuned(llm(), WITH_HEAD)
    for name, model in models.items():
        model.save_adapters(tmp_path / name)
        holder.load_adapters(tmp_path / name, name)
    with pytest.raises(SettingError, match="whole modules"):
        holder(IDS[:2], adapter_names=["lora", None])
    holder.set_active_adapter("ia3")
    assert_each_row_is_its_models(holder, models | {None: llm().eval()}, [*models, None, "vera"])


def test_16_threads_with_every_method():
    models = {name: tuned(llm(), config) for name, config in (MIXABLE | VIRTUAL | {"head": WITH_HEAD}).items()}
    settings = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    expected = {name: model.generate(IDS[:1], **settings).logits for name, model in models.items()}
    held = cache_of(models)
    served = LoraAdapterCache(2, loader=held.get).attach(llm(), "m")

    def client(seed):
        for name in [*VIRTUAL, *random.Random(seed).sample(list(models), 3)]:
            close(served.generate(IDS[:1], adapter_names=name, **settings).logits, expected[name])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(client, range(16)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("name", VIRTUAL)
def test_virtual_tokens_need_a_batch_of_their_own(name):
    cache = cache_of(models := {name: tuned(llm(), VIRTUAL[name])})
    cache.put("m", "tensors", AdapterWeights(cache.get("m", name), VIRTUAL[name]))
    served = cache.attach(llm(), "m")
    assert_each_row_is_its_models(served, models, [name] * 2)
    close(served(IDS, adapter_names="tensors").logits, models[name](IDS).logits)
    with pytest.raises(SettingError, match="needs a batch of its own"):
        served(IDS[:2], adapter_names=[name, None])


def test_patterns_in_another_order_are_another_adapter():
    first = {"q_proj": 30, ".*proj": 2}
    configs = {"a": LoraConfig(alpha_pattern=first), "b": LoraConfig(alpha_pattern=dict(reversed(first.items())))}
    models = {name: tuned(llm(), config) for name, config in configs.items()}
    assert_each_row_is_its_models(cache_of(models).attach(llm(), "m"), models, ["a", "b"])


@pytest.mark.parametrize("kind", ["llama", "roberta"])
def test_each_row_has_its_own_classifier(kind):
    def base():
        config = llm(kind, pad_token_id=0).config
        return transformers.AutoModelForSequenceClassification.from_config(config).eval()

    configs = {"lora": LoraConfig(), "ia3": ct.IA3Config()}
    cache = cache_of(models := {name: tuned(base(), config) for name, config in configs.items()})
    cache.put("m", "tensors", AdapterWeights(cache.get("m", "lora"), LoraConfig()))
    rows = zip([*models.values(), base(), models["lora"]], IDS[:4].split(1), strict=True)
    expected = torch.cat([model(row).logits for model, row in rows])
    close(cache.attach(base(), "m")(IDS[:4], adapter_names=[*models, None, "tensors"]).logits, expected)


def test_loftq_is_served_on_the_base_that_was_saved_with_it(tmp_path):
    model, cache = tuned(llm(), ct.LoftQConfig(r=2, num_iter=2)), LoraAdapterCache(loader=lambda *_: tmp_path)
    model.save_adapters(tmp_path)
    served = cache.attach(load_model(tmp_path / "base", dtype=torch.float32, device="cpu"), "m")
    for _ in range(2):
        close(served(IDS, adapter_names="a").logits, model(IDS).logits)
        cache.clear()
    for base in (llm(), quantized()):
        with pytest.raises(InputError, match="fits only the quantised base that was made with it"):
            cache.attach(base, "m")(IDS, adapter_names="a")


@pytest.mark.parametrize(
    ("config", "base", "message"),
    [
        (ct.QLoraConfig(), llm, 'quantize="nf4", double_quant=True'),
        (ct.QLoraConfig(double_quant=False), quantized, "double_quant=False"),
        (ct.QLoraConfig(compute_dtype="bfloat16"), quantized, "dtype=torch.bfloat16"),
        (LoraConfig(modules_to_save=["norm"]), llm, "trains model.norm whole"),
        (LoraConfig(modules_to_save=["embed_tokens", "lm_head"]), llm, "trains model.embed_tokens whole"),
        (LoraConfig(modules_to_save=["o_proj"]), llm, "o_proj whole"),
    ],
)
def test_what_would_change_the_shared_base_is_refused(config, base, message):
    served = cache_of({"a": tuned(llm(), config)}).attach(base(), "m")
    with pytest.raises(InputError, match=message):
        served(IDS, adapter_names="a")
    assert_identical(served(IDS).logits, base()(IDS).logits)


def test_an_adapter_for_a_twin_of_the_model_is_refused_unless_asked_for():
    models = {"own": tuned(llm(), LoraConfig()), "twins": tuned(llm(seed=1), LoraConfig())}
    served = (cache := cache_of(models)).attach(llm(), "m")
    served(IDS, adapter_names="own")
    with pytest.raises(InputError, match=r"weights differ.*check_base=False.*attach"):
        served(IDS, adapter_names="twins")
    # Both adapters have the same numbers.
    close(cache.attach(llm(), "m", check_base=False)(IDS, adapter_names="twins").logits, models["own"](IDS).logits)


@pytest.mark.parametrize("config", [replace(MIXABLE["vera"], projection_rank=256), MIXABLE["loha"], MIXABLE["lora"]])
def test_a_served_adapter_takes_little_more_memory_than_the_cache_counts(config):
    def stored_bytes():
        storages = (each.untyped_storage() for each in gc.get_objects() if type(each) in kinds and not each.is_sparse)
        return sum({each.data_ptr(): each.nbytes() for each in storages}.values())

    kinds, cache = (torch.Tensor, torch.nn.Parameter), cache_of({"a": tuned(llm(), config)})
    served = cache.attach(llm(), "m")
    gc.collect()
    before = stored_bytes()
    served(IDS[:1], adapter_names="a")
    assert stored_bytes() - before < 0.1 * cache.stats.bytes
