"""Tiny models under the hub names that the manual uses, in a cache of the hub's own layout."""

import torch
import transformers

import tiny_llms
import tiny_models
import tiny_vlms
from curate import sample

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _tokenizer():
    return transformers.AutoTokenizer.from_pretrained(sample.TOKENIZER)


def language_model(folder, seed=0, chats=True, **sizes):
    tokenizer = _tokenizer()
    if not chats:
        tokenizer.chat_template = None
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    model = tiny_llms.llm(seed=seed, max_position_embeddings=8192, **ids, **sizes)
    with torch.no_grad():  # So that replies end after some tens of tokens, and not at their limit.
        model.model.embed_tokens.weight[:, 0] = 0.5
        model.lm_head.weight[tokenizer.eos_token_id] = 3 * torch.eye(model.config.hidden_size)[0]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def bert(folder, head="AutoModelForSequenceClassification", labels=("score",), layers=1):
    """Texts with different words get vectors that lie apart, and every label is unlikely."""
    tokenizer = _tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": layers}
    config = transformers.BertConfig(vocab_size=len(tokenizer), id2label=dict(enumerate(labels)), **sizes)
    config.problem_type = "multi_label_classification" if len(labels) > 1 else None
    torch.manual_seed(0)
    model = getattr(transformers, head).from_config(config)
    with torch.no_grad():
        model.base_model.embeddings.word_embeddings.weight.normal_()
        if hasattr(model, "classifier"):
            model.classifier.bias.fill_(-2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _vision_model(folder):
    model = tiny_vlms.vlm()
    model.save_pretrained(folder)
    model.processor.save_pretrained(folder)


MODELS = {
    CHAT: language_model,
    "HuggingFaceTB/SmolLM2-135M": lambda folder: language_model(folder, seed=1, chats=False),
    "HuggingFaceTB/SmolLM2-360M-Instruct": lambda folder: language_model(folder, seed=2, num_hidden_layers=3),
    "HuggingFaceTB/SmolVLM-256M-Instruct": _vision_model,
    "dslim/bert-base-NER": tiny_models.tagger,
    "sentence-transformers/all-MiniLM-L6-v2": lambda folder: bert(folder, "AutoModel", layers=6),
    "unitary/toxic-bert": lambda folder: bert(folder, labels=("toxic", "insult")),
}


def fill(cache):
    commit = "0" * 40
    for name, save in MODELS.items():
        repository = cache / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True)
        (repository / "refs" / "main").write_text(commit)
        save(repository / "snapshots" / commit)
    return cache
