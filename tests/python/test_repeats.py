"""A call like an earlier one skips the checks, whatever its number of rows, and is still right."""

import copy
import weakref
from unittest import mock

import pytest
import torch

import nibble
from layers import Backend, assert_same_bits, in_wider_rows
from nibble._binding.repeats import Repeats
from test_nn import EXPERTS, K, N, linear, moe

LAYOUTS = "indexed", "masked"
ROWS = [3, 1, *range(2, 64, 5), 1]


def cases(on):
    """By name: an operation, and a function from one and a number of rows to a call of it."""
    sample, device = on.sample, on.device
    op = linear(on, "nvfp4", "nvfp4", adds_residual=True).op
    experts = nibble.pack([sample.weights("mxfp4", N, K) for _ in range(EXPERTS)])
    indexed, masked = (nibble.prepare(experts, layout=name, max_m=256) for name in LAYOUTS)
    quantizer = nibble.Quantizer("nvfp4", device, consumer=op)
    standard, scale = nibble.Quantizer("nvfp4", device), on.tensor([0.01])
    norm = nibble.Norm(K, device, torch.bfloat16, mixing="add", quantizer=standard)
    values = sample.floats(256, K, torch.bfloat16)
    wide, residual = in_wider_rows(values, 32), sample.floats(64, N, torch.bfloat16)
    ids, weights = sample.integers(0, EXPERTS, 64, 2), sample.normal(64, 2)
    counts, logits = on.tensor([1, 0, 1, 1], torch.int32), sample.normal(64, EXPERTS)

    def pairs(array, m):
        return array[: m // 2 * 2 or 1].unflatten(0, (-1, min(m, 2)))

    return {
        "Op": (op, lambda op, m: op(values[m : 2 * m], tensor_scale=scale)),
        "strided rows": (op, lambda op, m: op(wide[: m + 1])),
        "leading axes": (op, lambda op, m: op(pairs(values, m), residual=pairs(residual, m))),
        "out": (op, lambda op, m: op(values[:m], out=torch.empty_like(residual[:m]))),
        "Matrix": (op, lambda op, m: op(standard(values[:m], tensor_scale=scale))),
        "row scales": (op, lambda op, m: op(standard(values[:m]))),
        "Prepared": (quantizer, lambda q, m: q.consumer(q.prepared(values[:m]))),
        "indexed": (indexed, lambda op, m: op(values[:m], routing=ids[:m], expected_m=m)),
        "masked": (masked, lambda op, m: op(values[: EXPERTS * m], routing=counts)),
        "Quantizer": (standard, lambda q, m: nibble.dequantize(q(values[:m]))),
        "Norm": (norm, lambda n, m: n(values[:m], values[m : 2 * m]).image.data),
        "one tensor twice": (norm, lambda n, m: n(*[pairs(values, m)] * 2).mixed),
        "nn.Linear": (linear(on), lambda layer, m: layer(values[None, :m])),
        "nn.MoE": (moe(on), lambda layer, m: layer(values[:m], ids[:m], weights[:m])),
        "logits": (moe(on), lambda layer, m: layer(values[None, :m], logits=logits[None, :m])),
    }


def test_one_check_serves_every_number_of_rows(device):
    for name, (operation, call) in cases(Backend(device)).items():
        with mock.patch.object(Repeats, "take", return_value=None):
            wants = [call(operation, m) for m in ROWS]
        operation = copy.deepcopy(operation)
        call(operation, ROWS[0])
        with mock.patch.object(Repeats, "keep") as checked:
            for m, want in zip(ROWS, wants, strict=True):
                assert_same_bits(call(operation, m), want, f"{name}, {m} rows")
        assert not checked.called, name


def test_what_a_repeated_call_must_still_refuse(device):
    on = Backend(device)
    op, layer = linear(on, adds_residual=True).op, moe(on).op
    x, residual = on.full((2, 3, K), 1), on.full((2, 3, N), 1)
    ids = on.full((6, 2), 0, torch.int32)
    op(x, residual=residual), layer(x.view(6, K), ids)
    for message, call in {
        "residual has shape": lambda: op(x, residual=residual.view(3, 2, N)),
        "x has strides": lambda: op(x.transpose(0, 1), residual=residual.view(3, 2, N)),
        "ids has shape": lambda: layer(x.view(6, K), ids[:5]),
        "ids has strides": lambda: layer(x.view(6, K), ids[:1].expand(6, 2)),
        "max_m": lambda: op(x.repeat(20, 1, 1), residual=residual.repeat(20, 1, 1)),
    }.items():
        with pytest.raises(nibble.Error, match=message):
            call()


def test_a_single_rows_stride_says_nothing_of_more_rows(device):
    on = Backend(device)
    op, wide = linear(on).op, in_wider_rows(on.sample.floats(4, K, torch.bfloat16), 32)
    op(wide[:1])
    assert_same_bits(op(wide), op(wide.contiguous()))


def test_what_is_kept_is_bounded_and_holds_no_tensor():
    on = Backend("cpu")
    op = nibble.prepare(nibble.pack(on.sample.weights("mxfp4", 8, 32)))
    memory = torch.ones(300, 400, dtype=torch.bfloat16)
    for m in range(2, 300):
        op(memory.as_strided((m, 32), (32 + m, 1)))
    assert len(op._repeats) == Repeats.MOST and len(op._workspace_sizes) <= 128
    storage = weakref.ref(memory.untyped_storage())
    del memory
    assert storage() is None
