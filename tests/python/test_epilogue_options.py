"""The activations' constants and the residual, wherever Python has an activation or a run."""

import pytest
import torch
import torch.nn.functional as F

import nibble
from layers import Backend, assert_same_bits, in_wider_rows
from nibble.testing.reference import decode
from test_nn import K, N, inputs, linear, moe

CONSTANTS = {"activation_alpha": 1.5, "activation_limit": 0.75}


def gated(name, values):
    """With CONSTANTS: g * f(alpha * g) * u."""
    gate, up = values.double().chunk(2, -1)
    gate, up = gate.clamp(max=0.75), up.clamp(-0.75, 0.75)
    if name == "swiglu":
        return F.silu(1.5 * gate) / 1.5 * up
    return F.gelu(1.5 * gate, approximate="tanh" if name == "geglu_tanh" else "none") / 1.5 * up


def small(on, n, k):
    return (on.sample.normal(n, k) / k**0.5).bfloat16()


def assert_close(got, want, share=2**-7):
    torch.testing.assert_close(got.double(), want.double(), rtol=share, atol=share / 8)


@pytest.mark.parametrize("name", ["swiglu", "geglu", "geglu_tanh"])
def test_alpha_and_limit(device, name):
    on, options = Backend(device), {"activation": name, **CONSTANTS}
    w, x = small(on, 128, K), on.sample.normal(5, K).bfloat16()
    weights, want = nibble.pack(w, halves="split"), gated(name, x.double() @ w.double().T)
    assert_close(nibble.prepare(weights, max_m=8, **options)(x), want)
    assert_close(nibble.nn.Linear(weights, max_m=8, **options).half()(x.half()), want)

    identity = nibble.pack(torch.eye(64, dtype=torch.bfloat16, device=device))
    for kind in (nibble.MoE, nibble.nn.MoE):
        layer = kind(weights, identity, 1, max_m=8, **options)
        assert_close(layer(x, on.full((5, 1), 0, torch.int32)), want)

    options["halves"] = "split"
    quantizer = nibble.Quantizer("mxfp8", device, **options)
    for matrix in (quantizer(x), nibble.quantize(x, "mxfp8", **options)):
        assert_close(decode(matrix), gated(name, x), 2**-4)


def test_gelu_tanh(device):
    on = Backend(device)
    w, x = small(on, N, K), on.sample.normal(5, K).bfloat16()
    y = nibble.prepare(nibble.pack(w), torch.float32, activation="gelu_tanh", max_m=8)(x)
    assert_close(y, F.gelu(x.double() @ w.double().T, approximate="tanh"), 2**-11)


def test_constants_that_mean_nothing_are_refused():
    for wrong in ({"activation_limit": -1.0}, {"activation_alpha": 1e-60}):
        with pytest.raises(nibble.Error, match=next(iter(wrong))):
            nibble.Quantizer("mxfp8", "cpu", activation="swiglu", halves="split", **wrong)


def test_a_residual_is_added_before_the_rounding(device):
    on = Backend(device)
    layer, experts = linear(on), moe(on)
    (x,), routed = inputs(on, layer), inputs(on, experts)
    op = nibble.prepare(layer.op.weights, torch.float32, adds_residual=True, max_m=64)
    residual = on.sample.normal(5, N).bfloat16()
    want = op(x, bias=layer.bias) + residual
    assert_close(op(x, bias=layer.bias, residual=in_wider_rows(residual.float(), 32)), want, 2**-20)
    assert_close(op(x, bias=layer.bias, residual=(out := residual.float()), out=out), want, 2**-20)
    for given in (residual, residual.T.contiguous().T):
        assert_close(layer(x, residual=given), want, 2**-8)

    x, ids, weights = routed
    exact = nibble.MoE(*experts.weights.values(), 2, out_dtype=torch.float32, **experts.options)
    biases = dict(experts.named_parameters())
    want = exact(x, ids, weights.float(), **biases) + x
    assert_close(exact(x, ids, weights.float(), residual=x.float(), **biases), want, 2**-20)
    fused = experts.op(x, ids, weights.float(), residual=x, **biases)
    assert_same_bits(experts(*(array[None] for array in routed), residual=x[None])[0], fused)


def test_a_wrong_residual_is_named(device):
    on = Backend(device)
    layer, experts = linear(on), moe(on)
    x, ids, weights = (a[:4].unflatten(0, (1, 4)) for a in inputs(on, experts))
    residual = on.full((1, 4, N), 1)
    for message, call in {
        "not prepared with adds_residual": lambda: layer.op(x, residual=residual),
        "residual is torch.float32": lambda: layer(x, residual=residual.float()),
        "residual has shape": lambda: layer(x, residual=residual[:, :1]),
        r"residual has shape \(2, 2": lambda: experts(x, ids, weights, residual=x.view(2, 2, K)),
    }.items():
        with pytest.raises(nibble.Error, match=message):
            call()


def test_under_autocast_a_residual_keeps_its_type(device):
    on = Backend(device)
    layer, x, residual = linear(on), on.sample.normal(5, K), on.sample.normal(5, N)
    with torch.autocast(device, torch.bfloat16):
        assert_same_bits(layer(x, residual=residual), layer(x) + residual)


def test_both_compile(device):
    on = Backend(device)
    experts, layer = moe(on), linear(on)
    op = linear(on, adds_residual=True).op
    options = {"activation": "geglu", "halves": "split"}

    def chain(x, ids, weights, limit):
        y = layer(experts(x, ids, weights, residual=x), residual=op(x))
        matrix = nibble.quantize(x, "mxfp8", activation_limit=limit, **options)
        return [op(x, residual=y), matrix.data]

    torch.compiler.reset()
    compiled = torch.compile(chain, backend="aot_eager", fullgraph=True, dynamic=True)
    for limit in (0.5, 0.25):
        arguments = *inputs(on, experts), limit
        for got, want in zip(compiled(*arguments), chain(*arguments), strict=True):
            assert_same_bits(got, want)
