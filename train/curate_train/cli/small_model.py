"""A Llama that is small enough to train from random weights on a CPU."""

from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

HEAD_WIDTH = 32


def small_llama(vocab_size: int, width: int, layers: int, seed: int, **settings: Any) -> LlamaForCausalLM:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // HEAD_WIDTH}
    fixed = {"tie_word_embeddings": True, "bos_token_id": None, "eos_token_id": None}
    config = LlamaConfig.from_dict(
        {"vocab_size": vocab_size, "num_hidden_layers": layers, **sizes, **fixed, **settings}
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return LlamaForCausalLM(config)
