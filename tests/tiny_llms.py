"""Tiny language models from configs, rows that they can learn, and plain references to compare training with.

Their weights are large, so that a wrong position or a leak between sequences shows in the logits.
"""

import random

import torch
import transformers
from torch.nn.functional import cross_entropy

from curate_train import Callback, LoraConfig, PeftModel, SFTConfig, SFTTrainingPipeline

VOCAB = 64
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_USUAL = {**_SIZES, "intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 128}
_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 6}
_SETTINGS = {
    "mistral": {**_USUAL, "sliding_window": 5},
    "gemma2": {**_USUAL, **_WINDOWS, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
    "gemma3_text": {**_USUAL, **_WINDOWS},
    "gpt2": {**_SIZES, "n_positions": 128, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "cohere": {**_USUAL, "logit_scale": 0.25},
    "granite": {**_USUAL, "logits_scaling": 4.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5},
    "bloom": _SIZES,
    "mamba": {"hidden_size": 32, "num_hidden_layers": 1, "state_size": 4},
    "lfm2": {**_USUAL, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
}


def llm(kind="llama", seed=0, **settings):
    """In training mode, as transformers builds it. `kind` is a model_type."""
    tokens = {"vocab_size": VOCAB, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **tokens | _SETTINGS.get(kind, _USUAL) | settings)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(std=0.15) if weight.ndim > 1 else weight.add_(0.1 * torch.randn_like(weight))
    return model


def with_lora(model, **settings):
    """With adapters that already change the output. New ones do not, and half of their gradients are zero."""
    adapted = PeftModel(model, LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings))
    return disturbed(adapted)


def disturbed(model):
    generator = torch.Generator().manual_seed(1)
    for weight in trainable(model).values():
        weight.data += 0.1 * torch.randn(weight.shape, generator=generator).to(weight)
    return model


def counting(count, seed=0):
    """Four random tokens, then targets that count on from the last of them. Token 0 and those from 32 never occur."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        prompt, length = [rng.randrange(1, 32) for _ in range(4)], rng.randint(1, 9)
        reply = [(prompt[-1] + step) % 31 + 1 for step in range(length)]
        rows.append({"input_ids": prompt + reply, "loss_mask": [False] * 4 + [True] * length})
    return rows


def trainable(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def gradients(model, loss):
    named = trainable(model)
    return dict(zip(named, torch.autograd.grad(loss, list(named.values()), materialize_grads=True), strict=True))


def assert_identical(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def logits_alone(model, ids):
    """By the model's own forward pass."""
    device = next(model.parameters()).device
    return model(input_ids=torch.tensor([ids], device=device), use_cache=False).logits[0, -len(ids) :].float()


def plain_loss(model, rows):
    """The mean over all targets, one row at a time."""
    terms = []
    for row in rows:
        logits = logits_alone(model, row["input_ids"])[:-1]
        ids, mask = (torch.tensor(row[name][1:], device=logits.device) for name in ("input_ids", "loss_mask"))
        terms.append(cross_entropy(logits, ids, reduction="none")[mask])
    return torch.cat(terms).mean()


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, run, record):
        if run.step == self.step:
            run.stop()


def sft(model, callbacks=(), optimizer=None, tokenizer=None, **settings):
    """A quiet trainer that computes the same on every machine. `optimizer` is a class, or the config's name for one."""
    if isinstance(optimizer, str):
        optimizer, settings = None, settings | {"optimizer": optimizer}
    usual = {"device": "cpu", "precision": "fp32", "progress": False, "learning_rate": 0.01, "num_epochs": 1}
    config = SFTConfig(**usual | settings)
    return SFTTrainingPipeline(model, config, callbacks=callbacks, optimizer=optimizer, tokenizer=tokenizer)
