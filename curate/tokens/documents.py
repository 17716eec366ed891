"""Documents to ids."""

import numpy as np
import pyarrow as pa

from curate.buffers import lists
from curate.errors import SettingError
from curate.tokens.tokenizer import Tokenizer


def encode_documents(tokenizer: Tokenizer, texts: pa.Array, rendered: bool) -> pa.Array:
    """Each starts as the tokenizer starts a text, and ends with one EOS. What a template rendered is already whole."""
    if rendered:
        return lists(*tokenizer.encoder.encode(texts))
    before, after = tokenizer.wrapping
    eos = tokenizer.id_of("eos_token")
    if eos is not None and eos not in after:
        after = [*after, eos]
    if not after:
        raise SettingError(
            f"Tokenize: {tokenizer.name} has no end-of-text token to put after a document. "
            "Give a model's folder whose tokenizer_config.json has an `eos_token`."
        )
    values, offsets = tokenizer.encode_plain(texts)
    places = np.stack([offsets[:-1]] * len(before) + [offsets[1:]] * len(after), axis=1).ravel()
    values = np.insert(values, places, np.tile(before + after, len(texts)))
    return lists(values, offsets + np.arange(len(offsets)) * (len(before) + len(after)))
