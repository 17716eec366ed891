"""What transformers has renamed between the versions that we support, under the name that the installed one wants."""

import inspect

import transformers

CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaForCausalLM.forward).parameters else "past_key_values"


def enable_checkpointing(model, settings=None):
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)(settings)
