"""Every operation under torch.compile, with a dynamic number of rows."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import nibble
from layers import LAYOUTS, Backend, assert_same_bits
from nibble import Encoding

N, K = 64, 128
ROWS = 6, 9, 33


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def check_compiled(function, calls, backend="aot_eager"):
    """One graph serves every call, and gives the bits of an eager one."""

    def with_traced_shapes(*arguments):
        results = function(*arguments)
        results = results if isinstance(results, list) else [results]
        return results + [torch.zeros(y.shape, dtype=y.dtype) for y in results]

    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(with_traced_shapes, backend=counter, fullgraph=True, dynamic=True)
    for arguments in calls:
        for got, want in zip(compiled(*arguments), with_traced_shapes(*arguments), strict=True):
            assert_same_bits(got, want)
    assert counter.frame_count == 1


def inputs(backend, cols=K):
    return [(backend.sample.floats(m, cols, torch.bfloat16),) for m in ROWS]


def prepared_op(backend, weights="mxfp4", acts="bf16", experts=1, **options):
    matrices = [backend.sample.weights(weights, N, K) for _ in range(experts)]
    return nibble.prepare(nibble.pack(matrices, acts), max_m=64, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_multiplication(device, layout):
    backend, experts = Backend(device), 1 if layout == "dense" else 4
    op = prepared_op(backend, experts=experts, layout=layout)
    bias, calls = backend.sample.normal(experts, N), []
    for m in (18, 21, 33):
        routing, rows = backend.routing(layout, experts, m)
        calls.append((backend.sample.floats(rows, K, torch.bfloat16), routing))
    check_compiled(lambda x, routing: op(x, bias=bias, routing=routing), calls)


@pytest.mark.parametrize("to", ["mxfp8", "nvfp4", Encoding("fp8", 128), "q8_1"], ids=str)
def test_quantised_input(device, to):
    backend = Backend(device)
    op = prepared_op(backend, "nvfp4" if to == "nvfp4" else "mxfp4", to)
    settings = {"activation": "swiglu", "halves": "split"}
    quantizer = nibble.Quantizer(to, device, consumer=op, **settings)

    def three_ways(x):
        forms = nibble.quantize(x, to, **settings), quantizer(x), quantizer.prepared(x)
        return [op(form) for form in forms]

    check_compiled(three_ways, inputs(backend, 2 * K))


def test_a_quantised_result_leaves_the_graph(device):
    backend = Backend(device)
    op, scale = prepared_op(backend, "nvfp4", "nvfp4"), backend.tensor([0.01])

    def quantize(x):
        return nibble.quantize(x, "nvfp4", tensor_scale=scale, scale_layout="128x4")

    compiled = torch.compile(quantize, backend="aot_eager", fullgraph=True, dynamic=True)
    for (x,) in inputs(backend):
        assert_same_bits(compiled(x).scales, quantize(x).scales)
        assert_same_bits(op(compiled(x)), op(x, tensor_scale=scale))


def test_a_mixture_of_experts(device):
    backend = Backend(device)
    sample = backend.sample
    gate_up = nibble.pack([sample.weights("mxfp4", 2 * N, K) for _ in range(4)], halves="split")
    down = nibble.pack([sample.weights("mxfp4", K, N) for _ in range(4)])
    layer = nibble.MoE(gate_up, down, 2, activation="swiglu", max_m=64)

    def both_routings(x, logits):
        weights, ids = logits.topk(2)
        return [layer(x, logits=logits), layer(x, ids, weights)]

    check_compiled(both_routings, [(x, sample.normal(len(x), 4)) for (x,) in inputs(backend)])


def test_layers_of_one_shape_share_a_graph(device):
    backend = Backend(device)
    (x,), ops = inputs(backend)[0], [prepared_op(backend) for _ in range(12)]
    check_compiled(lambda op, x: op(x), [(op, x) for op in ops])


def test_operations_on_one_weight_stay_apart(device):
    backend = Backend(device)
    plain = prepared_op(backend)
    squared = nibble.prepare(plain.weights, activation="relu2", max_m=64)
    check_compiled(lambda x: [plain(x), squared(x)], inputs(backend))


def test_the_quantiser_passes_pytorchs_own_checks(device):
    quantizer, (x,) = nibble.Quantizer("nvfp4", device), inputs(Backend(device))[0]
    torch.library.opcheck(torch.ops.nibble.quantize, (quantizer.key, x, None, "128x4"))


def test_out_is_refused_by_name(device):
    backend = Backend(device)
    op, (x,) = prepared_op(backend), inputs(backend)[0]
    compiled = torch.compile(lambda x, y: op(x, out=y), backend="eager", fullgraph=True)
    with pytest.raises(Exception, match="out is given"):
        compiled(x, op(x))
