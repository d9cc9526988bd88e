"""What an engine needs to load a model: packing many experts, and moving packed memory."""

import pytest
import torch

import nibble
from nibble.testing import reference
from nibble.testing.samples import Sampler

N, K = 72, 256


def assert_product(op, matrix, sample, **arguments):
    x = sample.floats(5, K, torch.bfloat16)
    want = reference.Expected.product(x.double(), reference.decode(matrix), 2**-8)
    want.check(op(x, **arguments))


def assert_holds(weights, experts):
    for expert, matrix in enumerate(experts):
        got = reference.decode(weights.unpack(expert))
        torch.testing.assert_close(got, reference.decode(matrix), rtol=2**-22, atol=0)


def with_range(matrix, spread):
    scales = torch.full_like(matrix.scales, 90)
    scales[:, 0] += spread
    return matrix.replace(scales=scales)


@pytest.mark.parametrize("encoding", ["mxfp4", "fp8_g128x128", "int4_g64_zeros_ordered"])
def test_experts_are_packed_together(device, encoding):
    sample = Sampler(device)
    experts = [sample.weights(encoding, N, K) for _ in range(70)]
    weights = nibble.pack(experts)
    changes = {expert: sample.weights(encoding, N, K) for expert in (69, 3)}
    weights.repack_experts(changes)
    assert_holds(weights, [changes.get(e, matrix) for e, matrix in enumerate(experts)])


def test_each_expert_keeps_its_own_range(device):
    matrix = Sampler(device).weights("mxfp4", N, K)
    weights = nibble.pack([with_range(matrix, spread) for spread in (3, 40, 9)])
    assert weights.range == 40
    weights.repack_experts({1: with_range(matrix, 5)})
    assert weights.range == 9


def test_a_refused_source_changes_no_expert(device):
    sample = Sampler(device)
    experts = [sample.weights("int4_g64_zeros_ordered", N, K) for _ in range(3)]
    weights = nibble.pack(experts)
    repeated = experts[0].replace(column_order=torch.zeros_like(experts[0].column_order))
    with pytest.raises(nibble.Error, match="column_order"):
        weights.repack_experts({0: experts[1], 2: repeated})
    assert_holds(weights, experts)


@pytest.mark.gpu
def test_a_source_beyond_the_prepared_range_changes_no_expert():
    sample = Sampler("cuda")
    experts = [sample.weights("mxfp4", N, K) for _ in range(2)]
    op = nibble.prepare(nibble.pack(experts, "f16"), layout="indexed", max_m=1)
    with pytest.raises(nibble.Error, match="expert 1 needs a range of 70"):
        op.weights.repack_experts({0: experts[1], 1: with_range(experts[0], 70)})
    assert_holds(op.weights, experts)


@pytest.mark.parametrize("encoding", ["mxfp4", "nvfp4", "int4_g64_zeros_ordered", "q4_k"])
def test_moved_memory_is_adopted(device, encoding):
    sample = Sampler(device)
    matrix = sample.weights(encoding, N, K)
    original = nibble.pack(with_range(matrix, 65) if encoding == "mxfp4" else matrix)
    matrix = original.unpack()
    memory = torch.empty(original.memory.nbytes + 16, dtype=torch.uint8, device=device)[16:]
    memory.copy_(original.memory)
    original.memory.fill_(0xFF)
    adopted = original.adopt(memory)
    assert adopted.range == original.range
    del original
    op = nibble.prepare(adopted, max_m=5)
    assert op.plan(5).range >= adopted.range
    assert_product(op, matrix, sample)
    assert_holds(adopted, [matrix])


def test_adopted_memory_must_be_large_enough(device):
    original = nibble.pack(Sampler(device).weights("mxfp4", N, K))
    with pytest.raises(nibble.Error, match="nib_packed_size"):
        original.adopt(original.memory[:-16].clone())


def test_layers_of_one_shape_share_a_workspace_and_keep_their_own_weights(device):
    sample = Sampler(device)
    matrices = [sample.weights("int4_g64_ordered", N, K) for _ in range(3)]
    ops = [nibble.prepare(nibble.pack(matrix), max_m=5) for matrix in matrices]
    size = max(op.workspace_size(5) for op in ops)
    workspace = torch.full((size,), 0xFF, dtype=torch.uint8, device=device)
    for op, matrix in zip(ops, matrices, strict=True):
        assert_product(op, matrix, sample, workspace=workspace)
