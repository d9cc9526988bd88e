"""An output that overlaps another array is right, or is refused before anything is written."""

import pytest
import torch

import nibble
from layers import Backend, assert_same_bits
from moe_layers import Moe
from nibble import Matrix, Normed
from nibble.testing.experts import Experts

M, SIZE = 8, 64


@pytest.fixture
def on(device):
    return Backend(device)


class Arena:
    """Copies of arrays, side by side, so that an output can be laid over the end of any of them."""

    def __init__(self, device):
        self.memory, self.used = torch.zeros(1 << 21, dtype=torch.uint8, device=device), 0

    def at(self, start, like):
        return self.memory[start : start + like.nbytes].view(like.dtype).view(like.shape)

    def holding(self, tensor):
        """It ends at a multiple of 256, and 128 KiB are free after it."""
        self.used = -(-(self.used + tensor.nbytes) // 256) * 256 + (1 << 17)
        return self.at(self.used - tensor.nbytes, tensor).copy_(tensor)

    def check(self, call, inputs, like):
        """`call(output)` is refused on the last 16 bytes of each input, and runs just past them."""
        for name, tensor in inputs.items():
            end = tensor.data_ptr() + tensor.nbytes - self.memory.data_ptr()
            before = self.memory.clone()
            with pytest.raises(nibble.Error, match=f"overlaps .*{name}|{name} overlaps"):
                call(self.at(end - 16, like))
            assert torch.equal(self.memory, before)
            call(self.at(end, like))


def test_a_run(on):
    arena, sample = Arena(on.device), on.sample
    experts = [sample.weights("mxfp4", SIZE, SIZE) for _ in range(2)]
    size = nibble.packed_size(nibble.Problem(on.target, "mxfp4", "mxfp8", SIZE, SIZE, 2))
    packed = arena.holding(on.full((size,), 0, torch.uint8))
    weights = nibble.pack(experts, "mxfp8", memory=packed)
    op = nibble.prepare(weights, layout="indexed", adds_residual=True, max_m=M)
    x = sample.matrix("mxfp8", M, SIZE)
    arrays = {name: arena.holding(tensor) for name, tensor in x.tensors.items()}
    given = {
        "routing": sample.integers(0, 2, M),
        "expert_map": sample.integers(0, 2, 4),
        "bias": sample.normal(2, SIZE),
        "row_weights": sample.normal(M),
        "residual": sample.floats(M, SIZE, torch.bfloat16),
    }
    given = {name: arena.holding(tensor) for name, tensor in given.items()}
    x, inputs = x.replace(**arrays), given | arrays | {"packed weights": packed}
    y = arena.holding(op(x, **given))
    arena.check(lambda out: op(x, out=out, **given), inputs, y)
    workspace = on.full((op.workspace_size(M),), 0, torch.uint8)
    if len(workspace):
        arena.check(lambda at: op(x, out=y, workspace=at, **given), inputs | {"y": y}, workspace)


def test_a_run_over_its_input_and_beside_it(on):
    op = on.layer(on.sample.weights("mxfp4", SIZE, SIZE), "bf16", M).op
    x, y = on.sample.floats(M, 2 * SIZE, torch.bfloat16).chunk(2, dim=1)
    with pytest.raises(nibble.Error, match="args->y overlaps x->data"):
        op(x, out=x)
    want = op(x)
    assert_same_bits(op(x, out=y), want)


def test_a_layer(on):
    arena, sample = Arena(on.device), on.sample
    moe = Moe(on, Experts.sample(sample, "mxfp4", 4, SIZE, 32), "bf16", 2, M).layer
    given = {
        "ids": sample.integers(0, 4, M, 2),
        "router_weights": sample.scales(M, 2),
        "expert_map": sample.integers(0, 4, 4),
        "gate_up_bias": sample.normal(4, SIZE),
        "down_bias": sample.normal(4, SIZE),
        "residual": sample.floats(M, SIZE, torch.bfloat16),
    }
    given = {name: arena.holding(tensor) for name, tensor in given.items()}
    x = arena.holding(sample.floats(M, SIZE, torch.bfloat16))
    arena.check(lambda out: moe(x, out=out, **given), given, x)
    workspace = on.full((moe.workspace_size(M),), 0, torch.uint8)
    arena.check(lambda at: moe(x, workspace=at, **given), given | {"x->data": x}, workspace)
    want = moe(x, **given | {"residual": x})
    assert_same_bits(moe(x, out=x, **given | {"residual": x}), want)


def test_a_quantiser(on):
    arena = Arena(on.device)
    x = arena.holding(on.sample.floats(M, SIZE, torch.bfloat16))
    quantizer = nibble.Quantizer("mxfp8", on.device)
    to = quantizer(x)
    to = to.replace(data=arena.holding(to.data))
    arena.check(lambda at: quantizer(x, out=to.replace(data=at)), {"x->data": x}, to.data)
    others = {"x->data": x, "to->data": to.data}
    arena.check(lambda at: quantizer(x, out=to.replace(scales=at)), others, to.scales)


def test_packing_from_the_packed_memory(on):
    weights = nibble.pack(on.sample.weights("bf16", SIZE, SIZE), "bf16")
    inside = weights.memory[: 2 * SIZE * SIZE].view(torch.bfloat16).view(SIZE, SIZE)
    with pytest.raises(nibble.Error, match="packed memory overlaps source->data"):
        weights.repack(Matrix("bf16", inside))


@pytest.mark.parametrize("streams", [1, 2])
def test_a_norm(on, streams):
    arena, sample = Arena(on.device), on.sample
    weight = arena.holding(sample.normal(SIZE))
    norm = nibble.Norm(SIZE, on.device, torch.float32, mixing="add", streams=streams, weight=weight)
    residual = arena.holding(sample.normal(M, streams, SIZE))
    x, mixed = arena.holding(sample.normal(M, SIZE)), arena.holding(residual)
    inputs = {"residual": residual, "x": x, "weight": weight, "mixed": mixed}
    arena.check(lambda at: norm(residual, x, out=Normed(mixed=mixed, f32=at)), inputs, residual)
    with pytest.raises(nibble.Error, match="args->mixed overlaps args->f32"):
        norm(residual, x, out=Normed(mixed=residual, f32=residual))


def test_a_sinkhorn_step(on):
    arena, sinkhorn = Arena(on.device), nibble.Sinkhorn(4, on.device)
    logits, bias = (arena.holding(on.sample.normal(*shape)) for shape in ((M, 16), (16,)))
    want, inputs = sinkhorn(logits), {"logits": logits, "bias": bias}
    arena.check(lambda at: sinkhorn(logits, bias=bias, out=at), inputs, want)
    sinkhorn(logits, out=logits.view(want.shape))
    assert_same_bits(logits, want.flatten(1))
