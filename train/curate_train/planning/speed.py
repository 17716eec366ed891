"""What a step costs, for putting strategies in order. It is a count, and no measurement.

The unit is one floating-point operation of a matrix product. A byte that moves is charged the operations that the
device would do meanwhile, and nothing is taken to overlap.
"""

from typing import NamedTuple

from curate_train.planning.anatomy import Anatomy, Block
from curate_train.planning.workload import Strategy, Workload


class _Prices(NamedTuple):
    """Of a byte in the device's memory, to another device, and to the host."""

    memory: float
    link: float
    host: float


# In round numbers: 200 GFLOP/s with 20 and 2 GB/s; and 400 TFLOP/s with 2,000, 200 and 40 GB/s.
_CPU, _GPU = _Prices(10, 100, 0), _Prices(200, 2_000, 10_000)
# Bytes read and written for each weight. The 8-bit step is charged twice the fused AdamW's, for its roots.
_ADAMW, _ADAM_8BIT, _ACCUMULATING, _UNPACKING_IN_TORCH = 28, 56, 12, 20


def step_cost(model: Anatomy, work: Workload, strategy: Strategy) -> float:
    """For one process. Every strategy has the same rows in a step, over all processes."""
    prices, narrow, cuts = _CPU if work.on_cpu else _GPU, work.dtype.itemsize, strategy.tensor_parallel
    passes, tokens = strategy.passes(work)[0], strategy.rows(work) * work.seq_length
    interval, shards = strategy.interval(model.depth), strategy.shards(work)
    # Each block runs again, and all but the last of a stretch once more.
    forwards = 1 if strategy.checkpointing is None else 3 - 1 / interval
    blocks, head = model.blocks.items(), model.vocabulary * model.hidden
    linear = sum(count * block.linear_size for block, count in blocks) / cuts
    matrices = linear + sum(count * block.stack_size for block, count in blocks)
    active = linear + sum(count * _of_experts(block) for block, count in blocks)
    attending = sum(count * block.attention.queries for block, count in blocks if block.attention) / cuts
    adapters = 0 if strategy.is_full else work.rank * sum(count * block.adapter_width for block, count in blocks)
    trained = (matrices + head * (2 - model.is_tied)) / shards if strategy.is_full else adapters

    # The backward pass has one product for the input's gradient, and one for the weight's. A head that trains also
    # computes its tiles again.
    products = (
        (forwards + 1 + strategy.is_full) * active + (forwards + 2) * adapters + (2 + 2 * strategy.is_full) * head
    )
    arithmetic = 2 * tokens * (products + (forwards + 2.5) * attending * work.seq_length)

    unpacking = (narrow if work.on_cpu else _UNPACKING_IN_TORCH) * (strategy.method == "qlora")
    moved = passes * ((forwards + 1) * (narrow * matrices + unpacking * linear) + _ACCUMULATING * trained)
    moved += trained * (_ADAMW if strategy.optimizer == "adamw" else _ADAM_8BIT)

    # A sum over n processes sends 2 (n - 1) / n times its bytes, and a gather or a scatter half of that.
    ranks = work.devices // cuts
    sent = 4 * trained * 2 * (1 - 1 / ranks) if shards == 1 or not strategy.is_full else 0
    sent += passes * matrices * (2 * narrow + 4 * strategy.is_full) * (1 - 1 / shards)
    streams = tokens * model.hidden * model.depth
    sent += 2 * (forwards + 1) * streams * narrow * 2 * (1 - 1 / cuts)

    paged = 4 * trained * (strategy.optimizer == "paged_adam8bit")
    offloaded = 2 * streams / interval * (4 if strategy.is_full else narrow) * strategy.offload
    return arithmetic + prices.memory * moved + prices.link * sent + prices.host * (paged + offloaded)


def _of_experts(block: Block) -> float:
    """The weights that one token meets."""
    return next((block.stack_size * feed.chosen / feed.experts for feed in block.feeds if feed.experts), 0)
