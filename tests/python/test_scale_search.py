"""The search for block scales, against a search of the test's own."""

import pytest
import torch
from program import dequantize, refused, run
from writers import LAYER, plain

import nibble
from nibble.testing.reference import decode
from test_quantize import round_to

BLOCKS = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32, "int4_g32": 32, "int2_g64_bf16scales": 64}


def weights(rows=24, cols=256):
    """With heavy tails, and rows of many sizes."""
    generator = torch.Generator().manual_seed(0)
    normal = torch.randn(3, rows, cols, generator=generator)
    return normal[0] * (normal[1] / 2).exp() * 2 ** (3 * normal[2, :, :1]).round()


def block_errors(x, values, block, power=2):
    return (values.double() - x).view(len(x), -1, block).pow(power).sum(2)


@pytest.mark.parametrize("to", BLOCKS)
def test_no_block_is_worse_and_many_are_better(to):
    x = weights()
    usual, found = (decode(nibble.quantize(x, to, scale_search=on)) for on in (False, True))
    before, after = (block_errors(x, values, BLOCKS[to]) for values in (usual, found))
    assert (after <= before * (1 + 1e-5)).all()
    assert to == "mxfp8" or (after < 0.99 * before).float().mean() > 0.15


def test_nvfp4_takes_the_best_of_its_nine_scales():
    x, one = weights().clamp(-2000, 2000), torch.ones(1)
    usual = nibble.quantize(x, "nvfp4", tensor_scale=one).scales.view(torch.uint8).int()
    tried = []
    for step in (0, -2, -1, *range(1, 7)):
        codes = (usual + step).clamp(1, 126).to(torch.uint8)
        scales = codes.view(torch.float8_e4m3fn).float().repeat_interleave(16, 1)
        tried.append(round_to("nvfp4", x / scales) * scales)
    squared, fourth = (torch.stack([block_errors(x, t, 16, p) for t in tried]) for p in (2, 4))
    found = decode(nibble.quantize(x, "nvfp4", tensor_scale=one, scale_search=True))
    got, want = (
        block_errors(x, found, 16, 4),
        fourth.where(squared <= squared[0], torch.inf).amin(0),
    )
    torch.testing.assert_close(got[usual > 0], want[usual > 0], rtol=1e-5, atol=0)


def test_integers_gain_their_lowest_code():
    x = torch.arange(-8.0, 8).repeat(2)[None]
    assert torch.equal(decode(nibble.quantize(x, "int4_g32", scale_search=True)).float(), x)


@pytest.mark.parametrize("to", [*BLOCKS, "fp8_g128x128"])
def test_zeros_and_values_that_are_not_finite_are_as_without_it(to):
    x = torch.zeros(3, 256)
    x[1, 3], x[2, 200] = torch.nan, torch.inf
    usual, found = (decode(nibble.quantize(x, to, scale_search=on)) for on in (False, True))
    torch.testing.assert_close(found, usual, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("to", ["fp8", "int8", "bf16", "q8_1"])
def test_a_format_without_block_scales_is_refused(to):
    with pytest.raises(nibble.Error, match=f"{to} has no block scales"):
        nibble.quantize(weights(), to, scale_search=True)


def test_the_program_and_python_agree(tmp_path):
    stored = plain(40, 192)
    source = stored.save(tmp_path / "source")
    run("quantize", source, tmp_path / "out", "--format", "nvfp4", "--scale-search")
    got = dequantize(tmp_path, tmp_path / "out", LAYER)
    layer = torch.nn.Linear(192, 40, bias=False, dtype=torch.bfloat16)
    layer.weight.data = stored.tensors["weight"]
    for on in (True, False):
        packed = nibble.quantize_module(layer, "nvfp4", scale_search=on)
        assert torch.allclose(nibble.dequantize(packed.op.weights.unpack()), got, atol=0) == on
    words = "quantize", source, tmp_path / "fp8", "--format", "fp8", "--scale-search"
    refused(*words, status=2, saying=["--scale-search"])
