"""The bytes that a pass keeps for its backward pass, and those that it needs on the way, layer by layer.

Each term is a tensor that forward/, fused/ or transformers saves. The tests count the same with saved-tensor hooks.
"""

from curate_kernels.cpu.attention import BLOCK
from curate_train.fused.head import TILE_LOGITS
from curate_train.losses.logprobs import CPU_TILE
from curate_train.planning.anatomy import Anatomy, Attention, Block, FeedForward, Norm
from curate_train.planning.workload import Strategy, Workload

# The families whose counts the tests compare with autograd's. Others are counted by the parts that they share.
CHECKED = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "gpt2", "phi3"),
    *("mixtral", "qwen2_moe", "qwen3_moe"),
)
# Block inputs that are on the device under offloading: the one in use, and the one on its way.
_IN_FLIGHT = 2


class Activations:
    """Of the longest pass, on one device. The methods for single layers give bytes for one token."""

    def __init__(self, model: Anatomy, work: Workload, strategy: Strategy) -> None:
        self._model, self._work, self._strategy = model, work, strategy
        self._trains, self._cuts = strategy.is_full, strategy.tensor_parallel
        self._narrow, self._in_fp8 = work.dtype.itemsize, work.precision == "fp8"
        # The embeddings decide the format of the residual stream.
        self._wide = 4 if self._trains else self._narrow
        self.tokens = strategy.passes(work)[1]
        self.stream = self.tokens * model.hidden * self._wide

    def kept(self) -> float:
        """At the end of the forward pass."""
        # The last norm's input, and the head's: its states if it trains, and else their gradients.
        last = self.stream + self.tokens * self._model.hidden * (self._narrow if self._trains else 4)
        return last + self._of_blocks()

    def largest(self) -> float:
        """In the head, or in the backward pass of the last block."""
        return max(self.kept() + self._in_head(), self._of_blocks() + self._remade() + self.in_block())

    def _of_blocks(self) -> float:
        if self._strategy.checkpointing is None:
            return sum(self.of_block(block) * count for block, count in self._model.blocks.items())
        return self._inputs() * self.stream - self.offloaded()

    def _inputs(self) -> int:
        return -(-self._model.depth // self._strategy.interval(self._model.depth))

    def offloaded(self) -> float:
        return max(0, self._inputs() - _IN_FLIGHT) * self.stream if self._strategy.offload else 0

    def _remade(self) -> float:
        """What checkpointing holds besides, while a block runs again: all of it, and its stretch's other inputs."""
        if self._strategy.checkpointing is None:
            return 0
        return self.one_block() + (self._strategy.interval(self._model.depth) - 2) * self.stream

    def one_block(self) -> float:
        return max(map(self.of_block, self._model.blocks))

    def of_block(self, block: Block) -> float:
        mask = self._narrow if self._work.on_cpu else 1
        each = sum(map(self._norm, block.norms)) + block.dropouts * self._model.hidden * mask
        # LoRA's fused product makes an RMS norm's output again, and so keeps no input. FP8 goes without it.
        is_remade = not self._in_fp8 and all(norm.kind == "rms" for norm in block.norms if norm.reads == "stream")
        if block.attention is not None:
            each += self._attention(block.attention) + self._input(block.attention.readers, is_remade)
            each += block.attention.queries * (self._in_fp8 and self._trains)
        each += 8 * block.linears * self._in_fp8  # Each token's magnitude and scale.
        for feed in block.feeds:
            if feed.experts:
                each += self._experts(feed)
            elif block.stack_size:  # A shared expert reads a view, which cannot be remade, and its output is weighted.
                each += self._feed(feed) + self._input(feed.readers, False) + self._model.hidden * self._narrow
            else:
                each += self._feed(feed) + self._input(feed.readers, is_remade)
        if not self._trains:  # The low-rank images, and copies of the factors: in FP32 only of those that are joined.
            readers = [part.readers for part in (block.attention, *block.feeds) if part and part.readers > 1]
            copied = block.adapter_width if self._narrow < 4 else self._model.hidden * sum(readers)
            return self.tokens * each + self._work.rank * self._narrow * (self.tokens * block.linears + copied)
        # Autocast's copy of each weight lasts until its backward pass. FSDP gathers them narrow, and frees them.
        is_cast = self._narrow < 4 and not self._in_fp8 and self._strategy.distribution != "fsdp"
        return self.tokens * each + is_cast * self._narrow * block.linear_size / self._cuts

    def _norm(self, norm: Norm) -> float:
        width = norm.width / (self._cuts if norm.reads == "heads" else 1)
        own = self._wide if norm.reads == "stream" else self._narrow
        if norm.kind == "rms":
            return width * own + 4 * norm.rows
        # A GPU's autocast widens a layer norm. One that is written out in Python keeps about three copies.
        return (width * (own if self._work.on_cpu else 4) if norm.kind == "layer" else 12 * width) + 8 * norm.rows

    def _input(self, readers: int, is_remade: bool) -> float:
        hidden = self._model.hidden
        if self._trains:  # Each layer that rounds it has a copy of its own.
            return hidden * (readers if self._in_fp8 else 4 if self._narrow == 4 else readers * self._narrow)
        return 0 if is_remade else hidden * (self._wide if self._work.on_cpu else 4)

    def _attention(self, attention: Attention) -> float:
        narrow, work = self._narrow, self._work
        heads, queries, keys = (each / self._cuts for each in attention[:3])
        own = (2 * queries + 2 * keys) * narrow + 4 * heads
        if attention.has_softcap:
            # The scores are written out: their tanh, their softmax, its narrow copy and the mask.
            return 4 * queries * narrow + work.seq_length * (heads * (8 + narrow % 4) + 1)
        # The fused kernels have no dropout on a CPU, and in FP32 no grouped heads on a GPU.
        if attention.has_dropout if work.on_cpu else narrow == 4 and keys < queries:
            return queries * (12 + narrow) + work.seq_length * heads * (12 if attention.has_dropout else 4)
        if attention.readers == 1:
            # The values are a view, which keeps the whole of the joined projection beside the copies of the others.
            own += (queries + keys) * narrow if attention.rotates else queries * narrow * work.on_cpu
        if attention.has_dropout or (work.precision == "fp16" if work.on_cpu else narrow == 4):
            return own + queries * narrow  # One sequence at a time, and their outputs are joined in a copy.
        if not work.on_cpu:
            return own
        width = attention.queries // attention.heads
        filler = -width % BLOCK / width
        return own + ((2 * queries + 2 * keys) * filler + queries) * narrow if filler else own

    def _feed(self, feed: FeedForward) -> float:
        tensors = 2 if feed.is_fused else feed.inner + 2 * feed.is_gated
        # In a GELU that is written out, a GPU's autocast widens all that follows the cube.
        own = 4 if feed.inner > 1 and not self._work.on_cpu else self._narrow
        # The last layer's input, which LoRA makes again from SwiGLU's.
        if self._trains:
            last = 1 if self._in_fp8 else self._narrow
        else:
            last = 0 if feed.is_fused and not self._in_fp8 else own
        return (tensors * own + last) * feed.width / self._cuts

    def _experts(self, feed: FeedForward) -> float:
        """They compute in their weights' format, and take no adapter. Frozen, they keep no inputs."""
        hidden = self._model.hidden
        one = feed.width * (feed.inner + 2 * feed.is_gated + self._trains) + hidden * (2 + self._trains)
        router = 4 * feed.experts + self._trains * hidden * self._narrow
        # With the indices that sort the tokens by expert.
        return feed.chosen * (one * self._wide + 40) + router

    def _in_head(self) -> float:
        """One tile of logits in its several forms, and the states with their gradients."""
        hidden, vocabulary = self._model.hidden, self._model.vocabulary
        if not self._work.on_cpu:  # Triton's kernel works in place, beside a narrow copy of a head that trains.
            narrow = min(TILE_LOGITS, self.tokens * vocabulary) + self._trains * vocabulary * hidden
            return narrow * self._narrow + 2 * self.tokens * hidden * 4
        rows, columns = min(CPU_TILE[0], self.tokens), min(CPU_TILE[1], vocabulary)
        of_weight = self._trains * columns * hidden * 2 * self._narrow
        return rows * columns * (8 + self._narrow % 4) + of_weight + (3 * rows + 2 * self.tokens) * hidden * 4

    def in_block(self) -> float:
        """The gradients of the widest layer's input and outputs, those of the stream, and one matrix in passing."""
        return max(map(self._in_block, self._model.blocks))

    def _in_block(self, block: Block) -> float:
        narrow, work = self._narrow, self._work
        widths = (feed.width * feed.chosen * (self._wide if feed.experts else narrow) for feed in block.feeds)
        each = 3 * max(widths, default=0)
        if block.attention is not None and (
            block.attention.has_softcap or (block.attention.has_dropout and work.on_cpu)
        ):
            each = max(each, 8 * block.attention.heads * work.seq_length**2 // self.tokens)
        passing = {"full": 4 + narrow % 4, "lora": 0, "qlora": narrow}[self._strategy.method]
        stacks = 4 * block.stack_size * self._trains
        return (self.tokens * each + passing * block.largest) / self._cuts + stacks + 2 * self.stream
