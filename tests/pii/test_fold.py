import html
import json
import unicodedata
from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from curate.buffers import string_parts, to_arrow
from curate_kernels.cpu.identifiers import fold
from curate_kernels.cpu.text import padded


def folded(texts):
    result = fold(padded(*string_parts(to_arrow(texts))))
    data, offsets = result.text
    return [data[a:b].tobytes().decode() for a, b in pairwise(offsets)], result


@given(st.lists(st.text("an1 \n\t/éж中", max_size=12), min_size=1, max_size=5))
def test_json_escapes_are_undone_and_positions_lead_back(texts):
    escaped = [json.dumps(text)[1:-1] for text in texts]
    plain, result = folded(escaped)
    assert plain == texts
    whole = "".join(texts)
    prefixes = [whole[:length] for length in range(len(whole) + 1)]
    places = result.original(np.array([len(prefix.encode()) for prefix in prefixes]))
    assert places.tolist() == [len(json.dumps(prefix)) - 2 for prefix in prefixes]


def test_other_digits_and_full_width_forms_become_ascii():
    wide, digits = "".join(map(chr, range(0xFF01, 0xFF5F))), "٠١٩۰۵۹०५९"
    assert folded([wide, digits])[0] == [
        unicodedata.normalize("NFKC", wide),
        "".join(str(unicodedata.digit(digit)) for digit in digits),
    ]


def test_an_escape_does_not_reach_into_the_next_string():
    texts = ["a\\", "n", "%4", "0", "\\u00", "e9", "&#6", "4;", "&nbs", "p;", "&#64", ";", "&#;", "&#x;", "&#128512;"]
    assert folded(texts)[0] == texts


@given(st.lists(st.tuples(st.sampled_from("a@.-1 é中"), st.sampled_from(["&#{};", "&#x{:x};", "&#X{:04X};"]))))
def test_numbered_entities_are_undone(letters):
    text = "a&b" + "".join(form.format(ord(letter)) for letter, form in letters)
    assert folded([text, "1&nbsp;2"])[0] == [html.unescape(text), "1 2"]
