"""The modules take whatever torch.nn.Linear takes."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import nibble
from layers import Backend, assert_same_bits
from test_nn import EXPERTS, K, linear, moe


class Subclass(torch.Tensor):
    pass


def offset(x):
    """Contiguous, but two bytes into its storage."""
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


# Each takes [6, K], and gives the same or some of the same rows in another form.
FORMS = {
    "vector": lambda x: x[0],
    "five axes": lambda x: x.view(1, 2, 1, 3, -1),
    "no rows": lambda x: x[:0],
    "an empty axis": lambda x: x.view(2, 3, -1)[:, :0],
    "transposed": lambda x: x.T.contiguous().T,
    "permuted": lambda x: x.view(2, 3, -1).transpose(0, 1),
    "every other row": lambda x: x[::2],
    "every other column": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "expanded rows": lambda x: x[:1].expand(3, 5, -1),
    "expanded columns": lambda x: x[:, :1].expand(x.shape),
    "offset": offset,
    "negated lazily": torch._neg_view,
    "parameter": torch.nn.Parameter,
    "subclass": lambda x: x.as_subclass(Subclass),
    "sparse": lambda x: x.to_sparse(),
    "compressed rows": lambda x: x.to_sparse_csr(),
}


def callers(on):
    """Each module as a function of x alone."""
    experts, layer = moe(on), linear(on)
    return layer, lambda x, logits: experts(x, logits=logits)


def plain(tensor):
    tensor = tensor.detach().to_dense().resolve_neg().as_subclass(torch.Tensor)
    return tensor.reshape(-1, tensor.shape[-1]).clone(memory_format=torch.contiguous_format)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_input(device, form):
    on = Backend(device)
    rows = on.sample.floats(6, K, torch.bfloat16), on.sample.normal(6, EXPERTS)
    for call, given in zip(callers(on), (rows[:1], rows), strict=True):
        arguments = [FORMS[form](array) for array in given]
        want = call(*map(plain, arguments))
        for _ in range(2):
            y = call(*arguments)
            assert y.shape == (*arguments[0].shape[:-1], want.shape[1])
            assert_same_bits(plain(y), want)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_input(device, layout):
    on = Backend(device)
    layer, x = linear(on, batch_invariant=True), on.sample.floats(6, K, torch.bfloat16)
    y = layer(torch.nested.as_nested_tensor([x[:2], x[2:]], layout=layout))
    assert y.layout == layout
    assert_same_bits(torch.cat(y.unbind()), layer(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, dtype):
    on = Backend(device)
    x, logits = on.sample.normal(6, K), on.sample.normal(6, EXPERTS)
    for call, others in zip(callers(on), ((), (logits,)), strict=True):
        want = call(x.bfloat16(), *others).to(dtype)
        with torch.autocast(device, dtype):
            for given in (x, x, x.bfloat16()):
                assert_same_bits(call(given, *others), want)
            with pytest.raises(nibble.Error, match="x is torch.float64"):
                call(x.double(), *others)
        with pytest.raises(nibble.Error, match="f32"):
            call(x, *others)


@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:.*torch.jit")
def test_tracers_and_transforms_see_the_layer(device):
    on = Backend(device)
    layer = linear(on, batch_invariant=True)
    x, other = (on.sample.floats(6, K, torch.bfloat16) for _ in range(2))
    want = layer(other)
    assert_same_bits(layer(input=other), want)
    assert_same_bits(torch.jit.trace(lambda x: layer(x), x, check_trace=False)(other), want)
    assert_same_bits(make_fx(layer)(x)(other), want)
    assert_same_bits(torch.vmap(layer, in_dims=1)(other.T), want)
    with torch.inference_mode():
        assert_same_bits(layer(other.clone()), want)


def test_a_tracer_sees_operations_too(device):
    on = Backend(device)
    op, experts = linear(on, acts="mxfp8").op, moe(on).op
    norm, logits = nibble.Norm(K, device, torch.bfloat16), on.sample.normal(6, EXPERTS)

    def chain(x):
        return op(nibble.quantize(experts(norm(x).bf16, logits=logits), "mxfp8"))

    x, other = (on.sample.floats(6, K, torch.bfloat16) for _ in range(2))
    want = chain(other)
    assert_same_bits(make_fx(chain)(x)(other), want)


def test_compiled_modules_take_odd_input_too(device):
    on = Backend(device)
    layer, x = linear(on), on.sample.normal(6, K)
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for odd in (offset(x.bfloat16()), FORMS["permuted"](x.bfloat16())):
        assert_same_bits(compiled(odd), layer(odd))
    with torch.autocast(device, torch.float16):
        assert_same_bits(compiled(x), layer(x))


def test_what_is_no_input_is_named():
    layer = linear(Backend("cpu"))
    for message, x in {"x is a list": [1.0], r"x has shape \(\)": torch.tensor(1.0)}.items():
        with pytest.raises(nibble.Error, match=message):
            layer(x)
