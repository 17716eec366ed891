import random

import pyarrow as pa
import pytest
import torch

from curate import CurateError, Pipeline, SequencePacker
from curate_train.data.batches import PackedSequence, PaddingFreeBatch


def batch_of(*rows, **settings):
    names = {name for row in rows for name in row}
    columns = {name: [row.get(name) for row in rows] for name in names}
    return PaddingFreeBatch.from_rows(pa.RecordBatch.from_pydict(columns), **settings)


PACK = {
    "input_ids": [5, 6, 7, 8, 9],
    "loss_mask": [True] * 5,
    "seq_lens": [3, 2],
    "_source": ["a", "b"],
    "_line": [4, 9],
}


def test_a_pack_worked_by_hand():
    batch = batch_of(PACK)
    assert batch.input_ids.dtype == torch.int64
    assert batch.position_ids.tolist() == [[0, 1, 2, 0, 1]]
    assert batch.labels.tolist() == [[-100, 6, 7, -100, 9]]
    assert (batch.cu_seqlens.tolist(), batch.num_targets, batch.origins) == ([0, 3, 5], 3, ("a:4", "b:9"))
    assert set(batch) == {"input_ids", "position_ids", "labels", "use_cache"}
    assert {name: value.tolist() for name, value in batch.padded(2).items()} == {
        "input_ids": [[5, 6, 7], [8, 9, 2]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
        "labels": [[-100, 6, 7], [-100, 9, -100]],
    }
    moved = batch.to("meta")
    assert {moved[name].device.type for name in ("input_ids", "position_ids", "labels")} == {"meta"}
    first, second = PackedSequence.from_rows(pa.RecordBatch.from_pylist([PACK, {**PACK, "seq_lens": [1, 4]}]))
    assert (first.position_ids.tolist(), second.position_ids.tolist()) == ([0, 1, 2, 0, 1], [0, 0, 1, 2, 3])


def test_each_row_follows_the_columns_that_it_has():
    batch = batch_of(
        {"input_ids": [1, 2, 3]},
        {"input_ids": [4, 5, 6], "labels": [-100, -100, 6]},
        {"input_ids": []},
        {"input_ids": [0, 7, 8, 0], "attention_mask": [0, 1, 1, 0], "labels": [0, 7, 8, 0]},
        {"input_ids": [1, 2, 3], "loss_mask": [True, True, False], "labels": [17]},
        {"input_ids": [1, 2, 3, 4], "seq_lengths": [2, 2], "completion_mask": [0, 0, 0, 1]},
    )
    assert batch.seq_lens == (3, 3, 2, 3, 2, 2)
    assert batch.labels.tolist() == [[-100, 2, 3, -100, -100, 6, -100, 8, -100, 2, -100, -100, -100, -100, 4]]
    assert batch.origins == tuple(f"<memory>:{line}" for line in (1, 2, 4, 5, 6, 6))


@pytest.mark.parametrize("kind", [pa.large_list(pa.int64()), pa.list_(pa.uint16(), 2), pa.list_(pa.int8())])
def test_any_list_of_integers_and_any_slice(kind):
    rows = pa.record_batch({"input_ids": pa.array([[1, 2], [3, 4], [5, 6]], kind)})
    assert PaddingFreeBatch.from_rows(rows[1:]).input_ids.tolist() == [[3, 4, 5, 6]]
    empty = PaddingFreeBatch.from_rows(rows[:0])
    assert (empty.input_ids.shape, empty.position_ids.shape, empty.num_targets) == ((1, 0), (1, 0), 0)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "hi"}, "no input_ids.*Tokenize"),
        ({"prompt_ids": [1]}, "preference"),
        ({"input_ids": "1 2"}, "lists of whole numbers"),
        ({"input_ids": [1, None]}, "holds a null"),
        ({"input_ids": [1, -100]}, "negative"),
        ({"input_ids": [1, 2], "loss_mask": [True]}, "differ in length"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "not shifted"),
        ({**PACK, "seq_lens": [3, 3]}, "a:4: seq_lens"),
        ({**PACK, "seq_lens": [1, 4]}, r"b:9: .* 4 tokens.*Tokenize\(max_length=3\).*max_seq_length"),
    ],
)
def test_rows_that_will_not_do(row, message):
    with pytest.raises(CurateError, match=message):
        batch_of(row, max_length=3)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_transformers_keeps_the_sequences_apart(attention, tiny_llama):
    model, rng = tiny_llama(attention), random.Random(0)
    rows = [{"input_ids": rng.choices(range(64), k=rng.randint(2, 9))} for _ in range(12)]
    packs = Pipeline(pa.Table.from_pylist(rows), [SequencePacker(max_length=16)]).collect()
    batch = PaddingFreeBatch.from_rows(pa.concat_batches(packs.to_batches()))
    alone = [torch.tensor([rows[int(origin.split(":")[1]) - 1]["input_ids"]]) for origin in batch.origins]
    packed = model(**batch)
    torch.testing.assert_close(packed.logits, torch.cat([model(ids).logits for ids in alone], 1))
    total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in alone)
    torch.testing.assert_close(packed.loss, total / batch.num_targets)
    torch.testing.assert_close(model(**batch.padded()).loss, packed.loss)


def test_a_batch_with_no_rows_runs_with_no_loss(tiny_llama):
    model, filler = tiny_llama(), PaddingFreeBatch.from_rows(pa.RecordBatch.from_pylist([]))._runnable()
    for inputs in (filler, filler.padded()):
        loss = model(**inputs).loss
        loss.backward()
        assert loss == 0
    assert not any(parameter.grad.any() for parameter in model.parameters())
