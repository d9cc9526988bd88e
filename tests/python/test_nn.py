"""The Linear and MoE modules: calls, graphs, moves and state dicts."""

import copy
import io

import pytest
import torch
from safetensors.torch import load_file, save_file

import nibble
from layers import Backend, assert_same_bits
from nibble import Encoding, nn
from nibble.testing.reference import Expected, decode, tolerance
from test_compile import check_compiled

N, K, EXPERTS = 72, 128, 4
ENCODINGS = [
    *("bf16", "mxfp4", "nvfp4", "mxfp8", "fp8", "fp8_g32x32", "int8", "int2_g64_zeros"),
    *("int3_g32_f16scales_zeros_ordered", "int4_g128_bf16scales", "int8_g32_zeros", "q4_0"),
]


def linear(on, encoding="mxfp4", acts="bf16", **arguments):
    weights = nibble.pack(on.sample.weights(encoding, N, K), acts)
    return nn.Linear(weights, on.sample.normal(N).bfloat16(), max_m=64, **arguments)


def moe(on, encoding="mxfp4", halves="interleaved"):
    gate_up, down = (
        [on.sample.weights(encoding, n, k) for _ in range(EXPERTS)] for n, k in ((128, K), (K, 64))
    )
    return nn.MoE(
        nibble.pack(gate_up, halves=halves),
        nibble.pack(down),
        2,
        gate_up_bias=on.sample.normal(EXPERTS, 128).bfloat16(),
        down_bias=on.sample.normal(EXPERTS, K).bfloat16(),
        activation="swiglu_clamped",
        max_m=64,
    )


def inputs(on, module, rows=5):
    x = on.sample.floats(rows, K, torch.bfloat16)
    if isinstance(module, nn.Linear):
        return (x,)
    weights, ids = on.sample.normal(rows, EXPERTS).topk(2)
    return x, ids, weights.bfloat16()


def assert_product(layer, x):
    problem = layer.op.weights.problem
    eps = tolerance(layer.op.plan(len(x)).route, problem.weights, Encoding.of(problem.acts))
    values = decode(layer.op.weights.unpack())
    Expected.product(x.double(), values, eps).plus(layer.bias).check(layer(x))


def test_from_float_and_batch_axes(device):
    plain = torch.nn.Linear(K, N, dtype=torch.bfloat16, device=device)
    layer = nn.Linear.from_float(plain, "mxfp8", max_m=64)
    assert torch.equal(
        decode(layer.op.weights.unpack()), decode(nibble.quantize(plain.weight, "mxfp8"))
    )
    x = Backend(device).sample.floats(6, K, torch.bfloat16)
    assert_product(layer, x)
    batched = x.view(2, 3, K).transpose(0, 1)
    assert_same_bits(layer(batched).transpose(0, 1).reshape(6, N), layer(x))
    assert layer(x[0]).shape == (N,) and layer(x[:0]).shape == (0, N)
    assert repr(layer) == "Linear(in_features=128, out_features=72, bias=True, mxfp8 x bf16)"


def test_wrong_input_is_named_and_the_next_call_works(device):
    on = Backend(device)
    layer, experts = linear(on), moe(on)
    x, ids, weights = inputs(on, experts)
    want, elsewhere = experts(x, ids, weights), "cpu" if device == "cuda" else "meta"
    with pytest.raises(nibble.Error, match=f"ids is on {elsewhere}"):
        experts(x, ids.to(elsewhere), weights)
    with pytest.raises(nibble.Error, match="x is torch.float64"):
        layer(x.double())
    with pytest.raises(nibble.Error, match="dtype is torch.float32"):
        layer.float()
    with pytest.raises(nibble.Error, match="a packed weight cannot be written"):
        layer.weight.data += 1
    assert_same_bits(experts(x, ids, weights), want)
    assert_product(layer, x)


def test_a_replaced_bias_is_used_and_checked(device):
    """A repeated call knows a parameter by its address, which a new one could otherwise take."""
    on = Backend(device)
    layer = linear(on)
    (x,) = inputs(on, layer)
    for dtype in (torch.bfloat16, torch.float32, torch.float16, torch.bfloat16):
        layer.bias.data = on.sample.normal(N).to(dtype)
        assert_product(layer, x)
        layer.bias.neg_()
        assert_product(layer, x)
    layer.bias = torch.nn.Parameter(layer.bias[:-1], requires_grad=False)
    with pytest.raises(nibble.Error, match="bias has shape"):
        layer(x)


def test_modules_compile(device):
    on = Backend(device)
    experts, layer = moe(on), linear(on, "nvfp4", "nvfp4", input_scale=on.tensor([0.01]))
    calls = [inputs(on, experts, rows) for rows in (5, 9, 33)]
    calls = [(x, ids, weights.float()) for x, ids, weights in calls]
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    check_compiled(lambda *routed: layer(experts(*routed)), calls, backend)


@pytest.mark.gpu
def test_compiled_cuda_graphs():
    on = Backend("cuda")
    layers = torch.nn.Sequential(linear(on, acts="mxfp8"))
    torch.compiler.reset()
    compiled = torch.compile(layers, mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for _ in range(4):
            (x,) = inputs(on, layers[0])
            assert_same_bits(compiled(x), layers(x))


@pytest.mark.parametrize("make", [linear, moe])
def test_a_captured_graph_sees_reloaded_weights(device, make):
    on = Backend(device)
    module, other = make(on), make(on)
    arguments, results = inputs(on, module), []
    module(*arguments)
    replay = on.captured(lambda: results.append(module(*arguments)))
    module.load_state_dict(other.state_dict())
    for old, new in zip(arguments, inputs(on, module), strict=True):
        old.copy_(new)
    replay()
    assert_same_bits(results[-1], other(*arguments))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_state_dict_is_a_checkpoint(device, tmp_path, encoding):
    on = Backend(device)
    first, second = (torch.nn.ModuleDict({"up": linear(on, encoding)}) for _ in range(2))
    path = tmp_path / "model.safetensors"
    save_file(first.state_dict(), path)
    second.load_state_dict(load_file(path))
    (x,) = inputs(on, first.up)
    assert_same_bits(second.up(x), first.up(x))
    stored = nibble.load_layer(path, "up", device)
    assert torch.equal(decode(stored.weights), decode(first.up.op.weights.unpack()))
    assert_same_bits(stored.bias, first.up.bias)


@pytest.mark.parametrize(
    ("encoding", "halves", "key"),
    [
        ("mxfp4", "interleaved", "gate_up_proj_blocks"),
        ("nvfp4", "split", "3.gate_proj.weight_scale_2"),
        ("int4_g32", "interleaved", "3.up_proj.weight_packed"),
    ],
)
def test_experts_state_dict(device, encoding, halves, key):
    on = Backend(device)
    first, second = moe(on, encoding, halves), moe(on, encoding, halves)
    assert key in first.state_dict()
    second.load_state_dict(first.state_dict())
    arguments = inputs(on, first)
    assert_same_bits(second(*arguments), first(*arguments))


def test_an_unquantised_state_dict_is_quantised(device):
    on, plain = Backend(device), torch.nn.Linear(K, N, dtype=torch.bfloat16, device=device)
    layer = linear(on)
    layer.load_state_dict(plain.state_dict())
    (x,) = inputs(on, layer)
    assert_same_bits(layer(x), nn.Linear.from_float(plain, "mxfp4", max_m=64)(x))


def test_a_wrong_state_dict_is_named_and_changes_nothing():
    on = Backend("cpu")
    layer, state = linear(on), linear(on).state_dict()
    (x,) = inputs(on, layer)
    want = layer(x)
    for message, wrong in {
        "weight_scale is missing": {k: v for k, v in state.items() if k != "weight_scale"},
        r"bias has shape \(8,\)": state | {"bias": state["bias"][:8]},
        "weight_scale: its type is F32": state | {"weight_scale": state["weight_scale"].float()},
    }.items():
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(wrong, strict=False)
    assert layer.load_state_dict({}, strict=False).missing_keys == ["weight_packed"]
    assert_same_bits(layer(x), want)
    assert layer.load_state_dict(state | {"scale": x}, strict=False).unexpected_keys == ["scale"]


def test_moving_and_casting(device):
    on = Backend("cpu")
    layer = linear(on, "nvfp4")
    values, (x,) = decode(layer.op.weights.unpack()), inputs(on, layer)
    assert layer.to(device, torch.float16) is layer
    assert (layer.bias.dtype, layer(x.to(device).half()).dtype) == (torch.float16,) * 2
    assert_product(layer, x.to(device).half())
    assert torch.equal(decode(layer.cpu().bfloat16().op.weights.unpack()), values)
    assert_product(layer, x)


@pytest.mark.parametrize("make", [linear, moe])
def test_copies_have_their_own_weights(device, make):
    on, file = Backend(device), io.BytesIO()
    module = make(on)
    arguments = inputs(on, module)
    want = module(*arguments)
    torch.save(module, file)
    copies = copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    module.load_state_dict(make(on).state_dict())
    for other in copies:
        assert_same_bits(other(*arguments), want)
