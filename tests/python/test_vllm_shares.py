"""The part of the vLLM plug-in that needs no vLLM. tests/vllm has the rest."""

import random

import pytest
import torch

import nibble
from nibble._vllm.shares import share_of
from nibble.testing.reference import decode
from nibble.testing.samples import Sampler

CPU = torch.device("cpu")


def random_cut(choices, size, unit):
    start, stop = sorted(choices.sample([*range(0, size, unit), size], 2))
    return slice(start, stop)


@pytest.mark.parametrize(
    "encoding",
    ["nvfp4", "mxfp8", "fp8", "fp8_g128x128", "int3_g64", "int4_g128_zeros", "int8_zeros"],
)
def test_any_share_has_the_stored_values(encoding):
    choices, sample = random.Random(0), Sampler("cpu")
    parts = [sample.weights(encoding, rows, 352) for rows in (256, 200, 64)]
    values = list(map(decode, parts))
    for _ in range(20):
        cols, unit = random_cut(choices, 352, 32), choices.choice([8, 32, 128])
        cuts = [random_cut(choices, part.rows, unit) for part in parts]
        share = share_of(list(zip(parts, cuts, strict=True)), cols, CPU)
        want = torch.cat([whole[rows, cols] for whole, rows in zip(values, cuts, strict=True)])
        torch.testing.assert_close(decode(share), want, rtol=2**-22, atol=0)


def test_cuts_between_blocks_keep_the_encoding():
    matrix = Sampler("cpu").weights("fp8_g128x128", 200, 352)
    share = share_of([(matrix, slice(0, 128)), (matrix, slice(128, 200))], slice(256, 352), CPU)
    assert share.encoding == matrix.encoding


@pytest.mark.parametrize(
    "encoding, stop, words",
    [
        ("mxfp4", 48, "whole blocks of 32"),
        ("int4_g128", 48, "whole blocks of 32"),
        ("int4_g64_ordered", 64, "act-order"),
    ],
)
def test_a_cut_that_no_encoding_holds_is_refused(encoding, stop, words):
    matrix = Sampler("cpu").weights(encoding, 8, 128)
    with pytest.raises(nibble.Error, match=words):
        share_of([(matrix, slice(0, 8))], slice(0, stop), CPU)
