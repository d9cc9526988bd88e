"""What a mixture-of-experts layer refuses. Each refusal names its cause and writes nothing."""

import ctypes

import pytest
import torch

import nibble
from layers import Backend, assert_equal
from nibble._binding import abi
from nibble._binding.addresses import float_matrix
from nibble._binding.library import check, lib

CPU = Backend("cpu")


def packed(n, k, experts=4, acts="bf16", halves=None):
    return nibble.pack([CPU.constant(n, k)] * experts, acts, halves=halves)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"top_k": 0}, "top_k is 0; it must be from 1 to 32"),
        ({"top_k": 33}, "top_k is 33"),
        ({"scoring": "sigmoid"}, "scoring is 'sigmoid'; allowed: 'softmax_after'"),
        ({"layout": "masked"}, "layout is masked"),
        ({"activation": "swiglu"}, "needs split or interleaved halves"),
        ({"block_m": 3}, "gate_up: options->block_m is 3"),
        ({"down": (64, 64)}, "down's k is 64; it must be gate_up's n, 32"),
        ({"down": (64, 32, 3)}, "down has 3 experts"),
        ({"down": (64, 32, 4, "bf16", "split")}, "only gate_up may have halves"),
    ],
)
def test_creating(changes, words):
    settings = {"top_k": 2, "down": (64, 32)} | changes
    with pytest.raises(nibble.Error, match=words):
        nibble.MoE(packed(32, 64), packed(*settings.pop("down")), **settings)


def test_an_expert_that_is_not_packed():
    down = nibble.Weights(nibble.Problem("cpu", "mxfp4", "bf16", 64, 32, 4), "cpu")
    with pytest.raises(nibble.Error, match="down: expert 0 of weights is not packed"):
        nibble.MoE(packed(32, 64), down, 2)


IDS = torch.zeros(3, 2, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"ids": None}, "ids and args->logits are both NULL"),
        ({"logits": torch.ones(3, 4)}, "ids and args->logits are both given"),
        ({"ids": None, "logits": torch.ones(2, 4)}, "logits->rows is 2; it must be 3"),
        ({"ids": None, "logits": torch.ones(3, 1)}, "logits->cols is 1; it must be from 2"),
        ({"ids": None, "logits": torch.ones(3, 4), "router_weights": IDS.float()}, "must be NULL"),
        ({"ids": IDS[:2]}, r"ids has shape \(2, 2\); expected \(3, 2\)"),
        ({"ids": IDS.to("meta")}, "ids is on meta"),
        ({"router_weights": IDS.bfloat16()}, "router_weights is torch.bfloat16"),
        ({"x": torch.ones(3, 64)}, "x is f32; a layer's input must be bf16 or f16"),
        ({"x": torch.ones(3, 64).half()}, "f16.*bf16"),
        ({"x": torch.ones(3, 32).bfloat16()}, "x->cols is 32; it must be 64"),
        ({"tensor_scale": torch.ones(1)}, "x->tensor_scales is given"),
        ({"down_tensor_scale": torch.ones(1)}, "down_tensor_scale is given"),
        ({"down_bias": torch.ones(4, 32)}, r"down_bias has shape \(4, 32\)"),
        ({"gate_up_bias": torch.ones(4, 32), "down_bias": torch.ones(4, 64).half()}, "float32"),
        ({"expected_m": -1}, "expected_m is -1"),
        ({"workspace": torch.zeros(16, dtype=torch.uint8)}, "as nib_moe_workspace_size gives"),
    ],
)
def test_running(changes, words):
    layer = nibble.MoE(packed(32, 64), packed(64, 32), 2)
    good = {"x": CPU.full((3, 64), 1), "ids": IDS, "out": CPU.full((3, 64), -1)}
    with pytest.raises(nibble.Error, match=words):
        layer(**good | changes)
    assert_equal(good["out"], -1)
    assert_equal(layer(**good), 2 * 32 * 64)


def test_too_many_tokens():
    weights = packed(32, 64), packed(64, 32)
    with pytest.raises(nibble.Error, match="tokens is 3; it must be at most options->max_m, 2"):
        nibble.MoE(*weights, 2, max_m=2)(CPU.full((3, 64), 1), IDS)
    with pytest.raises(nibble.Error, match=f"tokens is {2**30}; it must be from 0 to {2**30 - 1}"):
        nibble.MoE(*weights, 2).workspace_size(2**30)


def test_the_cpu_has_no_bundle(tmp_path):
    with pytest.raises(nibble.Error, match="cpu has no kernels to compile"):
        nibble.compile_moe_bundle(packed(32, 64).problem, packed(64, 32).problem, 2, tmp_path)


@pytest.mark.gpu
def test_a_host_pointer_given_as_device_memory():
    """Through the C API, since the class would refuse the tensor first."""
    on = Backend("cuda")
    layer = nibble.MoE(*[nibble.pack([on.constant(64, 64)] * 4)] * 2, 2, max_m=3)
    x, y = on.full((3, 64), 1), on.full((3, 64), -1)
    workspace = on.full((layer.workspace_size(3),), 0, torch.uint8)
    args = abi.MoeArgs(y=y.data_ptr(), ids=IDS.data_ptr(), workspace=workspace.data_ptr())
    args.x, args.workspace_bytes = ctypes.pointer(float_matrix(x, x.device)), len(workspace)
    with pytest.raises(nibble.Error, match="ids .* is host memory"):
        check(lib.nib_moe_run(layer.handle, args))
    assert_equal(layer(x, IDS.cuda()), 2 * 64 * 64)
