import pytest

from curate.io import memory
from curate_train.data import catalog, feed, orders


@pytest.fixture
def tiny_llama():
    import torch
    import transformers

    def build(attention="sdpa"):
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=64, initializer_range=0.2, attn_implementation=attention, **sizes)
        torch.manual_seed(0)
        return transformers.LlamaForCausalLM(config)

    return build


@pytest.fixture
def small_windows(monkeypatch):
    """A few hundred rows then take several blocks, windows, chunks and reads."""
    monkeypatch.setattr(memory, "SHARD_BYTES", 3000)
    monkeypatch.setattr(catalog, "WINDOW_BYTES", 6000)
    monkeypatch.setattr(orders, "CHUNK", 17)
    monkeypatch.setattr(feed, "_AHEAD_ROWS", 30)
