"""Quantisers follow their rules, and give the same bytes on every device."""

import functools
import math

import pytest
import torch
from torch.nn import functional

import nibble
from layers import assert_equal, assert_same_bits, in_wider_rows
from nibble import Encoding
from nibble.testing import reference
from nibble.testing.reference import Expected, decode, gate_and_up
from nibble.testing.samples import Sampler

TARGETS = [
    *(
        (Encoding(name), rule)
        for name in ("mxfp4", "mxfp8")
        for rule in ("ceil", "floor", "nearest")
    ),
    *((Encoding(name), "ceil") for name in ("nvfp4", "fp8", "int8", "int4")),
    *((Encoding(name, 128), "ceil") for name in ("fp8", "int8")),
]
ACTIVATIONS = [  # with halves, alpha and limit
    *((name, None, 0, 0) for name in reference.ACTIVATIONS if name not in reference.GATED),
    *((name, halves, 0, 0) for name in reference.GATED for halves in ("split", "interleaved")),
    *((name, "split", alpha, 2.3) for name in reference.GATED for alpha in (1, 0.6)),
    ("swiglu_clamped", "split", 0, math.inf),
]
LARGEST = {"mxfp4": 6, "nvfp4": 6, "mxfp8": 448, "fp8": 448, "int8": 127, "int4": 7}


def takes_outer_scale(to):
    return to.format == "nvfp4" or not (to.group or to.format.startswith("mx"))


def round_to(name, x):
    """To the format's nearest element, with ties to even, saturating."""
    x = x.clamp(-LARGEST[name], LARGEST[name]).double()
    if name.startswith("int"):
        return x.round()
    mantissa_bits, least_exponent = (1, 0) if name.endswith("fp4") else (3, -6)
    step = 2.0 ** ((x.frexp().exponent - 1).clamp(min=least_exponent) - mantissa_bits).double()
    return (x / step).round() * step


def by_the_rules(x, to, rule, tensor_scale):
    """The values that a quantiser should give for finite FP32 input with no block of zeros."""
    name = to.format
    blocks = x.view(len(x), -1, reference.FIXED_BLOCKS.get(name) or to.group or x.shape[1])
    amax = blocks.abs().amax(2, keepdim=True)
    if name.startswith("mx"):
        emax = int(math.log2(LARGEST[name]))
        half, exponent = amax.frexp()
        threshold = {"floor": 2, "ceil": LARGEST[name] / 2**emax, "nearest": math.sqrt(2)}[rule]
        scale = exact_scale = 2.0 ** (exponent - 1 - emax + (2 * half.double() > threshold))
    elif name == "nvfp4":
        outer = amax.amax(1, keepdim=True) / 2688 if tensor_scale is None else tensor_scale
        exact_scale = round_to("fp8", amax / (6 * outer)) * outer
        scale = exact_scale.float()
    else:
        scale = exact_scale = amax / LARGEST[name] if tensor_scale is None else tensor_scale
    return (round_to(name, blocks / scale) * exact_scale).view(x.shape)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("to", "rule"), TARGETS, ids=str)
def test_rules(device, to, rule, dtype):
    x = Sampler("cpu").floats(37, 768, dtype)
    for scale in [None] + [torch.tensor([0.011])] * takes_outer_scale(to):
        on_device = None if scale is None else scale.to(device)
        got = nibble.quantize(x.to(device), to, rounding=rule, tensor_scale=on_device)
        assert_equal(decode(got).cpu(), by_the_rules(x.float(), to, rule, scale), f"scale {scale}")


def awkward_input(rows, cols, dtype):
    """Rows over the type's whole range, then zeros, subnormals, NaN and infinities."""
    limits = torch.finfo(dtype)
    x = Sampler("cpu").floats(rows, cols, torch.float32)
    x[7:] *= torch.logspace(math.log10(limits.tiny), math.log10(limits.max / 32), rows - 7)[:, None]
    x[0], x[1, :128], x[2] = 0, -0.0, x[2] * limits.tiny / 64
    x[3, 5], x[4, -1], x[5, 23], x[6, 1] = torch.nan, torch.inf, -torch.inf, limits.max
    return x.to(dtype)


def assert_same_matrix(got, want, context):
    __tracebackhide__ = True
    assert got.tensors.keys() == want.tensors.keys()
    for name in sorted(got.tensors, reverse=True):  # scales first: they explain the elements
        pair = (matrix.tensors[name].cpu() for matrix in (got, want))
        any_nan_alike = (t.nan_to_num(-1) if t.is_floating_point() else t for t in pair)
        assert_same_bits(*any_nan_alike, f"{name}, {context}")


@pytest.mark.parametrize(("to", "rule"), TARGETS, ids=str)
def test_same_bytes_as_the_cpu(device, to, rule):
    """On the CPU itself, this shows that a row's surroundings do not matter."""
    is_blocked = to.format in reference.FIXED_BLOCKS
    shapes = [(131, 2880), (9, 32 if is_blocked else 715), (9, 28672)]
    for (rows, cols), dtype in zip(shapes * 3, sorted([*reference.FLOATS] * 3), strict=True):
        x = awkward_input(rows, cols, reference.FLOATS[dtype])
        strided = in_wider_rows(x.to(device), 48)
        options = [{}] + [{"scale_layout": "128x4"}] * is_blocked
        options += [{"tensor_scale": torch.tensor([0.011])}] * takes_outer_scale(to)
        for option in options:
            moved = {k: v.to(device) if torch.is_tensor(v) else v for k, v in option.items()}
            got = nibble.quantize(strided, to, rounding=rule, **moved)
            want = nibble.quantize(x, to, rounding=rule, **option)
            assert_same_matrix(got, want, f"{dtype} {rows}x{cols} {option}")


@pytest.mark.parametrize("to", ["mxfp4", "mxfp8", "nvfp4"])
def test_tiled_scales(device, to):
    x = Sampler(device).floats(131, 2880, torch.bfloat16)
    tiled = nibble.quantize(x, to, scale_layout="128x4")
    assert_equal(decode(tiled), decode(nibble.quantize(x, to)))


@pytest.mark.parametrize(("activation", "halves", "alpha", "limit"), ACTIVATIONS)
def test_activation(device, activation, halves, alpha, limit):
    x = Sampler(device).floats(37, 1472, torch.float16, size=4)
    x[3, 8] = torch.nan
    want = Expected(x.double(), torch.zeros_like(x)).activated(activation, halves, alpha, limit)
    constants = {"activation_alpha": alpha, "activation_limit": limit}
    want.check(nibble.quantize(x, "f16", activation=activation, halves=halves, **constants).data)


def as_pytorch_does(x, activation, halves, alpha, limit):
    gelu_tanh = functools.partial(functional.gelu, approximate="tanh")
    fused = {"relu2": lambda z: z.relu() ** 2, "gelu_tanh": gelu_tanh, "geglu_tanh": gelu_tanh}
    fused |= {"gelu": functional.gelu, "geglu": functional.gelu}
    function = fused.get(activation, functional.silu)
    if halves is None:
        return function(x)
    is_gpt_oss = activation == "swiglu_clamped"
    alpha, limit = alpha or (1.702 if is_gpt_oss else 1), limit or (7 if is_gpt_oss else math.inf)
    gate, up = gate_and_up(x, halves)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if alpha == 1:
        gate = function(gate)
    else:  # the curve is one operation
        gate = gate * reference.GATED[activation]((gate * alpha).float()).to(x.dtype)
    return gate * (up + 1 if is_gpt_oss else up)


@pytest.mark.parametrize(("activation", "halves", "alpha", "limit"), ACTIVATIONS)
@pytest.mark.parametrize("name", ["bf16", "f16"])
def test_precise_activation_matches_pytorch(device, name, activation, halves, alpha, limit):
    x = Sampler(device).floats(64, 2944, reference.FLOATS[name], size=3)
    activated = as_pytorch_does(x, activation, halves, alpha, limit).contiguous()
    options = {"activation": activation, "halves": halves, "precise": True}
    options |= {"activation_alpha": alpha, "activation_limit": limit}
    alone = nibble.quantize(x, name, **options).data
    has_own_formula = alpha in (0, 1) or activation.startswith("swiglu")
    if device == "cuda" and has_own_formula:
        assert_same_bits(alone, activated)
    else:
        # PyTorch's vector exp and erf differ from the C library's in their last bits, and it has
        # no operation for GELU's curve alone.
        torch.testing.assert_close(alone, activated, rtol=2**-6, atol=1e-5)
        assert (alone != activated).float().mean() < 0.05
    fused = nibble.quantize(x, "mxfp8", **options)
    assert_same_matrix(fused, nibble.quantize(alone, "mxfp8"), "fused")
