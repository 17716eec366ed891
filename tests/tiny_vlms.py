"""Tiny vision-language models from configs, with real processors, and a task that only the image answers."""

import io
import random

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from curate_train import VlmGRPOConfig, VlmGRPOTrainer

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200), "yellow": (200, 200, 40)}
SPECIAL = ["<unk>", "<pad>", "<end>", "<user>", "<assistant>", "<image>", "<fake_token_around_image>", "<global-img>"]
SPECIAL += ["<end_of_utterance>", "<row_1_col_1>", "<row_1_col_2>", "<row_2_col_1>", "<row_2_col_2>"]
WORDS = [*COLOURS, "what", "colour", "is", "this", "and", "<", "image", ">"]
# As LLaVA's, it takes only lists of parts.
TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {% for part in message.content %}"
    "{% if part.type == 'image' %}<image>{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %} <end>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
_LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}


def _processor(kind):
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(SPECIAL + WORDS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.add_special_tokens(SPECIAL)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>", eos_token="<end>"
    )
    if kind == "llava":
        pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
        settings = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        return transformers.LlavaProcessor(pixels, tokenizer, chat_template=TEMPLATE, **settings)
    pixels = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 32}, max_image_size={"longest_edge": 16}, do_image_splitting=False
    )
    return transformers.Idefics3Processor(pixels, tokenizer, image_seq_len=4, chat_template=TEMPLATE)


def vlm(kind="idefics3", seed=0):
    """Its weights are large, so that a wrong image or position shows in the logits."""
    text = {"model_type": "llama", "vocab_size": len(SPECIAL + WORDS), "num_hidden_layers": 2, "pad_token_id": 1}
    vision = {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8 if kind == "llava" else 4}
    own = {"vision_feature_layer": -1} if kind == "llava" else {"scale_factor": 2, "pad_token_id": 1}
    config = transformers.AutoConfig.for_model(
        kind, text_config=_LAYERS | text, vision_config=_LAYERS | vision, image_token_id=SPECIAL.index("<image>"), **own
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(std=0.15) if weight.ndim > 1 else weight.add_(0.1 * torch.randn_like(weight))
    model.processor = _processor(kind)
    return model


def picture(colour, seed=0, size=(16, 16)):
    """A PNG file's contents. No two are the same."""
    noise = np.random.default_rng(seed).integers(-30, 30, (size[1], size[0], 3))
    file = io.BytesIO()
    Image.fromarray((noise + COLOURS[colour]).astype(np.uint8)).save(file, "PNG")
    return file.getvalue()


def questions(count, seed=0, shuffled=False):
    """Every row has the same text."""
    rng = random.Random(seed)
    colours = [list(COLOURS)[number % len(COLOURS)] for number in range(count)]
    shown = rng.sample(colours, count) if shuffled else colours
    return [
        {"prompt": "<image>what colour is this", "images": [picture(seen, rng.randrange(1 << 30))], "answer": colour}
        for colour, seen in zip(colours, shown, strict=True)
    ]


def names_colour(completion, answer):
    return answer in completion


def varied(completion_ids):
    """Differs within nearly every group."""
    return sum(completion_ids) % 7


def trainer(model, keywords=None, **settings):
    usual = {"device": "cpu", "precision": "fp32", "progress": False, "learning_rate": 0.01, "lr_schedule": "constant"}
    config = VlmGRPOConfig(**usual | {"max_new_tokens": 4} | settings)
    return VlmGRPOTrainer(model, config, **{"reward": varied} | (keywords or {}))


def plain_descent(model, keywords=None, **settings):
    """Each step subtracts a tenth of the gradient."""
    keywords = {"optimizer": torch.optim.SGD, **(keywords or {})}
    return trainer(model, keywords, **{"learning_rate": 0.1, "max_grad_norm": None, "shuffle": False} | settings)


def plain_inputs(processor, row):
    """By transformers alone, from a prompt that is one text."""
    parts = [
        part for text in row["prompt"].split("<image>") for part in ({"type": "image"}, {"type": "text", "text": text})
    ]
    turns = [{"role": "user", "content": [part for part in parts[1:] if part.get("text") != ""]}]
    text = processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    images = [Image.open(io.BytesIO(each)).convert("RGB") for each in row["images"]]
    return dict(processor(text=text, images=images or None, add_special_tokens=False, return_tensors="pt"))


def plain_logprobs(model, inputs, reply):
    """By the model's own forward pass."""
    ids = torch.cat([inputs["input_ids"], torch.tensor([reply[:-1]], dtype=torch.long)], 1)
    pixels = {name: each for name, each in inputs.items() if name.startswith("pixel")}
    logits = model(input_ids=ids, **pixels, use_cache=False).logits[0, -len(reply) :].float()
    return logits.log_softmax(-1)[range(len(reply)), reply]
