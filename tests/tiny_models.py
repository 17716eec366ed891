"""Small models with random weights, saved as folders. Their words are w0 to w199."""

import json
import random

WORDS = [f"w{number}" for number in range(200)]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
CHAT = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def sentences(count, low=3, high=20, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(low, high))) for _ in range(count)]


def _tokenizer(wrapped, **settings):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    marks = ["<system>", "<user>", "<assistant>", "<end>"]
    vocabulary = [*SPECIAL, *marks, *WORDS, "User:", "Assistant:"]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(vocabulary)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(SPECIAL + marks)
    if wrapped:
        backend.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", None, [("[CLS]", 2), ("[SEP]", 3)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="[UNK]", **settings)


def _saved(folder, head, kind, tokenizer, **settings):
    import torch
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    usual = {"vocab_size": 210, "max_position_embeddings": 32, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(kind, **sizes | usual | settings)
    torch.manual_seed(0)
    getattr(transformers, head).from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def classifier(folder, labels=("fine", "toxic", "spam"), kind="bert", **settings):
    tokenizer = _tokenizer(kind != "llama")
    return _saved(
        folder, "AutoModelForSequenceClassification", kind, tokenizer, id2label=dict(enumerate(labels)), **settings
    )


def encoder(folder, pooling=None, modules=("Pooling",), **settings):
    _saved(folder, "AutoModel", "bert", _tokenizer(True, pad_token="[PAD]"), **settings)
    if pooling:
        listed = [("Transformer", ""), *((name, f"{n}_{name}") for n, name in enumerate(modules, 1))]
        listed = [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{name}"}
            for n, (name, path) in enumerate(listed)
        ]
        (folder / "modules.json").write_text(json.dumps(listed))
        (folder / "1_Pooling").mkdir()
        flags = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}
        (folder / "1_Pooling" / "config.json").write_text(json.dumps(flags))
    return folder


def language_model(folder, chat_template=CHAT):
    tokenizer = _tokenizer(False, bos_token="[CLS]", eos_token="<end>", chat_template=chat_template)
    return _saved(folder, "AutoModelForCausalLM", "llama", tokenizer)


def masked_language_model(folder):
    return _saved(folder, "AutoModelForMaskedLM", "bert", _tokenizer(True))


def tagger(folder):
    labels = dict(enumerate(["O", "B-PER", "B-LOC"]))
    return _saved(folder, "AutoModelForTokenClassification", "bert", _tokenizer(True), id2label=labels)
