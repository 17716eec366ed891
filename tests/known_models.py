"""The shapes of published models, as configs. No weights exist."""

from functools import cache

from transformers import AutoConfig

from curate_train.planning.anatomy import anatomy_of

_NAMES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_SHAPES = {
    "llama-7b": ("llama", (32000, 4096, 11008, 32, 32), {}),
    "llama-70b": ("llama", (32000, 8192, 28672, 80, 64), {"num_key_value_heads": 8}),
    "qwen2-7b": ("qwen2", (152064, 3584, 18944, 28, 28), {"num_key_value_heads": 4}),
    "gemma2-2b": ("gemma2", (256000, 2304, 9216, 26, 8), {"num_key_value_heads": 4, "head_dim": 256}),
    "mixtral": ("mixtral", (32000, 4096, 14336, 32, 32), {"num_key_value_heads": 8}),
    "smol-135m": ("llama", (49152, 576, 1536, 30, 9), {"num_key_value_heads": 3, "tie_word_embeddings": True}),
}


def config_of(name):
    if name == "gpt2":
        return AutoConfig.for_model("gpt2")
    family, sizes, more = _SHAPES[name]
    return AutoConfig.for_model(family, **dict(zip(_NAMES, sizes, strict=True)), **more, dtype="bfloat16")


@cache
def known(name):
    return anatomy_of(config_of(name))
