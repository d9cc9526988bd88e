"""What only the portable kernel has: a K split through the workspace, and sums in integers."""

import pytest
import torch

import nibble
from layers import Backend, assert_same_bits, with_pairs
from nibble import Encoding, Matrix, Problem


@pytest.mark.parametrize("target", ["sm80", "sm86", "sm120"])
def test_a_narrow_layer_fills_the_gpu(target):
    plan = nibble.plan(Problem(target, "int4", "bf16", 512, 7168), 1)
    assert (plan.kernel, 512 // plan.block_n * plan.split_k >= 64) == ("portable", True)


def test_experts_are_not_split():
    with pytest.raises(nibble.Error, match="split_k is 2, and the portable kernel's limit"):
        nibble.plan(Problem("sm80", "int4", "bf16", 512, 7168, 4), 1, layout="indexed", split_k=2)


@pytest.mark.parametrize(
    ("target", "weights", "k", "route"),
    [
        ("sm80", "int8", 131_040, "int8"),
        ("sm120", "int4", 4096, "int8"),
        ("sm80", "int8", 131_072, "bf16"),  # 2^17 products of 2^14 would overflow
        ("sm80", Encoding("int8", 128), 4096, "bf16"),
        ("sm75", "int8", 4096, "f16"),
    ],
)
def test_integers_take_the_int8_route_where_their_sums_fit(target, weights, k, route):
    assert nibble.plan(Problem(target, weights, "int8", 256, k), 512).route == route


@pytest.mark.gpu
def test_the_largest_integer_sum():
    on, k = Backend("portable"), 131_040
    least = Matrix("int8", on.full((16, k), -128, torch.int8), row_scales=on.tensor([1] * 16))
    layer = on.layer(least, "int8", 16, split_k=1, out_type="f32")
    assert (layer.run(least) == 128 * 128 * k).all()
    assert layer.plan.route == "int8"


@pytest.mark.gpu
@with_pairs(("nvfp4", "bf16"), ("int4", "int4"), ("int8", "int8"), ("q4_0", "q8_1"))
@pytest.mark.parametrize(("block_m", "block_n"), [(8, 32), (64, 192), (96, 128), (128, 128)])
def test_every_split_and_depth(weights, acts, block_m, block_n):
    """No size is whole, and the last part of K is the shortest."""
    on, m, n, k = Backend("portable"), 2 * block_m + 3, 2 * block_n + 20, 1824
    matrix, x = on.sample.weights(weights, n, k), on.sample.matrix(acts, m, k)
    tile = {"block_m": block_m, "block_n": block_n, "block_k": 64, "adds_residual": True}
    for split_k, stages in (1, 2), (2, 3), (3, 2), (8, 3):
        layer = on.layer(matrix, acts, m, split_k=split_k, stages=stages, **tile)
        given = {"bias": on.sample.normal(n), "residual": on.sample.floats(m, n, torch.bfloat16)}
        assert_same_bits(layer.check(x, **given), layer.run(x, **given))
