"""The gemv kernels, alone and as a layer of two kernels."""

import itertools
import math

import pytest
import torch

import nibble
from layers import Backend, assert_equal, assert_same_bits, in_wider_rows, poisoned, with_pairs
from moe_layers import Moe
from nibble import Encoding
from nibble.testing.experts import Experts

PAIRS = [
    ("nvfp4", "bf16"),
    ("mxfp4", "mxfp8"),
    ("mxfp4", "mxfp4"),
    ("nvfp4", "nvfp4"),
    ("bf16", "bf16"),
    (Encoding.of("fp8_g128x128"), Encoding.of("fp8_g128")),
    (Encoding.of("int4_g128"), "f16"),
    (Encoding("int4", 128, scale_type="f16", zero_points=True), "bf16"),
    (Encoding.of("fp8_g128x128"), "fp8"),
    ("fp8", Encoding.of("fp8_g128")),
    ("fp8", "fp8"),
    ("int8", "int8"),
]
QWEN = nibble.Problem("sm90", "nvfp4", "bf16", 1536, 2048, 128, "split")


@pytest.fixture
def on():
    return Backend("gemv")


def layer_of(on, weights, acts, experts, top_k, hidden, width, **options):
    matrices = Experts.sample(on.sample, weights, experts, hidden, width)
    return Moe(on, matrices, acts, top_k, 40, planned=True, kernel="gemv", **options)


def routing(on, tokens, top_k, experts):
    ids = on.sample.integers(-1, experts + 1, tokens, top_k)
    ids[0, -1] = 0
    return {"ids": ids, "router_weights": on.sample.scales(tokens, top_k)}


def test_the_planner_takes_it_for_a_token_or_two():
    options = {"layout": "indexed", "activation": "swiglu"}
    assert nibble.plan(QWEN, 8, **options).kernel == "gemv"
    assert nibble.plan(QWEN, 128, **options).kernel != "gemv"
    wide = nibble.Problem("sm90", "mxfp4", "bf16", 5760, 2880, 32, "split")
    assert nibble.plan(wide, 12, **options).kernel != "gemv"
    assert nibble.plan(QWEN, 8, batch_invariant=True, **options).kernel != "gemv"
    with pytest.raises(nibble.Error, match="only the indexed layout"):
        nibble.plan(QWEN, 8, kernel="gemv", layout="contiguous", activation="swiglu")


@pytest.mark.gpu
@with_pairs(*PAIRS)
def test_pairs(on, weights, acts):
    """Shares that start and end inside runs, several groups of slots, and every form of input."""
    for n, k in ((1100, 1184), (19, 32), (33_000, 160)):
        matrices = [on.sample.weights(weights, n, k) for _ in range(3)]
        layer = on.layer(matrices, acts, 99, layout="indexed", adds_residual=True)
        for m in (1, 6, 32, 99):
            ids, x_rows = on.routing("indexed", 3, m)
            floats = on.sample.floats(x_rows, k, torch.float16 if acts == "f16" else torch.bfloat16)
            x = floats if acts in ("bf16", "f16") else nibble.quantize(floats, acts)
            given = {
                "routing": ids,
                "bias": on.sample.normal(3, n),
                "row_weights": on.sample.scales(m),
                "residual": on.sample.floats(m, n, layer.op.out_dtype),
            }
            assert_same_bits(layer.run(floats, **given), layer.check(x, **given), str(layer.plan))


@pytest.mark.gpu
@with_pairs(*PAIRS)
def test_layers(on, weights, acts):
    moe = layer_of(on, weights, acts, 5, 7, 2336, 416)
    dtype = moe.layer.out_dtype
    biases = {"gate_up_bias": on.sample.normal(5, 832), "down_bias": on.sample.normal(5, 2336)}
    for tokens in (1, 2, 5, 40):
        assert {plan.kernel for plan in moe.layer.plans(tokens)} == {"gemv"}
        x, residual = (on.sample.floats(tokens, 2336, dtype) for _ in range(2))
        moe.check(x, **routing(on, tokens, 7, 5), **biases, residual=residual, out_padding=3)
    moe.check(x[:1], logits=on.sample.normal(1, 9), expert_map=on.sample.integers(0, 6, 9))


@pytest.mark.gpu
@pytest.mark.parametrize("scoring", ["softmax_after", "softmax_before"])
@pytest.mark.parametrize("weights_on_input", [False, True])
def test_the_logits_of_one_token(on, scoring, weights_on_input):
    """With ties, logits that cannot be chosen, more than a warp holds, and experts elsewhere."""
    settings = {"scoring": scoring, "weights_on_input": weights_on_input}
    moe = layer_of(on, "mxfp4", "bf16", 5, 4, 192, 96, **settings)
    x = on.sample.floats(1, 192, torch.bfloat16)
    for count, dtype in ((4, torch.float16), (128, torch.bfloat16), (300, torch.float32)):
        logits = ((on.sample.normal(1, count) * 3).round() / 2).to(dtype)
        expert_map = on.sample.integers(0, 7, count)
        moe.check(x, logits=logits, expert_map=expert_map)
        logits[0, : count - 2] = on.tensor([math.nan, -math.inf] * (count // 2 - 1), dtype)
        moe.check(x, logits=logits, expert_map=expert_map % 5)
    assert_equal(moe.check(x, logits=on.full((1, 5), math.nan)), 0)


@pytest.mark.gpu
@pytest.mark.parametrize("top_k", [1, 32])
def test_tokens_with_no_expert_and_rows_of_any_alignment(on, top_k):
    moe = layer_of(
        on, "int8", "bf16", 3, top_k, 75, 37, out_type="f32", weights_on_input=top_k == 1
    )
    x, given = (
        in_wider_rows(on.sample.floats(3, 75, torch.bfloat16), 2, 258),
        routing(on, 3, top_k, 3),
    )
    given["ids"][1], given["router_weights"][1] = -1, torch.nan
    assert_equal(moe.check(x, **given)[1:2], 0)
    residual = on.sample.floats(3, 75, torch.float32)
    want = moe.check(x, residual=residual, **given)
    assert_equal(want[1:2], residual[1:2])
    assert_same_bits(moe.run(x, residual=residual, in_place=True, **given), want)


@pytest.mark.gpu
def test_static_tensor_scales(on):
    moe = layer_of(on, "nvfp4", "nvfp4", 3, 2, 192, 96)
    x, given = on.sample.floats(2, 192, torch.bfloat16), routing(on, 2, 2, 3)
    scales = {"tensor_scale": on.tensor([0.005]), "down_tensor_scale": on.tensor([0.003])}
    assert not torch.equal(moe.check(x, **given, **scales), moe.check(x, **given))


@pytest.mark.gpu
def test_experts_too_wide_for_the_second_kernel(on):
    moe = layer_of(on, "mxfp4", "bf16", 3, 32, 64, 4096)
    first, second = moe.layer.plans(2)
    assert first.kernel == "gemv" != second.kernel
    moe.check(on.sample.floats(2, 64, torch.bfloat16), **routing(on, 2, 32, 3))


@pytest.mark.gpu
def test_chained_layers_wait_for_each_other(on):
    moe = layer_of(on, "mxfp4", "mxfp8", 5, 7, 2336, 416, pdl=True)
    rows = [on.sample.floats(1, 2336, torch.bfloat16) for _ in range(4)]
    given, workspace = routing(on, 1, 7, 5), poisoned(moe.layer.workspace_size(1), "cuda")

    def layers():
        for x, y in itertools.pairwise(rows):
            moe.layer(x, **given, out=y, workspace=workspace)

    replay = on.captured(layers)
    for _ in range(3):
        rows[0].copy_(on.sample.floats(1, 2336, torch.bfloat16))
        given["ids"].copy_(routing(on, 1, 7, 5)["ids"])
        replay()
        for x, y in itertools.pairwise(rows):
            moe.experts.expected(moe.layer, x, **given).check(y, "chained")
