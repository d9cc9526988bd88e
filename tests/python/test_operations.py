"""Epilogues, strides, routing, determinism, graphs and dependent launch."""

import pytest
import torch

import nibble
from layers import (
    LAYOUTS,
    Backend,
    also_dot_kernels,
    assert_equal,
    assert_same_bits,
    gpu_kernels,
    in_wider_rows,
    take_rows,
    with_pairs,
    with_tiled_scales,
)
from nibble import Encoding
from nibble.testing.reference import GATED

N, K = 200, 736
EPILOGUES = [
    (None, None, "f32", torch.float32),
    (None, None, "f16", torch.bfloat16),
    ("silu", None, "bf16", torch.float16),
    ("gelu", None, "f32", torch.float32),
    ("relu2", None, "f32", torch.bfloat16),
    ("swiglu", "split", "bf16", torch.float32),
    ("swiglu", "interleaved", "f32", torch.float16),
    ("swiglu_clamped", "split", "f32", torch.bfloat16),
    ("swiglu_clamped", "interleaved", "bf16", torch.bfloat16),
    ("gelu_tanh", None, "f32", torch.float32),
    ("geglu", "split", "f32", torch.float32),
    ("geglu_tanh", "interleaved", "f32", torch.float32),
]


@pytest.mark.parametrize(("activation", "halves", "out_type", "bias_type"), EPILOGUES, ids=str)
def test_epilogue(backend, activation, halves, out_type, bias_type):
    """With every scale, a bias, and an output that is aligned only to its elements."""
    m, n, sample = backend.rows(), 202, backend.sample
    weights = sample.weights("nvfp4", n, K)
    weights = weights.replace(
        row_scales=2 * sample.scales(n),
        tensor_scales=weights.tensor_scales * 4 * sample.scales(3),
        slice_rows=(101, 30, 71),
    )
    options = {"activation": activation, "halves": halves, "out_type": out_type}
    layer = backend.layer(weights, "bf16", m, full_size=out_type != "f32", **options)
    bias = (5 * sample.normal(n + 1)).to(bias_type)[1:]
    x = sample.matrix("bf16", m, K)
    layer.check(x, bias=bias)
    offset = layer.op.out_dtype.itemsize
    layer.check(x, bias=bias, row_weights=sample.normal(m), out_padding=3, out_offset=offset)


@also_dot_kernels
@pytest.mark.parametrize("activation", GATED)
def test_alpha_and_limit(backend, activation):
    """The bias is the whole argument, so the sum's error bound hides nothing."""
    m, n = backend.rows(150, 5), 208
    x, bias = backend.exact(backend.full((m, 256), 0)), 8 * backend.sample.normal(n)
    bias[4] = bias[7] = torch.nan  # a gate, and another's up
    options = {"activation": activation, "halves": "interleaved", "out_type": "f32"}
    for alpha, limit in ((0, 0), (0, 10), (0.6, 0), (2.5, 0.3), (1, torch.inf)):
        constants = {"activation_alpha": alpha, "activation_limit": limit}
        layer = backend.layer(backend.constant(n, 256), backend.acts, m, **options, **constants)
        layer.check(x, bias=bias)


def check_residual(layer, x, rows, sample, **given):
    """Wherever the residual and Y lie, the bits are the same."""
    op, size = layer.op, layer.op.out_dtype.itemsize
    residual = sample.floats(rows, op.out_cols, op.out_dtype)
    want = layer.check(x, residual=residual, **given)
    written = ~want.isnan()
    askew = {"out_padding": 3, "out_offset": size}
    for name, placing in {
        "strided": {"residual": in_wider_rows(residual, 48)},
        "unaligned": {"residual": in_wider_rows(residual, size, size)},
        "unaligned Y": {"residual": residual, **askew},
        "in place": {"residual": residual, "in_place": True},
        "unaligned, in place": {"residual": residual, "in_place": True, **askew},
    }.items():
        expected = torch.where(written, want, residual) if "in_place" in placing else want
        assert_same_bits(layer.run(x, **placing, **given), expected, f"{layer.plan}, {name}")
    layer.check(x, **given)


@also_dot_kernels
@pytest.mark.parametrize(
    ("layout", "out_type", "n", "halves"),
    [
        ("dense", "bf16", 208, None),
        ("dense", "f16", 201, None),
        ("dense", "f32", 202, "split"),
        ("indexed", "bf16", 208, "interleaved"),
        ("indexed", "f32", 208, None),
        ("contiguous", "f16", 208, "split"),
        ("contiguous", "f32", 201, None),
        ("masked", "bf16", 202, "interleaved"),
    ],
)
def test_residual(backend, layout, out_type, n, halves):
    m, sample = backend.rows(150, 6), backend.sample
    experts = [sample.weights("mxfp4", n, K) for _ in range(1 if layout == "dense" else 3)]
    options = {"layout": layout, "out_type": out_type, "activation": halves and "swiglu"}
    layer = backend.layer(
        experts, backend.acts, m, halves=halves, full_size=n == 208, adds_residual=True, **options
    )
    routing, x_rows = backend.routing(layout, len(experts), m)
    rows, x = max(m, x_rows), sample.matrix(backend.acts, x_rows, K)
    given = {"bias": sample.normal(len(experts), n), "row_weights": sample.normal(rows)}
    check_residual(layer, x, rows, sample, routing=routing, **given)


@gpu_kernels
@pytest.mark.parametrize("acts", ["bf16", "mxfp8"])
def test_a_split_of_k_adds_the_residual_once(backend, acts):
    m, k, sample = backend.rows(), 4096, backend.sample
    problem = nibble.Problem(backend.target, "mxfp4", acts, 208, k)
    splits = {plan.split_k for plan in backend.plans(problem, m, adds_residual=True)}
    weights, x = sample.weights("mxfp4", 208, k), sample.matrix(acts, m, k)
    for split_k in {min(splits - {1}, default=1), max(splits)}:
        layer = backend.layer(weights, acts, m, split_k=split_k, adds_residual=True)
        check_residual(layer, x, m, sample)


@also_dot_kernels
def test_the_residual_is_added_before_the_one_rounding(backend):
    """257 is no BF16 value. The row weight does not apply to the residual."""
    m = backend.rows(150, 5)
    layer = backend.layer(backend.constant(64, 256), backend.acts, m, adds_residual=True)
    given = {"bias": backend.full((64,), 1), "row_weights": backend.full((m,), 2, torch.float32)}
    assert_equal(layer.run(backend.ones(m, 256), residual=backend.full((m, 64), -512), **given), 2)


def test_a_residual_needs_an_operation_that_adds_one(device):
    on = Backend(device)
    with pytest.raises(nibble.Error, match="adds_residual"):
        on.layer(on.constant(64, 64), "bf16", 1).op(on.ones(1, 64), residual=on.ones(1, 64))


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@with_pairs(("mxfp4", "bf16"), ("mxfp4", "mxfp8"))
def test_gated_experts(backend, weights, acts, layout):
    m, sample = backend.rows(333, 27), backend.sample
    experts = [
        sample.weights(weights, N, K).replace(tensor_scales=sample.scales(2)) for _ in "12345"
    ]
    options = {"activation": "swiglu", "halves": "split", "layout": layout}
    layer = backend.layer(experts, acts, m, full_size=True, **options)
    routing, x_rows = backend.routing(layout, 5, m, torch.int64)
    arguments = {
        "routing": routing,
        "bias": sample.normal(5, N).bfloat16(),
        "row_weights": sample.normal(max(m, x_rows)),
    }
    if layout == "indexed":
        routing[0, 0] = 2**32  # an expert, if it were narrowed
        arguments["expert_map"] = backend.tensor([3, 1, -1, 9, 0, 4], torch.int32)
    x = sample.matrix(acts, x_rows, K)
    layer.check(x, **arguments)
    layer.check(x, **arguments, expected_m=2)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_hundreds_of_experts(backend, layout):
    count, sample = 300, backend.sample
    m = 3 if layout == "masked" else backend.rows(450, 30)
    distinct = [sample.weights("mxfp4", 24, 64) for _ in range(7)]
    layer = backend.layer([distinct[e % 7] for e in range(count)], "bf16", m, layout=layout)
    if layout == "masked":
        routing = sample.integers(0, m + 1, count)
    elif layout == "indexed":
        routing = sample.integers(0, count, m)
    else:
        routing = sample.integers(0, m + 1, count + 1).sort().values
    layer.check(sample.matrix("bf16", m * count if layout == "masked" else m, 64), routing=routing)


@pytest.mark.parametrize(
    ("layout", "routing"),
    [
        ("contiguous", [-5, 2**31 - 1, 3, 1000, -(2**31)]),
        ("masked", [-1, 1000, 2**31 - 1, -(2**31)]),
    ],
    ids=["contiguous", "masked"],
)
def test_senseless_routing_stays_in_bounds(backend, layout, routing):
    experts = [backend.sample.weights("mxfp4", 72, 192) for _ in range(4)]
    layer = backend.layer(experts, "bf16", 5, layout=layout)
    x = backend.sample.matrix("bf16", 20 if layout == "masked" else 5, 192)
    layer.run(x, routing=backend.tensor(routing, torch.int32))  # which checks the guard bytes
    good, _ = backend.routing(layout, 4, 5)
    layer.check(x, routing=good)


def widened(matrix, width):
    """Logical columns in physical rows of `width`."""
    arrays = {}
    for name in {"data", "scales", "zero_points"} & set(matrix.tensors):
        tensor = getattr(matrix, name)
        spare = -(-tensor.shape[1] * width // matrix.cols) - tensor.shape[1]
        arrays[name] = in_wider_rows(tensor, spare * tensor.itemsize)
    return matrix.replace(**arrays)


@pytest.mark.parametrize("layout", ["dense", "indexed"])
@with_pairs(
    (Encoding("int4", 32, zero_points=True), "bf16"),
    ("mxfp4", "mxfp8"),
    ("nvfp4", "nvfp4"),
    ("mxfp4", Encoding("fp8", 128)),
)
def test_strides_and_tiled_scales(backend, weights, acts, layout):
    m, k, sample = backend.rows(135, 27), 2880, backend.sample
    experts = [sample.weights(weights, 136, k) for _ in range(1 if layout == "dense" else 3)]
    routing, rows = backend.routing(layout, len(experts), m)
    x = sample.matrix(acts, rows, k)
    want = backend.layer(experts, acts, m, layout=layout).check(x, routing=routing)

    def tiled(matrix, extra_columns):
        has_tiles = matrix.encoding.format in ("mxfp4", "mxfp8", "nvfp4")
        return with_tiled_scales(matrix, extra_columns) if has_tiles else matrix

    forms = {
        "rows of 2944": lambda matrix: widened(matrix, 2944),
        "rows of 3072": lambda matrix: widened(matrix, 3072),
        "tiled scales": lambda matrix: tiled(matrix, 0),
        "wide tiled scales": lambda matrix: tiled(matrix, 4),
    }
    for name, form in forms.items():
        layer = backend.layer([form(expert) for expert in experts], acts, m, layout=layout)
        assert_same_bits(layer.run(form(x), routing=routing), want, f"{layer.plan}, {name}")


@with_pairs(("mxfp4", "bf16"), (Encoding("int3", 64, scale_type="f16", zero_points=True), "f16"))
def test_weights_need_only_element_alignment(device, weights, acts):
    backend = Backend(device)
    matrix = backend.sample.weights(weights, 72, K)
    odd = {n: in_wider_rows(t, t.itemsize, t.itemsize) for n, t in matrix.tensors.items()}
    backend.layer(matrix.replace(**odd), acts, 1).check(backend.sample.matrix(acts, 1, K))


@with_pairs(("mxfp4", "bf16"), ("mxfp4", "mxfp8"), ("nvfp4", "nvfp4"))
@pytest.mark.parametrize("k", [1440, 2880])  # on Hopper, whole and split in two
def test_batch_invariance(device, weights, acts, k):
    backend = Backend(device)
    matrix = backend.sample.weights(weights, 136, k)
    layer = backend.layer(matrix, acts, 257, batch_invariant=True, out_type="f32")
    pool = backend.sample.matrix(acts, 257, k)
    alone = layer.check(take_rows(pool, [0]))
    for m in (4, 16, 64, 257):
        for position in (0, m // 2 + 1, m - 1):
            y = layer.run(take_rows(pool, torch.arange(m, device=device).roll(position)))
            assert_same_bits(y[position], alone[0], f"{layer.plan} row {position} of {m}")


@pytest.mark.parametrize("layout", ["indexed", "masked"])
def test_a_graph_replays_with_new_routing(backend, layout):
    m, sample = backend.rows(111, 27), backend.sample
    experts = [sample.weights("mxfp4", N, K) for _ in range(4)]
    layer = backend.layer(experts, "mxfp8", m, layout=layout)
    routing, rows = backend.routing(layout, 4, m)
    x = sample.floats(rows, K, torch.bfloat16)
    y = layer.run(x, routing=routing)
    replay = backend.captured(lambda: layer.op(x, routing=routing, out=y))
    for _ in range(4):
        routing.copy_(sample.integers(0, 4 if layout == "indexed" else m + 1, *routing.shape))
        x.copy_(sample.floats(rows, K, torch.bfloat16))
        y.view(torch.int16).fill_(-1)
        replay()
        layer.verify(y, nibble.quantize(x, "mxfp8"), routing=routing)


@gpu_kernels
@with_pairs(("mxfp4", "bf16"), ("mxfp4", "mxfp8"))
@pytest.mark.parametrize("planned_for_pdl", [False, True])
def test_dependent_launch_waits_for_its_input(backend, weights, acts, planned_for_pdl):
    """Each call reads what the one before wrote, and overwrites what that one read."""
    m, size = backend.rows(150, 16), 2048
    matrix = backend.sample.weights(weights, size, size)
    start = backend.sample.floats(m, size, torch.bfloat16)
    # Both runs keep to one plan, because another may add in another order.
    plan = backend.layer(matrix, acts, m, pdl=planned_for_pdl).op.plan(m)
    results = []
    for pdl in (False, True):
        op = backend.layer(matrix, acts, m, pdl=pdl, **plan.constraints).op
        a, b = start.clone(), torch.empty_like(start)

        def chain(op=op, a=a, b=b):
            a.copy_(start)
            for _ in range(8):
                op(a, out=b)
                op(b, out=a)

        chain()
        results.append(a.clone())
        backend.captured(chain)()
        results.append(a)
    assert results[0].isfinite().all()
    for name, y in zip(("graph", "PDL", "PDL in a graph"), results[1:], strict=True):
        assert_same_bits(y, results[0], f"{op.plan(m)}, {name}")


@gpu_kernels
def test_dependent_launch_waits_for_its_residual(backend):
    """Each call adds to what the one before wrote, and reads nothing else of it."""
    m, size = backend.rows(150, 16), 2048
    options = {"pdl": True, "adds_residual": True, "out_type": "f32"}
    op = backend.layer(backend.constant(size, size, -11), "bf16", m, **options).op
    x, y = backend.ones(m, size), backend.full((m, size), 0, torch.float32)

    def chain():
        for _ in range(16):
            op(x, residual=y, out=y)

    chain()
    backend.captured(chain)()
    assert_equal(y, 32, op.plan(m))


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_prepared_input_in_every_row_layout(backend, layout):
    """A fused activation and quantiser feeds the next multiplication."""
    m = backend.rows(111, 27)
    experts = [backend.sample.weights("mxfp4", N, K) for _ in range(4)]
    layer = backend.layer(experts, "mxfp8", m, layout=layout)
    routing, rows = backend.routing(layout, 4, m)
    options = {"activation": "swiglu", "halves": "split", "consumer": layer.op}
    quantizer = nibble.Quantizer("mxfp8", backend.device, **options)
    x = backend.sample.floats(rows, 2 * K, torch.bfloat16)
    prepared = quantizer.prepared(x, top_k=m // rows if layout == "indexed" else 1)
    want = layer.check(quantizer(x), routing=routing)
    assert_same_bits(layer.run(prepared, routing=routing), want, layer.plan)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("halves", [None, "interleaved"])
@pytest.mark.parametrize(
    ("acts", "tile"),
    [("bf16", (256, 128, 64)), ("bf16", (96, 256, 64)), ("mxfp8", (176, 128, 256))],
)
@pytest.mark.parametrize("adds_residual", [False, True])
def test_staged_output_of_every_tile_height(layout, halves, acts, tile, adds_residual):
    """Counts lie on both sides of each height and each box. The last tile is only partly staged."""
    on, n, k = Backend("wgmma"), 208, 320
    counts = [rows + more for rows in range(16, tile[0] + 1, 16) for more in (0, 1)]
    counts = [sum(counts)] if layout == "dense" else counts
    experts, rows = (
        [on.sample.weights("mxfp4", n, k) for _ in counts],
        on.tensor(counts, torch.int32),
    )
    m = max(counts) if layout == "masked" else sum(counts)
    routing = {
        "dense": None,
        "indexed": torch.repeat_interleave(rows.long())[torch.arange(sum(counts)).flip(0)],
        "contiguous": torch.cat([rows[:1] * 0, rows.cumsum(0)]),
        "masked": rows,
    }[layout]
    options = dict(zip(("block_m", "block_n", "block_k"), tile, strict=True), split_k=1)
    options["adds_residual"] = adds_residual
    activation = halves and "swiglu_clamped"
    layer = on.layer(
        experts, acts, m, halves=halves, layout=layout, activation=activation, **options
    )
    x = on.sample.matrix(acts, m * len(counts) if layout == "masked" else m, k)
    given = {"routing": routing, "bias": on.sample.normal(len(counts), n)}
    if adds_residual:
        check_residual(layer, x, x.rows, on.sample, **given)
    else:
        assert_same_bits(layer.check(x, **given), layer.run(x, out_padding=1, **given), layer.plan)
