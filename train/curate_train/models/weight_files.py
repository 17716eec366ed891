"""A saved model's safetensors files, read one tensor at a time."""

import json
from pathlib import Path

from safetensors import safe_open
from torch import Tensor
from transformers.utils.hub import cached_file

from curate.errors import InputError


class WeightFiles:
    def __init__(self, source: str, revision: str | None) -> None:
        def find(name: str) -> str | None:
            return cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=False)

        names = ["model.safetensors"]
        if not find(names[0]) and (index := find("model.safetensors.index.json")):
            names = sorted(set(json.loads(Path(index).read_text())["weight_map"].values()))
        self.files: dict[str, str] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for name in names:
            if (path := find(name)) is None:
                raise InputError(
                    f"{source} has no {name}, which quantising while loading needs. If its weights are in another "
                    "format, load it without quantize, and let QLoraConfig quantise it."
                )
            with safe_open(path, "pt") as opened:
                for key in opened.keys():  # noqa: SIM118
                    self.files[key], self.shapes[key] = path, tuple(opened.get_slice(key).get_shape())

    def read(self, key: str) -> Tensor:
        with safe_open(self.files[key], "pt") as opened:
            # A view would hold a mapping of the whole file, and hundreds of those exceed a job's `ulimit`.
            tensor: Tensor = opened.get_tensor(key).clone()
        return tensor
