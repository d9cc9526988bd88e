"""Short tiles on Hopper, which apply scales of another type than their operands' to the sums."""

import pytest

from layers import Backend, with_pairs
from nibble import Encoding
from nibble.testing import reference
from nibble.testing.reference import Expected

TILES = [
    ("stream", 8, 224, 256),
    ("stream", 16, 32, 512),
    ("wgmma", 16, 64, 128),
    ("wgmma", 64, 256, 128),
]


@pytest.mark.gpu
@pytest.mark.parametrize("tile", TILES, ids=lambda tile: "-".join(map(str, tile)))
@with_pairs(
    (Encoding("int4", 128, scale_type="f16"), "bf16"),
    (Encoding("int4", 128, scale_type="bf16", zero_points=True), "f16"),
    (Encoding.of("fp8_g128x128"), "bf16"),
)
def test_no_weight_is_rounded(tile, weights, acts):
    """So they meet the bound of an exact route. K ends inside a group, and inside a unit."""
    kernel, *sizes = tile
    on, n, k, m = Backend(kernel), 520, 1184, 70
    options = dict(zip(("block_m", "block_n", "block_k"), sizes, strict=True), out_type="f32")
    matrix, x = on.sample.weights(weights, n, k), on.sample.matrix(acts, m, k)
    want = Expected.product(reference.decode(x), reference.decode(matrix), eps=2**-16)
    for split_k in (1, 2):
        layer = on.layer(matrix, acts, m, split_k=split_k, **options)
        want.check(layer.run(x), str(layer.plan))
