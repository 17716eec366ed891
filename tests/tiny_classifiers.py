"""Small classifiers of images and of tokens, and labelled rows that they can learn."""

import random

import torch
import transformers
from torch import nn
from torch.nn import functional

from curate_train import FineTuneConfiguration


def settings(**own):
    usual = {"device": "cpu", "precision": "fp32", "progress": False, "learning_rate": 0.01, "num_epochs": 1}
    return FineTuneConfiguration(**usual | own)


def seeded(kind, *arguments, **keywords):
    torch.manual_seed(0)
    return kind(*arguments, **keywords)


class ConvNet(nn.Module):
    """Defined back to front, with one activation and one dropout layer that serve throughout."""

    def __init__(self, classes=3):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, classes))
        self.second = nn.Sequential(nn.Conv2d(6, 8, 3), nn.BatchNorm2d(8))
        self.first = nn.Sequential(nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.Dropout(0.1))
        self.relu, self.drop, self.pool = nn.ReLU(inplace=True), nn.Dropout(0.05), nn.AdaptiveAvgPool2d(1)

    def forward(self, images):
        x = functional.dropout(self.drop(self.relu(self.first(images))), 0.1, self.training)
        x = self.pool(self.relu(self.second(x)))
        return self.head(self.drop(x.view(len(x), -1)))


def stripes(count, kinds=(0, 1, 2), seed=0):
    """Noisy images of stripes, labelled by the place of their direction in `kinds`."""
    chance = torch.Generator().manual_seed(seed)
    labels = torch.randint(len(kinds), (count,), generator=chance)
    angles = (torch.tensor(kinds)[labels] * torch.pi / 6)[:, None, None]
    axis, phases = torch.arange(8.0), 6.3 * torch.rand(count, 1, 1, generator=chance)
    images = torch.sin(1.5 * (axis * angles.cos() + axis[:, None] * angles.sin()) + phases)
    return (images + 0.2 * torch.randn(images.shape, generator=chance))[:, None], labels


def text_classifier(kind="bert", **own):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 32}
    inner = {"distilbert": {"hidden_dim": 24}, "gpt2": {}}.get(kind, {"intermediate_size": 24})
    ids = {"vocab_size": 30, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "num_labels": 3}
    config = transformers.AutoConfig.for_model(kind, **sizes | inner | ids | {"initializer_range": 0.2} | own)
    return seeded(transformers.AutoModelForSequenceClassification.from_config, config)


def topics(count, seed=0):
    """Rows of 3 to 12 tokens. Each of three classes has its own nine words."""
    chance = random.Random(seed)
    return [
        {"input_ids": [1, *(3 + 9 * label + chance.randrange(9) for _ in range(chance.randint(2, 11)))], "label": label}
        for label in chance.choices(range(3), k=count)
    ]


def trained_names(model):
    return {name for name, weight in model.named_parameters() if weight.requires_grad}
