"""The experiment on curation means something only if its sets are apart as it says."""

import runpy
from collections import Counter
from pathlib import Path


def test_only_the_planted_rows_repeat_or_leak(data):
    module = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "damaged_corpus.py"))
    corpus, text_of = module["build"](data), module["text_of"]
    clean, planted = (Counter(map(text_of, rows)) for rows in (corpus.clean, corpus.planted))
    assert {planted[text_of(row)] for row in corpus.leaked} == {4}
    assert (clean + planted).keys().isdisjoint(map(text_of, corpus.held_out + corpus.never_leaked))
    assert clean.keys().isdisjoint(map(text_of, corpus.leaked))
    copies = [row for row in corpus.planted if "copy" in row["kind"]]
    assert len(copies) == 448 and all((text_of(row) in clean) == (row["kind"] == "exact copy") for row in copies)
