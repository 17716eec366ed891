"""A different adapter in each row: ours, from the cache and from a PeftModel, against peft's adapter_names."""

import pytest
import torch
from torch.testing import assert_close

from curate.errors import InputError
from curate_train import AdapterWeights, LoraAdapterCache, LoraConfig, PeftModel
from tiny_llms import VOCAB, disturbed, llm

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
SETTINGS = {
    "a": {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"},
    "b": {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"},
    "c": {"r": 2, "lora_alpha": 7, "lora_dropout": 0.3},
    "d": {"r": 3, "target_modules": ["lm_head"]},
}
NAMES = ["b", "a", None, "d", "c", "a"]
IDS = torch.randint(1, VOCAB, (6, 5), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": IDS, "attention_mask": (torch.arange(5) >= torch.tensor([0, 2, 1, 0, 3, 0])[:, None]).long()}


@pytest.fixture(scope="module")
def peft():
    return pytest.importorskip("peft")


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_same_logits_and_tokens(peft, kind, tmp_path):
    theirs = peft.get_peft_model(llm(kind), peft.LoraConfig(task_type="CAUSAL_LM"))
    for name, settings in SETTINGS.items():
        theirs.add_adapter(name, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
        theirs.set_adapter(name)
        disturbed(theirs)
    theirs.eval().save_pretrained(tmp_path)
    own = PeftModel(llm(kind).eval(), LoraConfig())
    for name in SETTINGS:
        own.load_adapters(tmp_path / name, name)
    served = LoraAdapterCache(2, loader=lambda _, name: tmp_path / name).attach(llm(kind), kind)
    their_names, real = [name or "__base__" for name in NAMES], BATCH["attention_mask"].bool()
    expected = theirs(**BATCH, adapter_names=their_names).logits[real]
    for ours in (own, served):
        assert_close(ours(**BATCH, adapter_names=NAMES).logits[real], expected, rtol=1e-4, atol=1e-4)
    for beams in ({}, {"num_beams": 3, "num_return_sequences": 2}):
        expected = theirs.generate(**BATCH, adapter_names=their_names, max_new_tokens=4, **beams)
        for ours in (own, served):
            assert torch.equal(ours.generate(**BATCH, adapter_names=NAMES, max_new_tokens=4, **beams), expected)


def test_pefts_state_dict_is_served_on_its_own_base_only(peft):
    theirs = disturbed(peft.get_peft_model(llm(), peft.LoraConfig(**SETTINGS["d"]))).eval()
    cache = LoraAdapterCache()
    cache.put("m", "d", AdapterWeights(peft.get_peft_model_state_dict(theirs), LoraConfig(**SETTINGS["d"])))
    assert_close(cache.attach(llm(), "m")(IDS, adapter_names="d").logits, theirs(IDS).logits)
    with pytest.raises(InputError, match="differs from the model's own"):
        cache.attach(llm(seed=1), "m")(IDS, adapter_names="d")
