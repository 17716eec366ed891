"""The peak memory of one process: what each part holds, and the moment of the run at which their sum is largest."""

from typing import NamedTuple

import torch

from curate.errors import SettingError
from curate_kernels.cpu.nf4 import BLOCK
from curate_train.loop.config import LoopConfig
from curate_train.loop.ranks import BUCKET_ELEMENTS
from curate_train.planning.activations import Activations
from curate_train.planning.anatomy import Anatomy, Weight
from curate_train.planning.workload import Strategy, Workload
from curate_train.precision.nf4 import GROUP
from curate_train.trainers.sft import SFTConfig

# These two are measured, on Linux with glibc. The first is Python with its libraries, a tokenizer and the kernels.
PROCESS_BYTES = 720e6
# malloc cannot reuse all the holes between kept tensors. For each block, so many of each width stay resident.
_HOLES = 1.7
# From this size on, malloc maps each tensor by itself, and gives it back when it is freed.
_MAPPED_BYTES = 32 << 20
# These are assumed: a context with its kernels and workspaces, NCCL's buffers, and what torch's allocator wastes of
# the memory that comes and goes.
CONTEXT_BYTES, _NCCL_BYTES, _CUDA_WASTE = 1e9, 0.5e9, 0.1


class Estimate(NamedTuple):
    """Bytes on one device. Each part is at its own largest, so `peak` may be below their sum.

    `loading` is the peak before the first step. `host` is what the process holds beside a GPU, in tensors.
    """

    weights: int
    gradients: int
    optimizer: int
    activations: int
    overhead: int
    loading: int
    peak: int
    host: int


def obstacle(model: Anatomy, work: Workload, strategy: Strategy) -> str | None:
    """Why the loop would refuse this."""
    try:
        SFTConfig(**strategy.settings(work))
    except SettingError as error:
        return str(error)
    cuts, positions = strategy.tensor_parallel, model.max_positions or work.seq_length
    can_cut = cuts in model.tensor_sizes and work.devices % cuts == 0
    reasons = {
        f"The model has only {positions:,} positions.": work.seq_length > positions,
        "The micro-batch must divide the batch.": strategy.rows(work) % (strategy.micro_batch or 1),
        "The model is saved in NF4, so only QLoRA can train it.": model.is_packed and strategy.method != "qlora",
        "Offloading needs a GPU.": strategy.offload and work.on_cpu,
        "Quantised weights cannot be cut.": strategy.is_spread and strategy.method == "qlora",
        "FSDP needs several ranks.": strategy.distribution == "fsdp" and strategy.shards(work) < 2,
        "FSDP needs a text-only decoder.": strategy.distribution == "fsdp" and not model.can_shard,
        "Tensor parallelism is for full fine-tuning.": cuts > 1 and not strategy.is_full,
        f"The model cannot be cut {cuts} ways here.": cuts > 1 and not can_cut,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def loads_narrow(model: Anatomy, work: Workload, strategy: Strategy) -> bool:
    """Whether `--dtype bf16` saves loading in FP32 what is frozen, and gives the same matrices."""
    is_wide = not work.has_bf16 or model.saved == torch.float32
    is_same = model.saved == torch.bfloat16 or (work.dtype == torch.bfloat16 and strategy.method == "lora")
    return not strategy.is_full and work.dtype.itemsize < 4 and is_wide and is_same


def packed_bytes(size: int) -> int:
    """NF4 with double quantisation: half a byte a weight, a byte a block, a range a group of blocks, and an offset."""
    blocks = -(-size // BLOCK)
    return blocks * (BLOCK // 2 + 1) + 4 * (-(-blocks // GROUP) + 1)


class _Holdings:
    """What a process holds of the weights, and of all that goes with them."""

    def __init__(self, model: Anatomy, work: Workload, strategy: Strategy) -> None:
        self._model, self._work, self._strategy = model, work, strategy
        self._narrow, self._shards = work.dtype.itemsize, strategy.shards(work)
        own = model.saved if work.has_bf16 else torch.float32
        self._loaded = torch.bfloat16 if loads_narrow(model, work, strategy) else own
        self._largest = max(weight.size for weight in model.weights)
        self._adapters = 0 if strategy.is_full else work.rank * self._total("adapter_width")
        self.trained = sum(n * self._share(w) for w, n in model.weights.items()) if strategy.is_full else self._adapters

    def _total(self, field: str) -> int:
        return sum(count * int(getattr(weight, field)) for weight, count in self._model.weights.items())

    def _is_packed(self, weight: Weight) -> bool:
        return self._strategy.method == "qlora" and weight.is_quantizable

    def _share(self, weight: Weight) -> float:
        """Under adapters, FSDP leaves the embeddings and the head whole."""
        is_sharded = weight.is_matrix and (weight.in_block or self._strategy.is_full)
        return (
            weight.size / (self._strategy.tensor_parallel if weight.is_cut else 1) / (self._shards if is_sharded else 1)
        )

    def weights(self) -> float:
        def held(weight: Weight) -> float:
            if self._is_packed(weight):
                return packed_bytes(weight.size)
            return self._share(weight) * (self._narrow if weight.is_matrix and not self._strategy.is_full else 4)

        return sum(count * held(weight) for weight, count in self._model.weights.items()) + 4 * self._adapters

    def moments(self) -> float:
        eight_bits = 2 + 8 / LoopConfig.optimizer_block_size
        return self.trained * (8 if self._strategy.optimizer == "adamw" else eight_bits)

    def as_loaded(self) -> float:
        return sum(
            count * (packed_bytes(weight.size) if self._is_packed(weight) else weight.size * self._loaded.itemsize)
            for weight, count in self._model.weights.items()
        )

    def originals(self) -> float:
        """What waits on the host, as the model must leave as it came: what is cut, and what a cast would round."""
        strategy, work = self._strategy, self._work
        rounds = work.dtype not in (torch.float32, self._loaded, self._model.saved) and not strategy.is_full
        sizes = (
            count * weight.size
            for weight, count in self._model.weights.items()
            if not self._is_packed(weight) and (rounds or self._share(weight) < weight.size)
        )
        return sum(sizes) * self._loaded.itemsize

    def reading(self) -> float:
        """A file stays mapped while its weights are converted. NF4 is packed one layer at a time."""
        saved = self._model.saved
        if self._strategy.method == "qlora":
            plain = sum(n * w.size for w, n in self._model.weights.items() if not w.is_quantizable)
            return self.as_loaded() + (self._largest + plain * (saved != self._loaded)) * saved.itemsize
        return self.as_loaded() + (saved != self._loaded) * saved.itemsize * self._model.parameters

    def casting(self) -> float:
        """The model moves to the device as it was loaded, and each weight then takes its format for the run."""
        if self._strategy.is_spread:
            return self.weights() + 4 * self._largest
        wanted = torch.float32 if self._strategy.is_full else self._work.dtype
        if wanted == self._loaded:
            return self.weights()
        both = self.as_loaded() + self.weights() if self._work.on_cpu else max(self.as_loaded(), self.weights())
        return both + 4 * self._largest

    def gathered(self) -> float:
        """FSDP's whole copies: the block in use and the next with its buffer, and what is outside the blocks."""
        if self._strategy.distribution != "fsdp":
            return 0
        return 3 * self._narrow * self._block() + 4 * self._outside()

    def scattered(self) -> float:
        """A block's whole gradient, and its copy in FP32 that is summed over the ranks."""
        is_sharded = self._strategy.distribution == "fsdp" and self._strategy.is_full
        return (self._narrow + 4) * self._block() + 8 * self._outside() if is_sharded else 0

    def _block(self) -> float:
        return max(b.linear_size / self._strategy.tensor_parallel + b.stack_size for b in self._model.blocks)

    def _outside(self) -> int:
        sizes = (n * w.size for w, n in self._model.weights.items() if w.is_matrix and not w.in_block)
        return sum(sizes) if self._strategy.is_full else 0

    def bucket(self) -> float:
        """Whole gradients are summed over the processes in a joined copy."""
        if self._work.devices == 1 or (self._shards == self._work.devices and self._strategy.is_full):
            return 0
        return 4 * min(self.trained, BUCKET_ELEMENTS + self._largest * self._strategy.is_full)


def estimate(model: Anatomy, work: Workload, strategy: Strategy) -> Estimate:
    """For `curate-train sft`, from its start to the end of its last step."""
    if reason := obstacle(model, work, strategy):
        raise SettingError(reason)
    held, passing = _Holdings(model, work, strategy), Activations(model, work, strategy)
    paged = held.moments() * (strategy.optimizer == "paged_adam8bit" and not work.on_cpu)
    weights = held.weights() + held.gathered() + held.originals() * work.on_cpu
    gradients, optimizer = 4 * held.trained, held.moments() - paged
    # Each step begins with no gradients, so only a second pass has them beside all of its activations.
    accumulates = strategy.passes(work)[0] > 1
    # The head's gradient and the embeddings' are made whole, and then added to what is there. A tied head's waits.
    head = 4 * model.vocabulary * model.hidden * strategy.is_full
    activations = passing.largest()
    at_turn = activations + accumulates * gradients + head + held.scattered() / 2
    at_end = gradients + max(head * (accumulates + model.is_tied), held.scattered(), held.bucket())
    at_end += passing.one_block() + passing.in_block()
    changing = max(at_turn, at_end)
    if work.on_cpu:
        base, waste, loading = PROCESS_BYTES, _holes(model, work, strategy), max(held.reading(), held.casting())
    else:
        base, waste = CONTEXT_BYTES + _NCCL_BYTES * (work.devices > 1), _CUDA_WASTE * changing
        loading = held.casting()
    # A checkpoint is copied to the host whole before it is written.
    beside = held.originals() + passing.offloaded() + gradients + held.moments()
    host = 0 if work.on_cpu else max(held.reading(), beside)
    peak = base + max(loading, weights + optimizer + changing + waste)
    return Estimate(*map(round, (weights, gradients, optimizer, activations, base + waste, base + loading, peak, host)))


def _holes(model: Anatomy, work: Workload, strategy: Strategy) -> float:
    column = strategy.passes(work)[1] * work.dtype.itemsize
    sizes = (
        (column * width, count)
        for block, count in model.blocks.items()
        for width in (model.hidden, *(feed.width * feed.chosen / strategy.tensor_parallel for feed in block.feeds))
    )
    return _HOLES * sum(size * count for size, count in sizes if size < _MAPPED_BYTES)
