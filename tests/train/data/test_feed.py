import gc
import json
import shutil
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from curate import CurateError, Map, Pipeline, StratifiedSplitter, Tokenize, read
from curate.sample import __file__ as sample_file
from curate_train.data import catalog, splits
from curate_train.data.feed import has_split, open_feed
from curate_train.data.loaders import Loader, WeightedDataMixer
from loaded import folder, in_splits, rows, take

TOKENIZER = Path(sample_file).parent / "tokenizer"


def first_epoch(data, **settings):
    feed = open_feed(data, batch_size=7, **settings)
    return [number for _, _, numbers in take([feed], feed.steps_per_epoch) for number in numbers]


@pytest.fixture
def reads(monkeypatch):
    """The parts that are read, with the columns."""
    seen, original = [], splits._read_group
    monkeypatch.setattr(splits, "_read_group", lambda *call: seen.append((call[0], call[3])) or original(*call))
    return seen


def test_every_kind_of_data_gives_the_same_steps(tmp_path, monkeypatch):
    import datasets

    data = rows(50)
    dataset = datasets.Dataset.from_list(data)
    kinds = [pa.Table.from_pylist(data), dataset, datasets.DatasetDict(train=dataset), Pipeline(data), Loader(data)]
    expected = first_epoch(data, seed=3)
    assert sorted(expected) == list(range(50)) != expected != first_epoch(data, seed=4)
    for kind in (*kinds, folder(tmp_path, data, monkeypatch)):
        assert first_epoch(kind, seed=3) == expected
        assert has_split(kind, "train") and not has_split(kind, "validation")
        (batch,) = next(open_feed(kind, batch_size=2, shuffle=False).steps()).micro_batches
        assert batch.to_pylist() == [{**data[n], "_source": "<memory>", "_line": n + 1} for n in (0, 1)]
    assert first_epoch(dataset.select([9, 2, 4]), shuffle=False) == [9, 2, 4]
    messages = [{"role": "assistant", "content": None}]  # Arrow cannot cast a field that is always null.
    curated = datasets.Dataset.from_list([{"messages": messages, "_source": "a", "_line": n} for n in (7, 8)])
    (batch,) = next(open_feed(curated, batch_size=2, shuffle=False).steps()).micro_batches
    assert batch.to_pylist() == curated.to_list()


def test_an_object_store(s3, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert first_epoch(folder(f"{s3}/out", rows(40), monkeypatch)) == first_epoch(rows(40))


def test_splits_and_other_columns_of_rows_in_memory():
    data = [
        {"number": n, "prompt_ids": [n], "images": [b"\x89"], "tools": {f"key{n}": n}, "_split": "test" if n else None}
        for n in range(3)
    ]
    assert (first_epoch(data), first_epoch(data, split="test", shuffle=False)) == ([0], [1, 2])
    feed = open_feed(data, batch_size=1, rank=1, world_size=2)
    (empty,) = next(feed.steps()).micro_batches
    assert (len(empty), empty.schema) == (0, feed.schema)
    assert feed.schema.field("tools").type == pa.json_()


def test_a_live_pipeline_runs_once_until_its_input_changes(tmp_path, monkeypatch):
    runs, run = [], Pipeline.run
    monkeypatch.setattr(Pipeline, "run", lambda self, out, **settings: runs.append(out) or run(self, out, **settings))
    path = tmp_path / "in.jsonl"
    path.write_text("\n".join(map(json.dumps, rows(40))))
    pipeline = Pipeline(read(path), [StratifiedSplitter(train=0.75, validation=0.25, test=0)])
    assert has_split(pipeline, "validation") and not has_split(pipeline, "test")
    train, held_out = first_epoch(pipeline), first_epoch(Loader(pipeline), split="validation")
    assert (len(runs), len(held_out), sorted(train + held_out)) == (1, 10, list(range(40)))
    fingerprint = open_feed(pipeline, batch_size=1).fingerprint
    assert open_feed(Pipeline(pipeline.source, pipeline.stages), batch_size=1).fingerprint == fingerprint
    path.write_text("\n".join(map(json.dumps, rows(8))))
    assert len(first_epoch(pipeline)) == 6
    del pipeline
    gc.collect()
    assert not any(Path(out).parent.exists() for out in runs)


def test_vocabularies_are_reported_and_never_mixed(tmp_path, monkeypatch):
    from tokenizers import Tokenizer

    def tokenised(name, tokenizer):
        return folder(tmp_path / name, ["one two", "three"], monkeypatch, stages=[Tokenize(tokenizer)])

    changed = Tokenizer.from_file(str(TOKENIZER / "tokenizer.json"))
    changed.add_tokens(["<new>"])
    shutil.copytree(TOKENIZER, tmp_path / "changed")
    changed.save(str(tmp_path / "changed" / "tokenizer.json"))
    a, b = tokenised("a", TOKENIZER), tokenised("b", tmp_path / "changed")
    expected = Tokenize(TOKENIZER).facts()["vocabulary_sha256"]
    inner = WeightedDataMixer({"a": (a, 1), "plain": (rows(3), 1)})
    for data, name in ((a, str(a)), (inner, "a")):
        [(found, facts)] = open_feed(data, batch_size=1).token_facts
        assert (found, facts["vocabulary_sha256"]) == (name, expected)
    with pytest.raises(CurateError, match="Cannot mix inner/a and b"):
        open_feed(WeightedDataMixer({"inner": (inner, 1), "b": (b, 1)}), batch_size=1)


def test_the_fingerprint_follows_the_data_and_the_order(tmp_path, monkeypatch):
    out = folder(tmp_path / "out", rows(30), monkeypatch)
    feed = open_feed(out, batch_size=8)
    moved = shutil.move(out, tmp_path / "moved")
    assert open_feed(moved, batch_size=1, accumulation=2, rank=3, world_size=4).fingerprint == feed.fingerprint
    changed = folder(tmp_path / "other", rows(30, seed=1), monkeypatch)
    for data, settings in ((moved, {"seed": 1}), (moved, {"shuffle": False}), (changed, {})):
        with pytest.raises(CurateError, match="another order"):
            open_feed(data, batch_size=8, **settings).load_state_dict(feed.state_dict())
    with pytest.raises(CurateError, match="not the state"):
        feed.load_state_dict({"epoch": -1})
    with pytest.raises(CurateError, match=r"part-0.*replaced or damaged"):
        next(feed.steps())


def test_a_sorted_split_is_mixed_throughout_in_bounded_memory(tmp_path, monkeypatch, reads):
    out = folder(tmp_path, rows(4000), monkeypatch, part_bytes=10_000)
    monkeypatch.setattr(catalog, "WINDOW_BYTES", 70_000)
    feed = open_feed(out, batch_size=250)
    (shelf,) = feed.order.catalog.shelves
    order = np.concatenate(list(feed.order.chunks(0)))
    assert shelf.windows >= 5
    for stretch in order.reshape(-1, 250):
        assert np.bincount(stretch // 1000, minlength=4).min() > 250 / 4 / 2
    assert (np.abs(np.diff(order)) < 100).mean() < 0.1  # 0.05 in a uniform shuffle.
    reader = catalog.Reader(feed.order.catalog, feed.schema)
    for refs in order.reshape(-1, 250):
        assert reader.rows(refs)["number"].to_pylist() == refs.tolist()
        assert sum(map(len, reader._held[0].values())) < 2 * 4000 / shelf.windows
    assert max(Counter(path for path, _ in reads).values()) <= 4


def test_resuming_reads_none_of_the_skipped_parts(tmp_path, monkeypatch, reads):
    out = folder(tmp_path, rows(400), monkeypatch)
    monkeypatch.setattr("curate_train.data.feed._AHEAD_ROWS", 1)
    feed = open_feed(out, batch_size=10, shuffle=False)
    feed.load_state_dict({**feed.state_dict(), "epoch": 3, "row": 300})
    assert take([feed], 1) == [(3, False, list(range(300, 310)))]
    parts = sorted(map(str, (out / "data" / "train").iterdir()))
    assert 0 < len(reads) <= 3 and min(path for path, _ in reads) > parts[len(parts) // 2]


def test_loading_a_state_moves_open_steps_and_closing_stops_the_thread():
    feed = open_feed(rows(30), batch_size=4)
    start, steps, others = feed.state_dict(), feed.steps(), set(threading.enumerate())
    first, second = next(steps), next(steps)
    feed.load_state_dict(start)
    assert next(steps) == first != second
    threads = set(threading.enumerate()) - others
    feed.close()
    assert threads and not any(thread.is_alive() for thread in threads)


def test_data_that_will_not_do(tmp_path, monkeypatch):
    Pipeline(rows(3), [Map(dict)]).run(tmp_path / "lines", format="jsonl", workers=1, summary=False)
    for data, settings, message in (
        (tmp_path / "lines", {}, "format='parquet'"),
        (tmp_path / "absent", {}, "not the output folder"),
        (in_splits(rows(9)), {"split": "test"}, "no rows in the split 'test'.*'train', 'validation'"),
        ([], {}, "no rows at all"),
        (iter([]), {}, "Cannot load rows from a list_iterator"),
        (rows(3), {"rank": 2, "world_size": 2}, "rank"),
        (Loader(rows(3), batch_size=2), {}, "batch_size=2, and the trainer 1"),
        (Loader(rows(3), rank=1, world_size=2), {}, "rank=1"),
        (Loader(rows(3), split="train"), {"split": "validation"}, "split='train'"),
        (Loader(Loader(rows(3), seed=1), seed=2), {}, "seed=2 would have no effect"),
    ):
        with pytest.raises(CurateError, match=message):
            open_feed(data, batch_size=1, **settings)


def test_a_loaders_own_settings_win():
    data = in_splits(rows(20))
    assert first_epoch(Loader(data, seed=5), seed=1) == first_epoch(data, seed=5)
    pinned = Loader(data, split="validation", shuffle=False)
    assert first_epoch(pinned) == [0, 5, 10, 15]
    assert has_split(pinned, "train") and not has_split(Loader(data, split="train"), "validation")
