"""Linear has its derivatives, and asking anything else for one raises."""

import pytest
import torch
from torch.autograd import forward_ad

import nibble
from layers import Backend, assert_same_bits
from nibble._pytorch.gradients import weights_by_identity
from nibble.testing.reference import Expected, decode
from test_nn import EXPERTS, K, N, linear, moe

MODES = ["eager", "compiled"]


def in_mode(mode, function):
    torch.compiler.reset()
    if mode == "eager":
        return function
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)


def leaf(on, *shape):
    return on.sample.normal(*shape).bfloat16().requires_grad_()


def assert_product(got, left, right):
    """`right` was rounded to BF16 first."""
    Expected.product(left.double().flatten(0, -2), right.T, 2**-7).check(got.flatten(0, -2))


@pytest.mark.parametrize("mode", MODES)
def test_the_gradients_of_a_linear_layer(device, mode):
    on = Backend(device)
    layer = linear(on, "nvfp4")
    layer.bias.requires_grad_()
    values = decode(layer.op.weights.unpack())
    forward = in_mode(mode, lambda x, residual: layer(x, residual=residual))
    for rows in (3, 5):
        x, residual, grad = (
            leaf(on, 2, rows, K),
            leaf(on, 2, rows, N),
            leaf(on, 2, rows, N).detach(),
        )
        y = forward(x, residual)
        with torch.no_grad():
            assert_same_bits(y.detach(), layer(x, residual=residual))
        of_x, of_bias, of_residual = torch.autograd.grad(y, (x, layer.bias, residual), grad)
        assert_product(of_x, grad, values)
        assert_same_bits(of_bias, grad.float().sum((0, 1)).bfloat16())
        assert_same_bits(of_residual, grad)


@pytest.mark.parametrize(
    ("weights", "acts"),
    [
        ("int3_g32_zeros_ordered", "bf16"),
        ("mxfp4", "mxfp8"),
        ("nvfp4", "nvfp4"),
        ("fp8", "fp8"),
        ("int8", "int8"),
        ("q4_0", "q8_1"),
    ],
)
def test_a_gpus_way_of_decoding(device, weights, acts):
    """Q8_1 rounds the identity's scale to F16."""
    op = linear(Backend(device), weights, acts).op
    want = decode(op.weights.unpack())
    Expected(want, want.abs() * 2**-10).check(weights_by_identity(op))


def test_other_derivatives_of_a_linear_layer(device):
    on = Backend(device)
    layer, x, tangent = linear(on), leaf(on, 3, K), leaf(on, 3, K).detach()
    values = decode(layer.op.weights.unpack())
    assert_product(torch.func.jvp(layer, (x.detach(),), (tangent,))[1], tangent, values.T)
    assert_product(torch.func.jacrev(layer)(x[0].detach()), torch.eye(N, device=device), values)
    grad = leaf(on, 3, N)
    (of_x,) = torch.autograd.grad(layer(x), x, grad, create_graph=True)
    assert_product(torch.autograd.grad(of_x, grad, tangent)[0], tangent, values.T)


def test_weights_that_changed_since_the_forward_pass_are_refused(device):
    on = Backend(device)
    with torch.inference_mode():
        weights = nibble.pack(on.sample.weights("mxfp4", N, K))
    y = nibble.nn.Linear(weights, max_m=4)(leaf(on, 3, K))
    weights.repack(on.sample.weights("mxfp4", N, K))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def without_gradients(on):
    op, experts = linear(on, acts="mxfp8").op, moe(on)
    logits, activated = on.sample.normal(4, EXPERTS), linear(on, activation="gelu")
    quantizer = nibble.Quantizer("mxfp8", on.device, consumer=op)
    norm = nibble.Norm(K, on.device, torch.bfloat16, mixing="add", quantizer=quantizer)
    sinkhorn, constant = nibble.Sinkhorn(2, on.device), leaf(on, 4, K).detach()
    return [
        ("nibble.Op", op),
        ("nibble.Op", lambda x: op(constant, bias=x[0, :N])),
        ("nibble.Op", lambda x: op(nibble.quantize(x, "mxfp8"))),
        ("nibble.Op", lambda x: op(quantizer.prepared(x))),
        ("nibble.Op", lambda x: op(norm(x, x).image)),
        ("nibble.Norm", lambda x: norm(x, x).mixed),
        ("nibble.Sinkhorn", lambda x: sinkhorn(x[:, :4].float())),
        ("nibble.MoE", lambda x: experts.op(x, logits=logits)),
        ("nibble.nn.MoE", lambda x: experts(x, logits=logits)),
        ("nibble.nn.MoE", lambda x: experts(constant, logits=x[:, :EXPERTS])),
        ("a Linear with an activation", activated),
    ]


def test_everything_else_raises(device):
    on = Backend(device)
    x = leaf(on, 4, K)
    for name, call in without_gradients(on):
        with torch.no_grad():
            want = call(x)
        assert not want.requires_grad and not call(x.detach()).requires_grad
        y = call(x)
        assert_same_bits(y.detach(), want)
        with pytest.raises(nibble.Error, match=f"{name}.* has no gradient"):
            (y.sum() + x.sum()).backward()
        with forward_ad.dual_level(), pytest.raises(nibble.Error, match="has no gradient"):
            call(forward_ad.make_dual(x.detach(), torch.ones_like(x)))


@pytest.mark.parametrize(
    "case", [pytest.param(i, marks=[pytest.mark.full] * (i not in (4, 8))) for i in range(11)]
)
def test_everything_else_raises_when_compiled(device, case):
    on = Backend(device)
    (name, call), x = without_gradients(on)[case], leaf(on, 4, K)
    loss = in_mode("compiled", lambda x: call(x).sum() + x.sum())(x)
    with pytest.raises(nibble.Error, match=f"{name}.* has no gradient"):
        loss.backward()


def test_writing_over_a_saved_tensor_is_noticed(device):
    on = Backend(device)
    op, out = linear(on).op, leaf(on, 4, N).detach()
    loss = (leaf(on, 4, N) * out).sum()
    op(leaf(on, 4, K).detach(), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
