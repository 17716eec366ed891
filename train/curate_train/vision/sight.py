"""Images as tokens beyond the vocabulary, whose embeddings are the images' features.

So the code for text serves unchanged: a group shares its prompt, and prompts with different images share nothing
after the first of them. A model for which this is not the same as its own forward pass is refused.
"""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from curate.errors import SettingError
from curate_train.models.parts import agree, evaluating, transformer_of
from curate_train.vision.prompts import ImagePrompts


class Sight:
    """One model's view of images. `try_out` comes first."""

    def __init__(self, model: nn.Module, prompts: ImagePrompts) -> None:
        self._model, self._transformer, self._prompts = model, transformer_of(model), prompts
        self.encoder_trains = True
        self._kept: dict[bytes, Tensor] = {}

    def forget(self) -> None:
        self._kept.clear()

    def try_out(self) -> None:
        """Compare with the model's own forward pass, and find out whether any weight before the features trains."""
        image, device = _noise(), next(self._model.parameters()).device
        ids, pixels = self._prompts.processed(image)
        row = torch.tensor([*ids, *(token for token in range(5) if token != self._prompts.image_id)])
        with evaluating(self._model):
            # No backward pass follows, so nothing is saved for one.
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda each: each):
                features = self._encoded(image)
            self.encoder_trains, self._kept = features.requires_grad, {image: features.detach()}
            with torch.no_grad():
                own = self._model(input_ids=row[None].to(device), **self._on_device(pixels), use_cache=False).logits
                with self.showing([row], [[image]]) as (shown,):
                    ours = self._model(input_ids=shown[None].to(device), use_cache=False).logits
        self.forget()
        if not agree(ours, own):
            raise self._refusal()

    def _refusal(self) -> SettingError:
        return SettingError(
            f"{type(self._transformer).__name__} does more with an image than to put its features in the place of its "
            "tokens, or the processor is not its own. Use a model that is built like SmolVLM, Idefics3 or LLaVA."
        )

    def _on_device(self, pixels: dict[str, Tensor]) -> dict[str, Tensor]:
        weight = self._transformer.get_input_embeddings().weight
        return {name: each.to(weight if each.is_floating_point() else weight.device) for name, each in pixels.items()}

    def _encoded(self, image: bytes) -> Tensor:
        """[tokens, width]. Each image goes alone, so that its features do not depend on the others."""
        ids, pixels = self._prompts.processed(image)
        output = self._transformer.get_image_features(**self._on_device(pixels), return_dict=True).pooler_output
        features = torch.cat([part.reshape(-1, part.shape[-1]) for part in output])
        if features.shape != (
            ids.count(self._prompts.image_id),
            self._transformer.get_input_embeddings().embedding_dim,
        ):
            raise self._refusal()
        return features

    def _features(self, image: bytes) -> Tensor:
        if (features := self._kept.get(image)) is None:
            features = self._encoded(image)
            if not self.encoder_trains:
                self._kept[image] = features
        return features

    @contextmanager
    def showing(self, prompts: Iterable[Tensor], images: Sequence[Sequence[bytes]]) -> Iterator[list[Tensor]]:
        """The prompts with new ids for their images' tokens, which the model understands while this is open."""
        embedding = self._transformer.get_input_embeddings()
        features = {image: self._features(image) for image in dict.fromkeys(each for own in images for each in own)}
        if not features:
            yield list(prompts)
            return
        table, first = torch.cat(list(features.values())), len(embedding.weight)
        runs = dict(
            zip(features, (first + torch.arange(len(table))).split([*map(len, features.values())]), strict=True)
        )
        shown = [
            ids.masked_scatter(ids == self._prompts.image_id, torch.cat([runs[image] for image in own])) if own else ids
            for ids, own in zip(prompts, images, strict=True)
        ]
        asked: list[Tensor] = []

        def before(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            asked.append(arguments[0])
            return arguments[0].masked_fill(arguments[0] >= first, self._prompts.image_id)

        def after(_: nn.Module, __: object, embedded: Tensor) -> Tensor:
            ids = asked.pop()
            # With no shape that depends on the ids, so that sampling can record it.
            return torch.where((ids >= first)[..., None], table[(ids - first).clamp(min=0)].to(embedded), embedded)

        with embedding.register_forward_pre_hook(before, prepend=True), embedding.register_forward_hook(after):
            yield shown


def _noise() -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 32, 3), dtype=np.uint8)).save(file, "PNG")
    return file.getvalue()
