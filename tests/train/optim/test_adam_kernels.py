"""Every form of Adam8bit's update against the NumPy reference, and the block functions against their formulas."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from curate import CurateError
from curate_kernels.cpu.adam_format import factors_of, phase_of
from curate_kernels.cpu.reference import adam as reference
from curate_train import dequantize_blocks, quantize_blocks
from curate_train.optim import moments, update
from tiny_llms import assert_identical
from without_gpu import compiled_for_sm90, interpreted

SIZES = [(5000, 2048), (4096, 2048), (1, 2048), (208, 64), (70, 7), (3, 1)]


def spread_out(count, generator):
    """Over many orders of magnitude, with some zeros."""
    values, powers, gaps = torch.randn(3, count, generator=generator)
    return values * (3 * powers).exp() * 1e-4 * (gaps < 1)


def empty_moments(weight, block_size):
    return moments.moments_of(moments.new_state(weight, block_size, paged=False))


def by_torch(gradient, weight, state, block_size, step, factors):
    update.by_torch(gradient, weight, state, block_size, phase_of(step, 0), factors)


def assert_follows_the_reference(run, count, block_size, dtype=torch.float32, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    guarded = torch.randn(count + 32, generator=generator).to(device, dtype)
    weight, guard = guarded[:count], guarded[count:].clone()
    state = empty_moments(weight, block_size)
    for step in (1, 2, 3):
        gradient, factors = spread_out(count, generator).to(dtype), factors_of(step, 0.05, 0.8, 0.95, 1e-6, 0.3)
        before = [each.cpu().numpy() for each in (gradient.double(), weight.double(), *state)]
        expected = list(map(torch.from_numpy, reference.update(*before, block_size, phase_of(step, 0), factors)))
        run(gradient.to(device), weight, state, block_size, step, factors)
        rounding = max(torch.finfo(dtype).eps / 2, 1e-6)
        torch.testing.assert_close(weight.cpu().double(), expected[0], rtol=rounding, atol=1e-6)
        torch.testing.assert_close(state.scales.cpu(), expected[3], rtol=1e-4, atol=0)
        for ours, theirs in zip(state[:2], expected[1:3], strict=True):
            # FP32 and FP64 part only where a value lies on its threshold.
            apart = (ours.cpu().int() - theirs.int()).abs()
            assert apart.max() <= 1 and apart.sum() <= 1 + count // 1000
    assert_identical(guarded[count:], guard)


@pytest.mark.parametrize("run", [update.update, by_torch])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_the_update_follows_the_reference(run, dtype):
    for count, block_size in SIZES:
        assert_follows_the_reference(run, count, block_size, dtype)


@given(st.integers(1, 300), st.sampled_from([5, 16, 48, 2048]), st.integers(0, 1000))
def test_any_length_follows_the_reference(count, block_size, seed):
    assert_follows_the_reference(update.update, count, block_size, seed=seed)


@pytest.mark.parametrize("run", [update.update, update.streamed])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_chunks_and_threads_follow_the_reference(run, dtype, monkeypatch):
    monkeypatch.setattr(moments, "CPU_CHUNK", 200)
    monkeypatch.setattr("curate_train.fused.threads.threads_for", lambda elements: 2)
    assert_follows_the_reference(run, 1003, 64, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_whole_registers_need_no_torch(dtype, monkeypatch):
    monkeypatch.setattr(update, "by_torch", None)
    assert_follows_the_reference(update.update, 2048 + 16, 2048, dtype)


@pytest.mark.parametrize("run", [update.update, update.streamed])
def test_torch_holds_only_a_chunk_at_a_time(run, monkeypatch):
    monkeypatch.setattr(moments, "CPU_CHUNK", 512)
    gradient, weight = torch.randn(2, 8192).half()
    state, largest = empty_moments(weight, 256), []
    known = {each.untyped_storage().data_ptr() for each in (weight, *state)}

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() not in known:
                largest.append(result.numel())
            return result

    with Watch():
        run(gradient, weight, state, 256, 1, factors_of(1, 0.1, 0.9, 0.99, 1e-8, 0))
    assert max(largest) == 512


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_triton_kernel_follows_the_reference(dtype):
    with interpreted() as launched:
        for count, block_size in [(5000, 2048), (1, 2048), (20, 7)]:
            assert_follows_the_reference(update.update, count, block_size, dtype)
        assert launched == ["adam_update"] * 9
        assert_follows_the_reference(update.update, 20, 10000, dtype)
        assert len(launched) == 9


@pytest.mark.parametrize(
    ("dtype", "block_size", "count"),
    [
        (torch.float32, 2048, 1 << 20),
        pytest.param(torch.bfloat16, 2048, (1 << 31) + 16, marks=pytest.mark.slow),
        pytest.param(torch.float16, 4096, 100_001, marks=pytest.mark.slow),
        pytest.param(torch.float32, 7, 1, marks=pytest.mark.slow),
    ],
)
def test_the_triton_kernel_compiles_once_for_an_h100(dtype, block_size, count):
    weight = torch.empty(count, dtype=dtype, device="meta")
    with compiled_for_sm90() as kernels:
        for step in (1, 2, 16):
            factors = factors_of(step, 0.1, 0.9, 0.99, 1e-8, 0)
            update.update(weight, weight, empty_moments(weight, block_size), block_size, step, factors)
    assert [kernel.name for kernel in kernels] == ["adam_update"]
    assert ".f64" not in kernels[0].asm["ptx"]


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["none", "adam"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_update_follows_the_reference_on_a_gpu(kernels, dtype, monkeypatch):
    monkeypatch.setenv("CURATE_TRITON", kernels)
    for count, block_size in [*SIZES, (100_000, 4096)]:
        assert_follows_the_reference(update.update, count, block_size, dtype, "cuda")


def test_codes_are_companded():
    codes, scales = quantize_blocks(torch.tensor([[-8.0, 0.5, 0.0], [1.0, 3.0, -0.03]]), block_size=4)
    assert (codes.dtype, codes.tolist(), scales.tolist()) == (torch.int8, [[-127, 32, 0], [45, 127, -13]], [8, 3])
    codes, scales = quantize_blocks(torch.tensor([81.0, 1.0, 1e-20, 0.0]), signed=False)
    assert (codes.dtype, codes.tolist(), scales.tolist()) == (torch.uint8, [255, 85, 2, 0], [81])


@given(st.integers(0, 200), st.integers(1, 70), st.booleans(), st.integers(0, 1000))
def test_a_round_trip_gives_the_nearest_level(count, block_size, signed, seed):
    values = spread_out(count, torch.Generator().manual_seed(seed))
    values = values if signed else values.square()
    codes, scales = quantize_blocks(values, block_size, signed=signed)
    back = dequantize_blocks(codes, scales, block_size)
    steps = torch.linspace(-1, 1, 255) if signed else torch.linspace(0, 1, 256)[2:]
    levels = steps * steps.abs() if signed else steps**4
    own = scales.repeat_interleave(block_size)[:count]
    least = (values[:, None] - own[:, None] * levels).abs().amin(1)
    assert ((back - values).abs() <= least + 1e-6 * own).all()
    assert signed or torch.equal(back == 0, values == 0)
    assert_identical(quantize_blocks(back, block_size, signed=signed)[0], codes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize_blocks(torch.ones(3), 0), "block_size"),
        (lambda: quantize_blocks(torch.arange(3)), "floating-point"),
        (lambda: quantize_blocks(torch.tensor([1.0, torch.nan])), "not finite"),
        (lambda: quantize_blocks(-torch.ones(3), signed=False), "Negative"),
        (lambda: dequantize_blocks(torch.ones(3), torch.ones(1)), "int8 or uint8"),
        (lambda: dequantize_blocks(*quantize_blocks(torch.ones(9), 4)), "block_size that they were quantised with"),
    ],
)
def test_the_block_functions_refuse_bad_input(call, message):
    with pytest.raises(CurateError, match=message):
        call()
