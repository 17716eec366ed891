import gc
import random
import shutil
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from curate.errors import InputError, SettingError
from curate_train import AdapterWeights, LoftQConfig, LoraAdapterCache, LoraConfig, PeftModel, save_model
from tiny_llms import VOCAB, assert_identical, llm, trainable, weights, with_lora

IDS = torch.randint(VOCAB, (3, 4), generator=torch.Generator().manual_seed(0))
WEIGHTS = "adapter_model.safetensors"
PATIENCE = 60


def sized(floats=1):
    return AdapterWeights({"weight": torch.zeros(floats)}, LoraConfig())


def tuned(seed=0, **settings):
    return with_lora(llm().eval(), seed=seed, **settings)


def close(ours, theirs):
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_it_evicts_as_a_plain_list_does():
    rng, cache, plain, evicted = random.Random(0), LoraAdapterCache(4, max_bytes=48), [], 0
    for _ in range(2000):
        key, action = (rng.choice("mn"), rng.choice("abcd")), rng.choice(["put", "put", "get", "remove"])
        found = [entry for entry in plain if entry[0] == key]
        plain = [entry for entry in plain if entry[0] != key]
        assert (key in cache) == bool(found)
        if action == "put":
            plain.append((key, sized(rng.randint(1, 6))))
            cache.put(*key, plain[-1][1])
            while len(plain) > 4 or sum(4 * len(each["weight"]) for _, each in plain) > 48:
                plain, evicted = plain[1:], evicted + 1
        elif action == "remove":
            assert cache.remove(*key) == bool(found)
        elif found:
            assert cache.get(*key) is found[0][1]
            plain += found
        assert cache.keys() == [key for key, _ in plain] and len(cache) == len(plain)
        assert (cache.stats.bytes, cache.stats.evictions) == (sum(each.nbytes for _, each in plain), evicted)
    cache.clear()
    assert (cache.keys(), cache.stats.bytes) == ([], 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: LoraAdapterCache(0), SettingError, "max_adapters must be a whole number"),
        (lambda _: LoraAdapterCache(max_bytes="1GB"), SettingError, "max_bytes must be a whole number"),
        (lambda _: LoraAdapterCache(loader="adapters"), SettingError, "loader must be a function"),
        (lambda _: LoraAdapterCache(loader=lambda *_: None).get("m", "b"), SettingError, "loader does not know it"),
        (lambda cache: cache.get("other", "a"), SettingError, "no adapter named 'a' for 'other'.*set a loader"),
        (lambda cache: cache.get("m", 7), SettingError, "must be text"),
        (lambda cache: cache.put("m", "a", sized(3)), InputError, "takes 12 bytes, and max_bytes is 8"),
        (lambda cache: cache.put("m", "a", dict(sized())), SettingError, r"AdapterWeights\(tensors, config\)"),
        (lambda cache: cache.put("m", "a", "no/such/folder"), InputError, "not an adapter's folder"),
        (lambda _: AdapterWeights({"weight": [0.0]}, LoraConfig()), SettingError, "a dict of tensors"),
        (lambda _: AdapterWeights({}, {"r": 8}), SettingError, "needs settings"),
        (lambda _: AdapterWeights({}, LoftQConfig()), SettingError, "as its folder"),
        (lambda cache: cache.attach("a name", "m"), SettingError, "takes a torch module"),
        (lambda cache: cache.attach(tuned(), "m"), SettingError, "Attach its base model"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(call, error, message):
    cache, held = LoraAdapterCache(max_bytes=8), sized()
    cache.put("m", "a", held)
    with pytest.raises(error, match=message):
        call(cache)
    assert cache.get("m", "a") is held


class SlowLoader:
    """Its first load lasts until it is told to end."""

    def __init__(self, outcome=sized):
        self.calls, self.outcome, self.began, self.may_end = 0, outcome, threading.Event(), threading.Event()

    def __call__(self, *_):
        self.calls += 1
        if self.began.is_set():
            return sized()
        self.began.set()
        assert self.may_end.wait(PATIENCE)
        return self.outcome()


@pytest.mark.parametrize("fails", [False, True])
def test_threads_that_miss_together_share_one_load_and_hold_up_no_other(fails):
    loader = SlowLoader((lambda: 1 / 0) if fails else sized)
    cache = LoraAdapterCache(loader=loader)
    with ThreadPoolExecutor(16) as pool:
        waiting = [pool.submit(cache.get, "m", "slow") for _ in range(16)]
        assert loader.began.wait(PATIENCE)
        while cache.stats.misses < 16:
            loader.may_end.wait(0.001)
        assert cache.get("m", "quick") is cache.get("m", "quick")
        loader.may_end.set()
    assert loader.calls == 2
    if fails:
        assert all(isinstance(each.exception(), ZeroDivisionError) for each in waiting)
        assert cache.get("m", "slow").nbytes == 4 and loader.calls == 3
    else:
        assert {each.result() for each in waiting} == {cache.get("m", "slow")}
        assert (cache.stats.hits, cache.stats.misses, cache.stats.loads) == (2, 17, 2)


@pytest.mark.parametrize("change", ["put", "remove", "clear"])
def test_a_load_that_was_overtaken_is_not_kept(change):
    loader = SlowLoader(lambda: sized(9))
    cache = LoraAdapterCache(loader=loader)
    with ThreadPoolExecutor(1) as pool:
        early = pool.submit(cache.get, "m", "a")
        assert loader.began.wait(PATIENCE)
        getattr(cache, change)(*{"put": ("m", "a", sized()), "remove": ("m", "a"), "clear": ()}[change])
        loader.may_end.set()
    assert (early.result().nbytes, cache.get("m", "a").nbytes) == (36, 4)


def test_each_kind_of_source_is_served_as_it_was_when_put(tmp_path):
    models, cache = [tuned(seed) for seed in range(4)], LoraAdapterCache()
    expected = torch.stack([models[row](IDS).logits[row] for row in range(3)])
    for number, model in enumerate(models):
        model.save_adapters(tmp_path / str(number))
    tensors = load_file(tmp_path / "2" / WEIGHTS)
    cache.put("m", "folder", tmp_path / "0")
    cache.put("m", "model", models[1])
    cache.put("m", "tensors", AdapterWeights(tensors, models[2].peft_config["default"]))
    shutil.copyfile(tmp_path / "3" / WEIGHTS, tmp_path / "0" / WEIGHTS)
    for tensor in [*tensors.values(), *trainable(models[1]).values()]:
        tensor.data.zero_()
    served = cache.attach(llm(), "m")
    close(served(IDS, adapter_names=["folder", "model", "tensors"]).logits, expected)
    assert_identical(served(IDS).logits, llm()(IDS).logits)


def test_the_same_name_is_another_adapter_for_another_model():
    cache, models = LoraAdapterCache(), {"llama": tuned(), "gpt2": with_lora(llm("gpt2").eval())}
    for kind, model in models.items():
        cache.put(kind, "a", model)
    for kind, model in models.items():
        close(cache.attach(llm(kind), kind)(IDS, adapter_names="a").logits, model(IDS).logits)


def test_a_request_keeps_its_version_and_memory_is_freed_after_it():
    old, new, cache = tuned(), tuned(1), LoraAdapterCache(1)
    cache.put("m", "a", old)
    served, tensor = cache.attach(llm(), "m"), weakref.ref(next(iter(cache.get("m", "a").values())).untyped_storage())

    def replace(_, scores):
        cache.put("m", "a", new)
        close(served(IDS, adapter_names="a").logits, new(IDS).logits)
        return scores

    during = served.generate(IDS, adapter_names="a", max_new_tokens=4, logits_processor=[replace])
    assert torch.equal(during, old.generate(IDS, max_new_tokens=4))
    gc.collect()
    assert tensor() is None
    pinned = cache.get("m", "a")
    cache.put("m", "a", old)
    mixed = served(IDS[:2], adapter_names=[pinned, "a"]).logits
    close(mixed, torch.cat([new(IDS[:1]).logits, old(IDS[1:2]).logits]))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: with_lora(llm(intermediate_size=40)), "has the shape"),
        (lambda: with_lora(llm(num_hidden_layers=1)), "it lacks"),
        (lambda: with_lora(llm(num_hidden_layers=3)), "there is no place for"),
        (lambda: with_lora(llm("gpt2")), "nothing matches"),
        (lambda: with_lora(llm(attention_bias=True), bias_mode="all"), "trains the model's biases"),
    ],
)
def test_an_adapter_that_does_not_fit_fails_its_own_requests_only(source, message):
    cache, good = LoraAdapterCache(), with_lora(llm(attention_bias=True).eval())
    cache.put("m", "good", good)
    cache.put("m", "bad", source())
    served = cache.attach(llm(attention_bias=True), "m", check_base=False)
    for _ in range(2):
        with pytest.raises(InputError, match=f"does not fit this model: .*{message}"):
            served(IDS, adapter_names="bad")
        close(served(IDS, adapter_names="good").logits, good(IDS).logits)


def test_the_model_is_guarded_while_attached_and_comes_back_plain(tmp_path):
    base, cache = llm(), LoraAdapterCache()
    before = weights(base), list(trainable(base))
    cache.put("m", "a", tuned())
    served = cache.attach(base, "m")
    for call in (
        lambda: PeftModel(base, LoraConfig()),
        lambda: cache.attach(base, "m"),
        lambda: save_model(served, tmp_path),
        lambda: served.save_pretrained(tmp_path),
    ):
        with pytest.raises(SettingError):
            call()
    served(IDS, adapter_names="a")
    assert served.config is base.config and served.unload() is base
    assert_identical(weights(base), before[0])
    assert list(trainable(base)) == before[1]
    with pytest.raises(SettingError, match="was unloaded"):
        served(IDS, adapter_names="a")
    close(with_lora(base)(IDS).logits, tuned()(IDS).logits)


def test_16_threads_and_100_adapters_in_a_cache_of_4(tmp_path):
    """Each name has two versions. A row must be wholly one of those of its own name, as one thread computes them."""
    prompt, settings = IDS[:1], {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    model, expected, rng = with_lora(llm(num_hidden_layers=1).eval()), {}, random.Random(0)
    for number in range(200):
        targets = rng.choice(["all-linear", ["q_proj", "v_proj"], ["up_proj", "lm_head"]])
        model.add_adapter("next", LoraConfig(r=rng.choice([2, 4]), target_modules=targets))
        model.set_active_adapter("next")
        for weight in trainable(model).values():
            weight.data.normal_(std=0.1)
        model.save_adapters(tmp_path / f"{number // 2}-{number % 2}")
        expected.setdefault(str(number // 2), []).append(torch.cat(model.generate(prompt, **settings).logits))
        model.delete_adapter("next")
    expected[None] = [torch.cat(model.generate(prompt, **settings).logits)]
    cache = LoraAdapterCache(4, loader=lambda _, name: tmp_path / f"{name}-0")
    served, start = cache.attach(llm(num_hidden_layers=1), "m"), threading.Barrier(16)

    def client(seed):
        rng, versions = random.Random(seed), []
        start.wait(PATIENCE)
        for turn in range(7):
            names = [str((7 * seed + turn) % 100), *rng.choices([None, "0", "1", str(rng.randrange(100))], k=2)]

            def meddle(_, scores, names=names):
                name = rng.choice([name for name in names if name])
                cache.put("m", name, tmp_path / f"{name}-1") if rng.random() < 0.7 else cache.remove("m", name)
                assert len(cache) <= 4
                return scores

            result = served.generate(prompt.expand(3, -1), adapter_names=names, logits_processor=[meddle], **settings)
            for name, logits in zip(names, torch.stack(result.logits, 1), strict=True):
                same = [torch.allclose(logits, each, rtol=1e-4, atol=1e-4) for each in expected[name]]
                assert sum(same) == 1, name
                versions.append(same.index(True))
        return versions

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(16) as pool:
            seen = {version for versions in pool.map(client, range(16)) for version in versions}
    finally:
        sys.setswitchinterval(interval)
    assert seen == {0, 1} and cache.stats.evictions > 100
