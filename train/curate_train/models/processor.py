"""A vision-language model's processor, which turns an image into pixels and into the tokens that stand for it."""

from importlib.util import find_spec
from typing import Any

from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.utils.hub import cached_file

from curate.errors import CurateError, InputError, install_hint
from curate_train.models.parts import transformer_of
from curate_train.models.tokenizer import source_of

_FILES = ("processor_config.json", "preprocessor_config.json")


def reads_images(config: Any) -> bool:
    """Whether transformers has this decoder only as a model of images and text."""
    kind = type(config)
    is_decoder = not config.is_encoder_decoder
    return is_decoder and kind not in MODEL_FOR_CAUSAL_LM_MAPPING and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def require_pillow() -> None:
    if find_spec("PIL") is None:
        raise CurateError(f"Vision-language models need Pillow. {install_hint('vision')}")


def load_processor(source: str, revision: str | None = None) -> Any:
    """None if the source has no processor. One that is there and does not load is an error."""
    require_pillow()
    from transformers import AutoProcessor

    try:
        if not any(
            cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=False) for name in _FILES
        ):
            return None
        return AutoProcessor.from_pretrained(source, revision=revision, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"The processor of {source} could not be loaded: {cause}") from error


def processor_of(model: nn.Module) -> Any:
    """The transformers model's attribute `processor`, which is filled from its source on first use. It may be None."""
    transformer = transformer_of(model)
    if not hasattr(transformer, "processor"):
        source = source_of(model)
        transformer.processor = source and load_processor(source)
    return transformer.processor
