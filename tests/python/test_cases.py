"""Small inputs with known answers, each for a kind of fault that low-bit libraries have had."""

import concurrent.futures

import pytest
import torch

import nibble
from layers import (
    BACKENDS,
    DOT_BACKENDS,
    LAYOUTS,
    MODELLED,
    Backend,
    also_dot_kernels,
    assert_equal,
    assert_same_bits,
    gpu_kernels,
    in_wider_rows,
    poisoned,
    take_rows,
)
from nibble import Encoding, Matrix
from nibble.testing.reference import decode, k_multiple

INT_MAX = 2**31 - 1


def nvfp4(backend, n, k, element_byte=0x22, scale_byte=0x38, **outer):
    """The default bytes are ones."""
    data = backend.full((n, k // 2), element_byte, torch.uint8)
    return Matrix("nvfp4", data, backend.full((n, k // 16), scale_byte, torch.uint8), **outer)


def test_sum_is_not_narrowed_before_the_tensor_scale(backend):
    weights = nvfp4(backend, 64, 256, 0x77, 0x7E, tensor_scales=backend.tensor([2**-12]))
    layer = backend.layer(weights, "f16", 1)
    y = layer.run(backend.full((1, 256), 1, torch.float16))
    assert y.dtype == torch.float16
    assert_equal(y, 168, layer.plan)


@also_dot_kernels
def test_fused_halves_keep_their_own_tensor_scales(backend):
    scales = backend.tensor([1, 0.3])
    layer = backend.layer(
        nvfp4(backend, 128, 64, tensor_scales=scales), backend.acts, 1, out_type="f32"
    )
    assert_equal(layer.run(backend.ones(1, 64)), 64 * scales.repeat_interleave(64), layer.plan)


@also_dot_kernels
def test_epilogue_order(backend):
    weights = backend.constant(64, 64).replace(tensor_scales=backend.tensor([0.25]))
    layer = backend.layer(weights, backend.acts, 1)
    x, bias = backend.ones(1, 64), backend.full((64,), 8)
    assert_equal(layer.run(x, bias=bias, row_weights=backend.tensor([0.5])), 12, layer.plan)


def test_special_scale_codes(device):
    backend = Backend(device)
    weights = backend.constant(3, 32).replace(
        scales=backend.tensor([[0], [134], [255]], torch.uint8)
    )
    want = [2.0**-127, 128, torch.nan]
    assert_equal(nibble.dequantize(weights).T, want)
    layer = backend.layer(weights, "bf16", 1, out_type="f32")
    y = layer.run(backend.full((1, 32), 2.0**15))
    assert_equal(y, [value * 2**20 for value in want], layer.plan)


def test_rounding_to_e2m1(device):
    x = torch.zeros(1, 32, device=device)
    x[0, :6] = torch.tensor([0.25, 0.25000006, 0.75, 2.5, 5, 7])
    rounded = nibble.dequantize(nibble.quantize(x, "mxfp4", rounding="floor"))
    assert rounded[0, :6].tolist() == [0, 0.5, 1, 2, 4, 6]


@also_dot_kernels
@pytest.mark.parametrize("weights", ["mxfp4", "nvfp4"])
def test_shapes_that_no_tile_divides(backend, weights):
    depths = (2880, 1440, 736, 672, 192) if weights == "mxfp4" else (464, 16, 96)
    for k in (k for k in depths if k % k_multiple(backend.acts) == 0):
        for n in (1, 258, 464, 2880):
            ones = backend.constant(n, k) if weights == "mxfp4" else nvfp4(backend, n, k)
            layer = backend.layer(ones, backend.acts, 1, out_type="f32")
            assert_equal(layer.run(backend.ones(1, k)), k, f"{layer.plan} k={k}")


def test_a_shard_that_splits_a_scale_block_is_refused(device):
    problem = nibble.Problem(nibble.target_of(device), "nvfp4", "bf16", 64, 232)
    with pytest.raises(nibble.Error, match=r"(?i)k\b.*232.*16"):
        nibble.Weights(problem, device)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_activation_scales_follow_k(backend, layout):
    acts = Encoding("fp8", 128)
    x = Matrix(acts, backend.full((1, 512), 0x38, torch.uint8), backend.tensor([[1, 2, 4, 8]]))
    routing = {"indexed": [0], "contiguous": [0, 1], "masked": [1]}.get(layout)
    layer = backend.layer(backend.constant(64, 512), acts, 1, layout=layout)
    y = layer.run(x, routing=routing and backend.tensor(routing, torch.int32))
    assert_equal(y, 1920, layer.plan)


@also_dot_kernels
def test_no_tail_is_lost_under_any_tile_height(backend):
    tallest, k = 130, 128 if MODELLED else 4096
    weights = backend.constant(64, k)
    problem = nibble.Problem(backend.target, "mxfp4", backend.acts, 64, k)
    plans = backend.plans(problem, tallest)
    counts = torch.arange(1, tallest + 1, device=backend.device)[:, None]
    x = counts.repeat(1, k).bfloat16()
    inputs = [backend.exact(x[:m]) for m in range(1, tallest + 1)]
    want = torch.cat([k * counts[:m] for m in range(1, tallest + 1)])
    for plan in {plan.block_m: plan for plan in reversed(plans)}.values():
        constraints = plan.constraints if backend.kernel else {}
        op = backend.layer(weights, backend.acts, tallest, **constraints).op
        assert_equal(torch.cat([op(each) for each in inputs]), want, plan)


@also_dot_kernels
def test_small_masked_capacity(backend):
    experts = [backend.constant(64, 128, exponent) for exponent in range(4)]
    layer = backend.layer(experts, backend.acts, 8, layout="masked")
    counts = [0, 1, 8, 3]
    y = layer.run(backend.ones(32, 128), routing=backend.tensor(counts, torch.int32))
    want = [[128 * 2**e if row < counts[e] else torch.nan] for e in range(4) for row in range(8)]
    assert_equal(y, want, layer.plan)


@also_dot_kernels
def test_nothing_is_read_past_the_end_of_a_row(backend):
    ones = backend.constant(64, 2880)
    ones = ones.replace(data=in_wider_rows(ones.data, 32), scales=in_wider_rows(ones.scales, 2))
    layer = backend.layer(ones, backend.acts, 1)
    x = backend.ones(1, 2880)
    x = x.replace(data=in_wider_rows(x.data, 4)) if isinstance(x, Matrix) else in_wider_rows(x, 128)
    assert_equal(layer.run(x), 2880, layer.plan)


@pytest.mark.parametrize("backend", BACKENDS[1:] + DOT_BACKENDS, indirect=True)
def test_more_than_four_gigabytes_of_input(backend):
    m = 524416 if backend.acts == "bf16" else 932096
    layer = backend.layer(backend.constant(64, 4096), backend.acts, m)
    both = backend.exact(backend.tensor([[1] * 4096, [2] * 4096], torch.bfloat16))
    is_last = (torch.arange(m, device=backend.device) == m - 1).long()
    x = take_rows(both, is_last) if isinstance(both, Matrix) else both[is_last]
    assert_equal(layer.run(x), 4096 * (1 + is_last[:, None]), layer.plan)
    del x
    torch.cuda.empty_cache()


def test_rows_more_than_four_gigabytes_apart():
    backend = Backend("cpu")
    x = torch.empty_strided((2, 4096), (2**31 + 64, 1), dtype=torch.bfloat16)
    x[0], x[1] = 1, 2
    assert_equal(backend.layer(backend.constant(64, 4096), "bf16", 2).run(x), [[4096], [8192]])


@gpu_kernels
def test_more_than_four_gigabytes_of_experts(backend):
    one, two = (Matrix("fp8", backend.full((4096, 4096), b, torch.uint8)) for b in (0x38, 0x40))
    layer = backend.layer([two] * 256 + [one], "bf16", 1, layout="indexed")
    y = layer.run(backend.full((1, 4096), 1), routing=backend.tensor([256], torch.int32))
    assert_equal(y, 4096, layer.plan)
    del layer
    torch.cuda.empty_cache()


def routed_sum(layer, x, ids, router_weights, **arguments):
    y = layer.op(x, routing=ids, row_weights=router_weights.flatten(), **arguments)
    return y.view(*ids.shape, -1).float().sum(1)


@also_dot_kernels
def test_grid_limits(backend):
    layer = backend.layer([backend.constant(64, 64)] * 8, backend.acts, 65536, layout="indexed")
    ids = backend.sample.integers(0, 8, 8192, 8)
    weights = backend.full((8192, 8), 1 / 8, torch.float32)
    assert_equal(routed_sum(layer, backend.ones(8192, 64), ids, weights), 64)


@also_dot_kernels
def test_empty_work(backend):
    layer = backend.layer(backend.constant(64, 64), backend.acts, 1)
    assert layer.run(backend.ones(0, 64)).shape == (0, 64)


@also_dot_kernels
def test_ids_that_are_not_experts(backend):
    layer = backend.layer([backend.constant(64, 64)] * 2, backend.acts, 6, layout="indexed")
    ids = backend.tensor([[0, -1], [1, 3], [4, INT_MAX]], torch.int32)
    weights = backend.tensor([[1, torch.nan], [torch.nan] * 2, [torch.nan] * 2])
    expert_map = backend.tensor([0, -1, 1, -1], torch.int32)
    y = routed_sum(layer, backend.ones(3, 64), ids, weights, expert_map=expert_map)
    assert_equal(y, [[64], [0], [0]])


@also_dot_kernels
def test_repeated_ids(backend):
    tokens = 9
    layer = backend.layer(
        [backend.constant(64, 64)] * 4, backend.acts, 4 * tokens, layout="indexed"
    )
    ids = backend.full((tokens, 4), 2, torch.int32)
    weights = backend.full((tokens, 4), 0.25, torch.float32)
    assert_equal(routed_sum(layer, backend.ones(tokens, 64), ids, weights), 64)


@pytest.mark.parametrize("acts", ["bf16", "mxfp8", "q8_1"])
def test_padding_does_not_leak(backend, acts):
    capacity = 64
    experts = [backend.sample.weights("mxfp4", 64, 192) for _ in range(8)]
    layer = backend.layer(experts, acts, capacity, layout="masked")
    real = backend.sample.floats(8, 192, torch.bfloat16)
    results = []
    for padding in (0, torch.nan):
        x = backend.full((8 * capacity, 192), padding)
        x[::capacity] = real
        results.append(layer.run(x, routing=backend.full((8,), 1, torch.int32)))
    assert results[0][::capacity].isfinite().all()
    assert_same_bits(results[1], results[0], layer.plan)


@also_dot_kernels
def test_no_state_is_left_in_the_workspace(backend):
    op = backend.layer(backend.constant(64, 8192), backend.acts, 1).op
    x, y = backend.ones(1, 8192), backend.full((1, 64), 0)
    workspace = poisoned(op.workspace_size(1), backend.device)
    replay = backend.captured(lambda: op(x, out=y, workspace=workspace))
    replay()
    assert_equal(y, 8192, op.plan(1))
    workspace.fill_(0xFF)
    op.weights.repack(backend.constant(64, 8192, exponent=1))
    replay()
    assert_equal(y, 16384, op.plan(1))


@pytest.mark.gpu
def test_two_streams_share_one_weight():
    backend = Backend("cuda")
    layer = backend.layer(backend.sample.weights("mxfp4", 512, 8192), "bf16", 512)
    inputs = [backend.sample.matrix("bf16", m, 8192) for m in (1, 512)]
    serial = [layer.check(x) for x in inputs]
    mismatches = [backend.tensor(0, torch.int64) for _ in inputs]
    streams = [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()
    for _ in range(1000):
        for stream, x, want, count in zip(streams, inputs, serial, mismatches, strict=True):
            with torch.cuda.stream(stream):
                count += (layer.op(x) != want).sum()
    torch.cuda.synchronize()
    assert [int(count) for count in mismatches] == [0, 0]


def test_threads_share_one_operation(device):
    backend = Backend(device)
    layer = backend.layer(backend.sample.weights("mxfp4", 96, 512), "bf16", 8)
    inputs = [backend.sample.matrix("bf16", m, 512) for m in (1, 3, 5, 8)]
    serial = [layer.check(x) for x in inputs]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for index, y in enumerate(pool.map(layer.op, inputs * 25)):
            assert_same_bits(y, serial[index % 4])


@also_dot_kernels
def test_no_buffer_is_reused_too_early(backend):
    size, runs = (128, 3) if backend.device == "cpu" else (4096, 100)
    m = backend.rows(size, 32)
    weights = backend.constant(size, size)
    weights.data.copy_(backend.sample.integers(0, 256, size, size // 2))
    x = backend.sample.integers(-3, 4, m, size).bfloat16()
    want, x = x.double() @ decode(weights).T, backend.exact(x)
    op = backend.layer(weights, backend.acts, m, out_type="f32").op
    first = op(x)
    assert_equal(first, want, op.plan(m))
    assert int(sum((op(x) != first).sum() for _ in range(runs))) == 0, op.plan(m)


@also_dot_kernels
def test_gpt_oss_activation(backend):
    zeros = backend.constant(64, 64)
    zeros.data.zero_()
    options = {"activation": "swiglu_clamped", "halves": "interleaved", "out_type": "f32"}
    layer = backend.layer(zeros, backend.acts, 1, **options)
    y = layer.run(backend.ones(1, 64), bias=backend.tensor([10, -9] * 32))
    assert y.flatten().tolist() == pytest.approx([-41.9997] * 32, abs=5e-5)
