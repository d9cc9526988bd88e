"""Each instruction-set level of the CPU back end against the reference."""

import pytest
import torch

import nibble
from layers import (
    LAYOUTS,
    Backend,
    assert_same_bits,
    factors,
    fill_all_but_factors,
    take_rows,
    with_pairs,
)
from moe_layers import Moe
from nibble import Encoding, Matrix
from nibble.testing import reference
from nibble.testing.experts import Experts
from nibble.testing.samples import GGUF_WEIGHTS, GGUF_WITH_MINIMA, SMALLEST_GGUF_WEIGHTS

LEVELS = ("portable", "avx2", "avx512", "avx512_vnni", "avx512_bf16")
INTEGERS = [
    "int2",
    "int3",
    "int8",
    Encoding("int2", 64, scale_type="bf16", zero_points=True),
    Encoding("int3", 32, zero_points=True),
    Encoding("int4", 128, scale_type="f16"),
    Encoding("int4", zero_points=True),
    Encoding("int4", 64, zero_points=True, column_order=True),
    Encoding("int8", 128, zero_points=True),
]
FP8_TILES = Encoding("fp8", 128, 32)
PAIRS = [
    *((w, a) for w in ("mxfp4", "nvfp4", *INTEGERS, *GGUF_WEIGHTS) for a in ("q8_1", "bf16")),
    *((weights, "f16") for weights in ("mxfp4", "q4_k", "iq2_s", "f16", "fp8")),
    *((name, name) for name in ("bf16", "mxfp8", "nvfp4", "int8")),
    (FP8_TILES, Encoding("fp8", 128)),
    (FP8_TILES, "bf16"),
]


def processor_has(level):
    try:
        nibble.plan(nibble.Problem("cpu", "mxfp4", "bf16", 64, 64), 1, cpu_level=level)
    except nibble.Error as error:
        if "this processor lacks" not in str(error):
            raise
        return False
    return True


@pytest.fixture(params=LEVELS)
def level(request):
    if not processor_has(request.param):
        pytest.skip(f"the processor lacks {request.param}")
    return request.param


@pytest.fixture
def cpu(monkeypatch):
    """No route of the CPU's rounds an operand, whatever its name."""
    monkeypatch.setattr(reference, "tolerance", lambda *_: 2**-12)
    return Backend("cpu")


def f32_layer(cpu, weights, acts, level, **options):
    return cpu.layer(weights, acts, 0, cpu_level=level, out_type="f32", **options)


def depth(weights, acts):
    """More than one chunk, and ragged where the formats allow."""
    names = {Encoding.of(each).format for each in (weights, acts)}
    if names & set(GGUF_WEIGHTS):
        return 768
    return 736 if names & {"mxfp4", "mxfp8", "q8_1"} else 720 if "nvfp4" in names else 715


@with_pairs(*PAIRS)
def test_every_kernel(cpu, level, weights, acts):
    k = depth(weights, acts)
    layer = f32_layer(cpu, cpu.sample.weights(weights, 75, k), acts, level)
    for m in (1, 4, 5, 15):  # decoded in registers, and tiles of each height
        layer.check(cpu.sample.matrix(acts, m, k), bias=cpu.sample.normal(75))
        assert layer.plan.cpu_level == level


@with_pairs(*((w, a) for w in (*GGUF_WITH_MINIMA, *INTEGERS[5:7]) for a in ("q8_1", "bf16")))
def test_each_weight_alone(cpu, level, weights, acts):
    """A weight near 0 is a difference of large terms, and has no neighbour to hide its error."""
    matrix = cpu.sample.weights(weights, 160, 256)
    if matrix.zero_points is not None:
        matrix.zero_points[:4, 0] = cpu.tensor([-32768, -1, 16, 32767])
    elif weights in GGUF_WEIGHTS:
        d, dmin = factors(matrix)
        dmin[::4], dmin[1::4] = d[::4], -d[1::4]  # so that some weights are 0
    x = torch.diag(cpu.sample.normal(256)).bfloat16()
    f32_layer(cpu, matrix, acts, level).check(nibble.quantize(x, acts))


@pytest.mark.parametrize("name", SMALLEST_GGUF_WEIGHTS)
def test_each_weight_of_the_smallest_types(cpu, level, name):
    """The products are exact, and there are enough to meet every entry of a grid."""
    matrix = cpu.sample.weights(name, 800, 256)
    for acts in ("q8_1", "bf16"):
        cpu.acts = acts
        y = f32_layer(cpu, matrix, acts, level).run(cpu.exact(torch.eye(256).bfloat16()))
        assert torch.equal(y.T, nibble.dequantize(matrix)), acts


@pytest.mark.parametrize("weights", ["mxfp4", "int8", *GGUF_WEIGHTS])
def test_the_largest_integer_products(cpu, level, weights):
    """Every code, 32 times over, against -128 and 127: no 16-bit sum may saturate."""
    matrix = cpu.sample.weights(weights, 256, 256)
    every_byte = torch.arange(256, dtype=torch.uint8)[:, None]
    if weights in GGUF_WEIGHTS:
        fill_all_but_factors(matrix, every_byte)
    else:
        matrix.data[:] = every_byte
    x = cpu.sample.matrix("q8_1", 8, 256)
    x.data.view(4, 2, 8, 36)[..., 4:] = cpu.tensor([128, 127], torch.uint8)[:, None, None]
    layer = f32_layer(cpu, matrix, "q8_1", level)
    layer.check(x)
    for rows in (slice(2), slice(1), slice(1, 2)):
        layer.check(take_rows(x, rows))


@pytest.mark.parametrize("acts", ["q8_1", "bf16"])
@pytest.mark.parametrize("k", [28672, 2**19])
def test_long_sums_of_equal_terms(cpu, level, acts, k):
    """Their roundings all lean one way."""
    x = nibble.quantize(cpu.tensor([[1.3], [1.7], [0.37], [1.01]]).repeat(1, k), acts)
    ones = Matrix("int8", cpu.full((2, k), 77, torch.uint8), row_scales=cpu.tensor([1, 0.3]))
    layer = f32_layer(cpu, ones, acts, level)
    layer.check(x)
    layer.check(take_rows(x, slice(1)))


@pytest.mark.parametrize(
    ("acts", "weight_scale", "x_exponent", "outer_exponent"),
    [
        ("bf16", 254, -120, 0),  # the weights overflow FP32, and X is nearly subnormal
        ("bf16", 254, -130, 0),  # X is subnormal
        ("bf16", 0, 100, 0),  # the weights are subnormal
        ("bf16", 0, -20, 100),  # the sum underflows before its outer scale
        ("bf16", 250, 20, -100),  # and overflows
        ("q8_1", 0, -10, 100),
        ("q8_1", 254, 10, -100),
        ("mxfp8", 0, 120, 0),
        ("mxfp8", 254, -125, 0),
    ],
)
def test_scales_at_the_ends_of_the_range(
    cpu, level, acts, weight_scale, x_exponent, outer_exponent
):
    matrix = cpu.sample.weights("mxfp4", 40, 128)
    matrix.scales.fill_(weight_scale)
    matrix = matrix.replace(row_scales=cpu.full((40,), 2.0**outer_exponent, torch.float32))
    x = nibble.quantize((cpu.sample.normal(7, 128).double() * 2.0**x_exponent).float(), acts)
    layer = f32_layer(cpu, matrix, acts, level)
    layer.check(x)
    layer.check(take_rows(x, slice(1)))


@with_pairs(("mxfp4", "q8_1"), ("mxfp4", "bf16"), ("nvfp4", "q8_1"), ("mxfp8", "bf16"))
def test_nan_scales_stay_in_their_columns(cpu, level, weights, acts):
    matrix = cpu.sample.weights(weights, 40, 128)
    matrix.scales[3, 1] = 0x7F if weights == "nvfp4" else 0xFF
    for m in (1, 7):
        y = f32_layer(cpu, matrix, acts, level).check(cpu.sample.matrix(acts, m, 128))
        assert y.isnan().sum() == y[:, 3].isnan().sum() == m


@pytest.mark.parametrize("weights", ["bf16", Encoding("int8", 32), FP8_TILES], ids=str)
def test_subnormal_input_meets_huge_weights(cpu, level, weights):
    """Beside ordinary input that meets zeros, and so hides nothing."""
    matrix = cpu.sample.weights(weights, 40, 256)
    huge = matrix.data if weights == "bf16" else matrix.scales
    huge *= 2.0**100 / huge.abs().max()
    matrix.data.view(torch.uint8)[:, :2] = 0
    x = (cpu.sample.normal(7, 256) * 2.0**-127).bfloat16()
    x[:, 0] = 1
    f32_layer(cpu, matrix, "bf16", level).check(x)


def test_a_tiny_input_keeps_its_row_on_the_fast_path(cpu, level):
    """SiLU's tail makes such values. Sums in double precision would give other bits."""
    layer = f32_layer(cpu, cpu.sample.weights("q4_0", 64, 768), "bf16", level)
    x = cpu.sample.normal(7, 768).bfloat16()
    x[:, 5] = 0
    want = layer.run(x)
    x[:, 5] = 1e-35
    assert_same_bits(layer.run(x), want)


@with_pairs(("mxfp4", "q8_1"), ("mxfp4", "bf16"), ("bf16", "bf16"), (FP8_TILES, "f16"))
def test_a_sum_of_zeros_keeps_its_strip_on_the_fast_path(cpu, level, weights, acts):
    """One-hot input and pruned weights make such sums. A block of zeros has the least scale."""
    matrix, x = cpu.sample.weights(weights, 32, 768), cpu.sample.floats(7, 768, torch.float16)
    x[:, 512:] = 0
    x = nibble.quantize(x, acts)
    want = f32_layer(cpu, matrix, acts, level).run(x)
    want[:, 3] = 0
    matrix.data[3, : matrix.data.shape[1] * 2 // 3] = 0
    if weights == "mxfp4":
        matrix.scales[3, :16] = 0
    assert_same_bits(f32_layer(cpu, matrix, acts, level).run(x), want)


@pytest.mark.parametrize("weights", ["mxfp4", "q2_k", "iq1_m", "nvfp4"])
def test_rows_that_are_redone_among_rows_that_are_not(cpu, level, weights):
    matrix = cpu.sample.weights(weights, 40, 256)
    matrix = matrix.replace(row_scales=cpu.full((40,), 2.0**60, torch.float32))
    layer = f32_layer(cpu, matrix, "bf16", level, batch_invariant=True)
    x = cpu.sample.normal(75, 256)
    x[cpu.sample.normal(75) > 0] *= 2.0**-126
    y = layer.check(x.bfloat16())
    assert_same_bits(layer.run(x[33:].bfloat16()), y[33:])


@pytest.mark.parametrize("acts", ["q8_1", "bf16"])
def test_rows_of_zeros(cpu, level, acts):
    """They are spared the check for underflow, but a row that only begins with zeros is not."""
    matrix = cpu.sample.weights("mxfp4", 96, 128)
    matrix.data[[1, 33]] = matrix.data[70, :-16] = 0
    matrix.scales[1], matrix.scales[33], matrix.scales[70] = 0, 254, 0
    matrix = matrix.replace(row_scales=cpu.full((96,), 2.0**100, torch.float32))
    x = nibble.quantize(cpu.sample.normal(7, 128) * 2**-16, acts)
    assert f32_layer(cpu, matrix, acts, level).check(x)[:, 70].all()


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_activations_over_their_whole_range(cpu, level, activation):
    """The bias is the whole argument, so the sum's error bound hides nothing."""
    ends = cpu.tensor([0, -1e-30, 1e-30, -88.3, 88.3, -1e15, 1e15, torch.nan])
    z = torch.cat([cpu.sample.normal(2000) * 3, torch.linspace(-120, 120, 2000), ends])
    halves = "split" if activation in reference.GATED else None
    bias = torch.cat([z, z.flip(0)]) if halves else z
    options = {"halves": halves, "activation": activation}
    layer = f32_layer(cpu, cpu.constant(len(bias), 32), "bf16", level, **options)
    layer.check(cpu.full((1, 32), 0), bias=bias)


@pytest.mark.parametrize("dtype", reference.FLOATS.values(), ids=str)
def test_every_level_quantises_to_the_same_bytes(cpu, level, dtype):
    x = cpu.sample.floats(9, 256, dtype)
    x[0] = torch.arange(256) / 2 - 64
    x[0, ::32] = 127  # so that every other value is a tie
    x[1, :32], x[2, 5], x[3, 40] = 0, torch.inf, torch.nan
    x[4] *= 1e-38
    op = f32_layer(cpu, cpu.constant(16, 256), "q8_1", level).op
    quantised = nibble.Quantizer("q8_1", "cpu", consumer=op)(x)
    assert torch.equal(quantised.data, nibble.quantize(x, "q8_1").data)


@pytest.mark.parametrize("weights", ["mxfp4", "nvfp4", FP8_TILES, *GGUF_WEIGHTS], ids=str)
def test_packing_adds_under_one_percent(weights):
    packed = nibble.packed_size(nibble.Problem("cpu", weights, "bf16", 4096, 4096))
    assert packed < 1.01 * sum(Encoding.of(weights).bytes(4096, 4096))


@pytest.mark.parametrize("name", ["fp8", "f16", "bf16"])
def test_every_float_code(cpu, level, name):
    if name == "fp8":
        matrix = Matrix(name, torch.arange(256, dtype=torch.uint8)[:, None])
    else:
        codes = torch.arange(2**16).short()[:, None].view(reference.FLOATS[name])
        matrix = Matrix(name, codes[~codes.isinf()][:, None])
    acts = "f16" if name == "f16" else "bf16"
    for m in (1, 4):
        f32_layer(cpu, matrix, acts, level).check(cpu.full((m, 1), 1, reference.FLOATS[acts]))


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize(
    ("weights", "acts", "halves", "activation", "n"),
    [
        ("mxfp4", "q8_1", "interleaved", "swiglu_clamped", 74),
        ("q4_k", "bf16", "split", "swiglu", 74),
        (FP8_TILES, "bf16", "split", "swiglu", 74),
        (FP8_TILES, "f16", "split", "swiglu", 96),
        ("q6_k", "q8_1", None, "silu", 37),
        ("iq2_xs", "q8_1", "split", "swiglu", 74),
    ],
    ids=str,
)
def test_experts_and_epilogues(cpu, level, layout, weights, acts, halves, activation, n):
    experts = [cpu.sample.weights(weights, n, 256) for _ in range(4)]
    routing, x_rows = cpu.routing(layout, 4, 21)
    options = {"layout": layout, "activation": activation, "adds_residual": True}
    layer = cpu.layer(experts, acts, 21, halves=halves, cpu_level=level, **options)
    rows = x_rows if layout == "masked" else 21
    layer.check(
        cpu.sample.matrix(acts, x_rows, 256),
        routing=routing,
        bias=cpu.sample.normal(4, n) * 8,
        row_weights=cpu.sample.normal(rows),
        residual=cpu.sample.floats(rows, layer.op.out_cols, layer.op.out_dtype),
    )
    assert torch.equal(reference.decode(layer.op.weights.unpack(3)), reference.decode(experts[3]))


@pytest.mark.parametrize(
    ("weights", "acts", "hidden"),
    [
        ("q4_k", "q8_1", 256),
        ("mxfp4", "q8_1", 96),
        ("q6_k", "f16", 256),
        ("nvfp4", "bf16", 80),
        ("iq1_s", "q8_1", 256),
    ],
)
def test_a_whole_layer(cpu, level, weights, acts, hidden):
    experts = Experts.sample(cpu.sample, weights, 4, hidden, 256)
    moe = Moe(cpu, experts, acts, 3, 9, cpu_level=level)
    for tokens in (1, 9):
        x = cpu.sample.floats(tokens, hidden, torch.float16 if acts == "f16" else torch.bfloat16)
        ids = cpu.sample.integers(-1, 4, tokens, 3)
        moe.check(x, ids=ids, router_weights=cpu.sample.scales(tokens, 3), residual=x)


@pytest.mark.parametrize(("experts", "m"), [(2, 1700), (150, 300)])
def test_more_rows_or_experts_than_one_pass_holds(cpu, experts, m):
    matrices = [cpu.sample.weights("q4_0", 20, 64) for _ in range(experts)]
    layer = cpu.layer(matrices, "q8_1", m, layout="indexed")
    layer.check(cpu.sample.matrix("q8_1", m, 64), routing=cpu.sample.integers(0, experts, m))


@with_pairs(("mxfp4", "q8_1"), ("q4_k", "q8_1"), ("nvfp4", "bf16"), ("q5_k", "f16"))
def test_bits_depend_on_neither_threads_nor_other_rows(cpu, level, weights, acts):
    matrix, x = cpu.sample.weights(weights, 300, 768), cpu.sample.matrix(acts, 201, 768)
    want = f32_layer(cpu, matrix, acts, level, cpu_threads=1).run(x)
    for threads in (2, 5):
        layer = f32_layer(cpu, matrix, acts, level, cpu_threads=threads, batch_invariant=True)
        for rows in (slice(None), slice(7, 8), slice(100, 103), slice(3, 12)):
            assert_same_bits(layer.run(take_rows(x, rows)), want[rows], f"{threads} {rows}")
        assert layer.plan.threads == threads
