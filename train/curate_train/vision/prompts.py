"""A prompt's ids with the tokens of its images, as the model's processor would give them.

The processor never sees the row's text, in which it would take every spelling of a control token for that token.
"""

import json
import logging
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from curate.chat.messages import IMAGE, Message, Unusable, link_calls, read_messages, read_tools
from curate.errors import SettingError
from curate.tokens.chat_encoder import ChatEncoder
from curate.tokens.quoting import NONCE
from curate.tokens.template import ChatTemplate
from curate.tokens.tokenizer import load_tokenizer, sha256
from curate_train.vision.images import BadImage, decoded

log = logging.getLogger("curate")
_SPELT = f"{NONCE}image"
_KEPT_PIXELS = 16
# Many of these models' templates take content only as a list of parts.
_AS_PARTS = (
    "{% set turned = namespace(messages=[]) %}{% for each in messages %}"
    "{% set parts = [{'type': 'text', 'text': each['content']}] if each['content'] is string else each['content'] %}"
    "{% set turned.messages = turned.messages + [dict(each, content=parts)] %}"
    "{% endfor %}{% set messages = turned.messages %}"
)


class Processed(NamedTuple):
    """One image: its tokens, with the processor's marks around and between them, and the encoder's arguments."""

    ids: list[int]
    pixels: dict[str, Tensor]


class ImagePrompts:
    def __init__(self, processor: Any, tokenizer: Any) -> None:
        self._processor, name = processor, type(processor).__name__
        self.template = processor.chat_template or tokenizer.chat_template
        if not isinstance(self.template, str):
            raise SettingError(f"{name} has no chat template. Set processor.chat_template to Jinja text.")
        own = load_tokenizer(tokenizer)
        self._token = str(getattr(processor, "image_token", None))
        if self._token not in own.special:
            raise SettingError(f"{name} has no special token for images, so they cannot be told apart from text.")
        self.image_id: int = tokenizer.convert_tokens_to_ids(self._token)
        self._encoder = ChatEncoder(own, ChatTemplate(_AS_PARTS + self.template, tokens=own.tokens))
        self.processed = lru_cache(_KEPT_PIXELS)(self._processed)
        self._has_warned = False

    def identity(self) -> dict[str, str]:
        settings = json.dumps(self._processor.image_processor.to_dict(), sort_keys=True, default=str)
        return {"hash of the processor's settings and template": sha256(settings + self.template)[:16]}

    def _processed(self, data: bytes) -> Processed:
        picture = decoded(data)
        try:
            found = self._processor(text=self._token, images=[picture], add_special_tokens=False, return_tensors="pt")
        except ValueError as error:
            raise BadImage(f"is refused by the processor: {error}. Replace it, or drop the row") from error
        # The second marks the tokens that see one another.
        if "cross_attention_mask" in found or ("token_type_ids" in found and found["token_type_ids"].any()):
            raise SettingError(f"{type(self._processor).__name__} asks for an attention to images that is not causal.")
        of_text = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
        return Processed(found["input_ids"][0].tolist(), {name: found[name] for name in found if name not in of_text})

    def ids(self, messages: list[Message], tools: Any, images: Sequence[Processed], origin: str) -> list[int]:
        """`messages` come from `read_prompt`."""
        marks = sum(message["content"].count(IMAGE) for message in messages)
        if images and not marks:
            asking = next((message for message in messages if message["role"] == "user"), messages[0])
            asking["content"] = IMAGE * len(images) + asking["content"]
        elif images and marks != len(images):
            raise Unusable(
                "malformed",
                f"it has {len(images)} images, and {IMAGE} {marks} times, so their places are not known. Text that "
                f"spells {IMAGE} beside an image must reach the trainer in a text part, without the formatter",
            )
        elif marks and not images and not self._has_warned:
            self._has_warned = True
            log.warning(f"{origin} has no images, so {IMAGE} in its prompt stays text. Other such rows are not named.")
        turns = [message | {"content": _parts(message["content"], bool(images))} for message in messages]
        rendered = self._encoder.render(turns, read_tools(tools), prompt=True)
        ids: list[int] = self._encoder.encode([rendered])[0].ids.tolist()
        if (written := ids.count(self.image_id)) != len(images):
            problem = f"the processor's chat template wrote {self._token} {written} times for its {len(images)} images"
            raise Unusable("template_refused", problem)
        blocks = iter(images)
        return [each for token in ids for each in (next(blocks).ids if token == self.image_id else [token])]


def read_prompt(prompt: Any, images: Any) -> tuple[list[Message], list[Any]]:
    """A row's messages, and its images: those of its image parts, as in the formatter, or else its own."""
    if not isinstance(prompt, str | list) or not prompt:
        raise Unusable("no_prompt", "it has no prompt")
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(map(_text_kept, prompt))
    addresses: list[str] = []
    messages = read_messages(given, addresses)
    link_calls(messages)
    images = addresses or ([] if images is None else images if isinstance(images, list) else [images])
    if not images and any(
        _has_parts(one) and IMAGE in read["content"] for one, read in zip(given, messages, strict=True)
    ):
        raise Unusable("malformed", "its prompt has an image part, and `images` is empty")
    return messages, images


def _has_parts(message: Any) -> bool:
    return isinstance(message, dict) and isinstance(message.get("content"), list)


def _text_kept(message: Any) -> Any:
    """Among parts only an image part is an image, whatever the text spells."""

    def kept(part: Any) -> Any:
        if isinstance(part, dict) and isinstance(part.get("text"), str):
            return part | {"text": kept(part["text"])}
        return part.replace(IMAGE, _SPELT) if isinstance(part, str) else part

    return message | {"content": list(map(kept, message["content"]))} if _has_parts(message) else message


def _parts(content: str, has_images: bool) -> list[dict[str, str]]:
    texts = content.split(IMAGE) if has_images else [content]
    parts = []
    for place, text in enumerate(texts):
        if place:
            parts.append({"type": "image"})
        if text or len(texts) == 1:
            parts.append({"type": "text", "text": text.replace(_SPELT, IMAGE)})
    return parts
