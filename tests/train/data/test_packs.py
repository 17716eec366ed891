"""From sequences to `PackedSequence`s, and from those to a model."""

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch

from curate import CurateError, Pipeline, SequencePacker
from curate_train import Loader, PackedSequence, PaddingFreeBatch
from tiny_llms import counting, llm, plain_loss

SEQUENCES = [[1, 2, 3, 4], [5, 6, 7], [8, 9], [10, 11, 12]]


def unpacked(packs):
    return sorted(part.tolist() for pack in packs for part in pack.input_ids.split(pack.seq_lens))


def as_dicts(sequences):
    return [{"input_ids": ids} for ids in sequences]


@pytest.mark.parametrize(
    "form",
    [
        list,
        lambda sequences: list(map(np.array, sequences)),
        lambda sequences: list(map(torch.tensor, sequences)),
        as_dicts,
        lambda sequences: pa.Table.from_pylist(as_dicts(sequences)),
        lambda sequences: datasets.Dataset.from_list(as_dicts(sequences)),
    ],
)
def test_what_the_packer_gives_becomes_packs(form):
    packs = PackedSequence.from_rows(SequencePacker(6)(form(SEQUENCES)))
    assert unpacked(packs) == SEQUENCES and [len(pack.input_ids) for pack in packs] == [6, 6]
    for pack in packs:
        assert pack.position_ids.tolist() == [place for length in pack.seq_lens for place in range(length)]
        assert pack.loss_mask.tolist() == (pack.position_ids > 0).tolist()
        own = [SEQUENCES[int(origin.removeprefix("<memory>:")) - 1] for origin in pack.origins]
        assert pack.input_ids.tolist() == [token for ids in own for token in ids]


def test_a_loaders_packs_are_its_batches_and_give_the_loss_of_the_rows_alone(tmp_path):
    rows, model = counting(20), llm()
    Pipeline(rows, [SequencePacker(32)]).run(tmp_path, workers=1, summary=False)
    loader = Loader(tmp_path, batch_size=2, seed=3)
    packs = list(loader.packs())
    assert unpacked(packs) == sorted(row["input_ids"] for row in rows)
    torch.testing.assert_close(model(**PaddingFreeBatch.from_rows(packs)).loss, plain_loss(model, rows))

    first, joined = next(iter(loader)), PaddingFreeBatch.from_rows(packs[:2])
    assert torch.equal(joined.labels, first.labels) and joined.origins == first.origins
    assert [pack.origins for pack in loader.packs()] == [pack.origins for pack in packs[2:]]
    shares = [Loader(tmp_path, rank=rank, world_size=2).packs() for rank in (0, 1)]
    assert unpacked([*shares[0], *shares[1]]) == unpacked(packs)


def test_mistakes():
    assert PackedSequence.from_rows([]) == []
    for given, message in (("out", "Loader"), ({"input_ids": [1]}, "list of dicts"), (["text"], "no input_ids")):
        with pytest.raises(CurateError, match=message):
            PackedSequence.from_rows(given)
    with pytest.raises(CurateError, match="input_ids to hold lists"):
        SequencePacker()([["a", "b"]])
