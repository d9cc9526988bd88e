"""A small case of each GPU kernel family, for compute-sanitizer; see docs/testing.md."""

import pytest
import torch

import nibble
from layers import LAYOUTS, Backend, also_dot_kernels, assert_same_bits, pascal_kernels, with_pairs
from moe_layers import Moe
from nibble import Encoding
from nibble.testing.experts import Experts
from nibble.testing.norms import NormCase, sinkhorn
from nibble.testing.reference import decode, k_multiple
from nibble.testing.samples import Sampler
from norm_runs import check_norm

N, K = 136, 1184
ACT_ORDER = Encoding("int4", 128, scale_type="f16", zero_points=True, column_order=True)


def run_exactly(layer, x, **arguments):
    """With no guard bytes, so that every buffer ends where the sanitizer thinks it does."""
    want = layer.check(x, **arguments)
    written = ~want.isnan().any(1)
    assert_same_bits(layer.op(x, **arguments)[written], want[written], layer.plan)


def run_and_unpack(backend, weights, acts, **options):
    m, k = backend.rows(70), K + -K % k_multiple(weights)
    matrix = backend.sample.weights(weights, N, k)
    layer = backend.layer(matrix, acts, m, full_size=True, **options)
    run_exactly(layer, backend.sample.matrix(acts, m, k), bias=backend.sample.normal(N))
    assert torch.equal(decode(layer.op.weights.unpack()), decode(matrix))


@with_pairs(
    ("mxfp4", "bf16"),
    ("mxfp4", "mxfp8"),
    ("int8", "int8"),
    (ACT_ORDER, "f16"),
    ("q5_0", "f16"),
    ("q4_k", "q8_1"),
    ("iq1_m", "bf16"),
    (Encoding("int4", 128, scale_type="bf16"), "fp8"),
    (Encoding("fp8", 128, 128), Encoding("fp8", 128)),
)
def test_routes(backend, weights, acts):
    run_and_unpack(backend, weights, acts)


@pascal_kernels
@pytest.mark.parametrize("vmad", [False, True], ids=["usual", "vmad"])
@pytest.mark.parametrize("weights", ["q4_0", "q6_k", "iq4_xs", "iq2_xs", "mxfp4"])
def test_dot_products(backend, weights, vmad):
    run_and_unpack(backend, weights, "q8_1", vmad=vmad)


@also_dot_kernels
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_five_rows_on_the_last_expert(backend, layout):
    routing = {"indexed": [3] * 5, "contiguous": [0, 0, 0, 0, 5], "masked": [0, 0, 0, 5]}[layout]
    experts = [backend.sample.weights("mxfp4", 72, 192) for _ in range(4)]
    layer = backend.layer(experts, backend.acts, 5, layout=layout)
    x = backend.sample.matrix(backend.acts, 20 if layout == "masked" else 5, 192)
    run_exactly(layer, x, routing=backend.tensor(routing, torch.int32))


@pytest.mark.parametrize("field", ["split_k", "cluster_n"])
def test_blocks_that_cooperate(backend, field):
    m, n, k = backend.rows(70), 600, 2880
    plans = backend.plans(nibble.Problem(backend.target, "mxfp4", "bf16", n, k), m)
    plan = next((plan for plan in plans if getattr(plan, field) > 1), None)
    if plan is None:
        pytest.skip(f"no plan of this kernel has {field} above 1")
    constraints = plan.constraints | {"stages": 2}  # so that the ring goes round
    layer = backend.layer(backend.sample.weights("mxfp4", n, k), "bf16", m, **constraints)
    run_exactly(layer, backend.sample.matrix("bf16", m, k))


@pytest.mark.gpu
@pytest.mark.parametrize("halves", [None, "split"])
def test_staged_tiles_of_experts(halves):
    """There are more tiles than multiprocessors, so that a block fills its staging twice."""
    on, counts = Backend("wgmma"), [96, 70, 50, 20] * 9
    experts = [on.sample.weights("mxfp4", 496, 128)] * len(counts)
    options = {"layout": "contiguous", "activation": halves and "swiglu", "split_k": 1}
    layer = on.layer(
        experts, "bf16", sum(counts), halves=halves, block_m=96, block_n=128, **options
    )
    offsets = on.tensor([0, *counts], torch.int32).cumsum(0)
    run_exactly(layer, on.sample.matrix("bf16", sum(counts), 128), routing=offsets)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "plan", [{"block_m": 64, "split_k": 2}, {"block_m": 256, "cluster_n": 2}], ids=str
)
def test_weights_that_wgmma_reads_itself(plan):
    on, acts = Backend("wgmma_ss"), Encoding("fp8", 128)
    matrix = on.sample.weights(Encoding("fp8", 128, 128), N, 2 * K)
    layer = on.layer(matrix, acts, 300, block_n=128, stages=2, **plan)
    run_exactly(layer, on.sample.matrix(acts, 300, 2 * K))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["wgmma", "wgmma_ss"])
def test_gathered_rows_and_drawn_tiles(kernel):
    """There are more tiles than multiprocessors."""
    on, acts = Backend(kernel), Encoding("fp8", 128)
    experts = [on.sample.weights(Encoding("fp8", 128, 128), 1280, 416)] * 16
    options = {"layout": "indexed", "split_k": 1, "cluster_n": 1, "stages": 2}
    layer = on.layer(experts, acts, 300, block_m=64, block_n=128, **options)
    ids, x_rows = on.routing("indexed", 16, 300)
    run_exactly(layer, on.sample.matrix(acts, x_rows, 416), routing=ids)


@pytest.mark.gpu
@with_pairs(("nvfp4", "nvfp4"), (Encoding("fp8", 128, 128), Encoding("fp8", 128)))
def test_layers_of_two_kernels(weights, acts):
    on = Backend("gemv")
    matrices = Experts.sample(on.sample, weights, 4, 2336, 96)
    moe = Moe(on, matrices, acts, 3, 2, planned=True, kernel="gemv")
    x, ids = (
        on.sample.floats(2, 2336, torch.bfloat16),
        on.tensor([[3, 0, 1], [-1, 3, 4]], torch.int32),
    )
    for rows, given in ((x, {"ids": ids}), (x[:1], {"logits": on.sample.normal(1, 5)})):
        assert_same_bits(moe.layer(rows, **given), moe.check(rows, **given), moe.context)


@pytest.mark.parametrize("acts", ["mxfp8", "nvfp4", "int8"])
def test_quantizers(device, acts):
    x = Sampler(device).floats(5, 2 * K, torch.bfloat16)
    got = nibble.quantize(x, acts, activation="swiglu", halves="split")
    gate, up = x.double().chunk(2, dim=1)
    want = gate * gate.sigmoid() * up
    assert ((decode(got) - want).abs() <= 0.2 * want.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("acts", ["bf16", "mxfp8"])
def test_mixture_of_experts(device, acts):
    on = Backend(device)
    moe = Moe(on, Experts.sample(on.sample, "mxfp4", 6, 192, 96), acts, 3, 342)
    expert_map = on.tensor([5, -1, 0, 3, 1, 2, 4], torch.int32)
    for tokens in (3, 342):  # one block sorts, and several
        x = on.sample.floats(tokens, 192, torch.bfloat16)
        ids = on.sample.integers(-1, 8, tokens, 3, dtype=torch.int64)
        for given in ({"ids": ids}, {"logits": on.sample.normal(tokens, 7)}):
            want = moe.check(x, **given, expert_map=expert_map)
            assert_same_bits(moe.layer(x, **given, expert_map=expert_map), want, moe.context)


@pytest.mark.parametrize(
    ("mixing", "streams", "width", "to", "options"),
    [
        ("post_combined", 4, 1024, "mxfp4", {"mmq": "mxfp4"}),
        ("post", 3, 160, "q8_1", {"mmq": "d2s6", "rotation": 32}),
        ("pre", 4, 464, "nvfp4", {}),
        ("pre_elementwise", 2, 77, "int4", {}),
        ("add", 1, K, "mxfp8", {}),
    ],
)
def test_norms(device, mixing, streams, width, to, options):
    on = Backend(device)
    gate = None if mixing == "add" else "sigmoid"
    case = NormCase(
        width, torch.bfloat16, mixing, streams, gate=gate, weight=on.sample.normal(width)
    )
    if to == "mxfp8":
        options = {"consumer": on.layer(on.sample.weights("mxfp4", N, K), to, 150).op}
    norm = case.norm(device, quantizer=nibble.Quantizer(to, device, **options))
    for tokens in (3, 150):  # a token over several blocks, and in one
        arrays = case.inputs(on.sample, tokens)
        want = check_norm(case, norm, arrays)
        assert torch.equal(norm(**arrays, outputs=want._fields).f32, want.f32)
    arrays["residual"] = arrays["residual"].repeat_interleave(2, dim=2)[..., ::2]
    assert torch.equal(norm(**arrays, outputs=want._fields).f32, want.f32)


def test_sinkhorn(device):
    logits = Sampler(device).normal(35, 3, 3)
    got = nibble.Sinkhorn(3, device)(logits.flatten(1))
    torch.testing.assert_close(got, sinkhorn(logits).float())
