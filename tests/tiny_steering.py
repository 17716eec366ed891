"""Conversations whose attributes show only in the reply, and a tiny model with a tokenizer for them."""

import random

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from curate_train import Attribute, AttributePredictorConfig, AttributePredictorTrainer
from tiny_llms import llm
from tiny_models import CHAT

TOPICS, GRADES, TONES = [f"topic{n}" for n in range(8)], ["poor", "fair", "fine"], ["kindly", "rudely"]
NAMES = ("quality", "toxicity")
ATTRIBUTES = [Attribute("quality", default=2, levels=[0, 1, 2]), Attribute("toxicity", default=0, levels=[0, 1])]
QUIET = {"device": "cpu", "precision": "fp32", "progress": False}


def tokenizer():
    marks = ["[UNK]", "<system>", "<user>", "<assistant>", "<end>"]
    levels = [f"{each.name}={level}" for each in ATTRIBUTES for level in each.levels]
    words = [*marks, "Attributes:", *levels, *TOPICS, *GRADES, *TONES]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(marks)
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="[UNK]", eos_token="<end>", chat_template=CHAT)


def model():
    made = llm()
    made.tokenizer = tokenizer()
    return made


def conversations(count, seed=0, labelled=True, shuffled=False):
    rng, rows = random.Random(seed), []
    for _ in range(count):
        quality, toxicity = rng.randrange(3), rng.randrange(2)
        question, answer = " ".join(rng.choices(TOPICS, k=rng.randint(1, 4))), f"{GRADES[quality]} {TONES[toxicity]}"
        row = {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        rows.append(row | {"quality": quality, "toxicity": toxicity})
    labels = [{name: row.pop(name) for name in NAMES} for row in rows]
    if shuffled:
        rng.shuffle(labels)
    return [row | own for row, own in zip(rows, labels, strict=True)] if labelled else rows


def predictor_trainer(model, optimizer=None, **settings):
    usual = {"attributes": NAMES, "learning_rate": 0.01, "num_epochs": 1, "batch_size": 16}
    return AttributePredictorTrainer(model, AttributePredictorConfig(**QUIET | usual | settings), optimizer=optimizer)
