"""A norm's image as the input of a multiplication or a layer, and a whole hyper-connected block."""

import ctypes

import pytest
import torch

import nibble
from layers import LAYOUTS, Backend, assert_same_bits, with_pairs
from moe_layers import Moe
from nibble import Encoding, Quantizer, Sinkhorn
from nibble.testing import norms
from nibble.testing.experts import Experts
from nibble.testing.norms import NormCase
from nibble.testing.reference import FLOATS, Expected, decode
from nibble.testing.samples import Sampler
from norm_runs import check_norm
from test_compile import check_compiled

N, K = 72, 1184


def residual_add(sample, width=K):
    return NormCase(width, torch.bfloat16, "add", weight=sample.floats(1, width, torch.float32)[0])


def unfused_input(values, acts, **options):
    format = Encoding.of(acts).format
    return (
        values.to(FLOATS[format]) if format in FLOATS else nibble.quantize(values, acts, **options)
    )


@with_pairs(
    ("mxfp4", "bf16"),
    ("nvfp4", "f16"),
    ("mxfp4", "mxfp8"),
    ("mxfp4", "mxfp4"),
    ("nvfp4", "nvfp4"),
    ("f16", "mxfp4"),
    ("fp8", "fp8"),
    (Encoding("fp8", 128, 128), Encoding("fp8", 128)),
    ("int8", "int8"),
    ("int4", Encoding("int8", 128)),
    ("int4", "int4"),
)
def test_a_multiplication_gives_the_unfused_bits(backend, weights, acts):
    sample, m = backend.sample, backend.rows(35, 5)
    layer = backend.layer(sample.weights(weights, N, K), acts, m)
    quantizer = Quantizer(acts, backend.device, consumer=layer.op)
    case = residual_add(sample)
    norm, arrays = case.norm(backend.device, quantizer=quantizer), case.inputs(sample, m)
    scales = [None, backend.tensor([0.05])] if quantizer.encoding.needs_outer_scale else [None]
    for tensor_scale in scales:
        results = check_norm(case, norm, arrays, tensor_scale=tensor_scale)
        want = layer.check(unfused_input(results.f32[:, 0], acts, tensor_scale=tensor_scale))
        assert_same_bits(layer.run(results.image), want, layer.plan)


def test_q8_1_gives_the_unfused_bits(device):
    on = Backend(device)
    layer, case = on.layer(on.sample.weights("q4_0", N, K), "q8_1", 5), residual_add(on.sample)
    norm = case.norm(device, quantizer=Quantizer("q8_1", device, consumer=layer.op))
    results = check_norm(case, norm, case.inputs(on.sample, 5))
    want = layer.check(nibble.quantize(results.f32[:, 0], "q8_1"))
    assert_same_bits(layer.run(results.image), want, layer.plan)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_row_layouts(device, layout):
    on, m = Backend(device), 12
    experts = [on.sample.weights("mxfp4", N, 192) for _ in range(4)]
    layer = on.layer(experts, "mxfp8", m, layout=layout)
    routing, rows = on.routing(layout, len(experts), m)
    case = residual_add(on.sample, 192)
    norm = case.norm(device, quantizer=Quantizer("mxfp8", device, consumer=layer.op))
    top_k = m // rows if layout == "indexed" else 1
    results = check_norm(case, norm, case.inputs(on.sample, rows), top_k=top_k)
    want = layer.check(nibble.quantize(results.f32[:, 0], "mxfp8"), routing=routing)
    assert_same_bits(layer.run(results.image, routing=routing), want, layer.plan)


def test_a_column_order_runs_unfused(device):
    on = Backend(device)
    ordered = Encoding("int4", 128, scale_type="f16", column_order=True)
    layer, case = on.layer(on.sample.weights(ordered, N, K), "f16", 5), residual_add(on.sample)
    norm = case.norm(device, quantizer=Quantizer("f16", device, consumer=layer.op))
    arrays = case.inputs(on.sample, 5)
    fused = layer.op.plan(5).kernel in ("cpu", "general")  # these follow the order themselves
    results = check_norm(case, norm, arrays, fused)
    assert fused or "column order" in norm.plan(**arrays).reason
    assert_same_bits(layer.run(results.image), layer.check(results.f16[:, 0]), layer.plan)


@pytest.mark.parametrize(
    ("weights", "acts"),
    [("mxfp4", "bf16"), ("mxfp4", "mxfp8"), ("nvfp4", "nvfp4"), ("fp8", Encoding("fp8", 128))],
    ids=str,
)
def test_a_layer_gives_the_unfused_bits(device, weights, acts):
    on = Backend(device)
    moe = Moe(on, Experts.sample(on.sample, weights, 4, 288, 32), acts, 3, 342)
    layer, case = moe.layer, residual_add(on.sample, 288)
    quantizer = Quantizer(acts, device, consumer=layer)
    norm = case.norm(device, quantizer=quantizer)
    for tokens in (3, 342):  # each way of routing
        routing = {"ids": on.sample.integers(-1, 5, tokens, 3)}
        results = check_norm(case, norm, case.inputs(on.sample, tokens))
        want = moe.run(unfused_input(results.f32[:, 0], acts), **routing)
        assert_same_bits(moe.run(results.image, **routing), want, moe.context)

        x = results.bf16[:, 0]
        want = moe.check(x, **routing)
        for same in (quantizer.prepared(x), unfused_input(x, acts)):
            assert_same_bits(moe.run(same, **routing), want, moe.context)
    nothing = norm(**case.inputs(on.sample, 0)).image
    assert layer(nothing, routing["ids"][:0]).shape == (0, 288)


def launches(work):
    graph, count = torch.cuda.CUDAGraph(keep_graph=True), ctypes.c_size_t()
    with torch.cuda.graph(graph):
        work()
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(graph.raw_cuda_graph())
    assert driver.cuGraphGetNodes(handle, None, ctypes.byref(count)) == 0
    return count.value


@pytest.mark.gpu
@with_pairs(("mxfp4", "mxfp8"), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4"), ("int8", "int8"))
@pytest.mark.parametrize("m", [3, 200])
def test_a_norm_and_a_multiplication_are_two_launches(weights, acts, m):
    on = Backend("cuda")
    op, case = on.layer(on.sample.weights(weights, N, K), acts, m).op, residual_add(on.sample)
    norm = case.norm("cuda", quantizer=Quantizer(acts, "cuda", consumer=op))
    arrays = case.inputs(on.sample, m)
    assert launches(lambda: op(norm(**arrays).image)) == 2
    assert launches(lambda: op(norm(**arrays, outputs=["bf16"]).bf16)) == 3


@pytest.mark.parametrize("streams", [1, 2, 3, 4, 7, 16])
def test_sinkhorn(device, streams):
    sample, count = Sampler(device), streams**2
    logits = sample.normal(2, 37, 8 + count).mul(4)[..., 8:]
    scale, bias = sample.scales(1), sample.normal(count)
    for iterations, epsilon, affine in (20, 1e-6, (scale, bias)), (1, 0, ()), (3, 0.01, ()):
        got = Sinkhorn(streams, device, iterations=iterations, epsilon=epsilon)(logits, *affine)
        start = scale.double() * logits + bias if affine else logits
        want = norms.sinkhorn(start.unflatten(2, (streams, streams)), iterations, epsilon)
        torch.testing.assert_close(got.double(), want, rtol=2e-5, atol=1e-12)


def test_sinkhorn_keeps_tokens_apart_and_takes_large_logits(device):
    logits = torch.tensor([[1e4, 0, -1e4, 2e4], [torch.nan] * 4, [0] * 4], device=device)
    got = Sinkhorn(2, device)(logits).flatten(1).tolist()
    assert got[0] + got[2] == pytest.approx([1, 0, 0, 1] + [0.5] * 4, abs=1e-5)
    with pytest.raises(nibble.Error, match=r"logits has shape \(3, 4\); expected \(..., 9\)"):
        Sinkhorn(3, device)(logits)
    with pytest.raises(nibble.Error, match="iterations is 0"):
        Sinkhorn(2, device, iterations=0)


class Block:
    """A hyper-connected sublayer in the style of DeepSeek-V4, as docs/norm.md writes it."""

    H, WIDTH = 4, 256

    def __init__(self, device, acts):
        sample, h, width, bf16 = Sampler(device), self.H, self.WIDTH, torch.bfloat16
        self.f = sample.weights("bf16", (2 + h) * h, h * width)
        self.w, self.weight = sample.weights("mxfp4", width, width), sample.scales(width)
        self.alpha, self.beta = sample.scales(3), sample.normal((2 + h) * h)
        self.residual = sample.floats(5 * h, width, bf16).view(5, h, width)
        self.project = nibble.prepare(nibble.pack(self.f, "bf16"), torch.float32, max_m=8)
        self.sublayer = nibble.prepare(nibble.pack(self.w, acts), max_m=8)
        flat = Quantizer("bf16", device, consumer=self.project)
        common = {"width": width, "device": device, "dtype": bf16, "streams": h}
        self.first = nibble.Norm(**common, group=h * width, quantizer=flat)
        self.pre = nibble.Norm(
            **common,
            mixing="pre",
            gate="sigmoid",
            gate_out=(1, 1e-6),
            weight=self.weight,
            quantizer=Quantizer(acts, device, consumer=self.sublayer),
        )
        self.post = nibble.Norm(
            **common,
            mixing="post_combined",
            gate="sigmoid",
            gate_out=(2, 0),
            group=h * width,
            quantizer=flat,
        )
        self.sinkhorn = Sinkhorn(h, device)

    def __call__(self, r, flat):
        h, alpha = self.H, self.alpha
        u, v, logits = self.project(flat).split([h, h, h * h], 1)
        a, b, c = self.beta.split([h, h, h * h])
        pre = self.pre(r, gates=u, gate_scales=alpha[:1], gate_biases=a, outputs=["image"])
        x, mix = self.sublayer(pre.image), self.sinkhorn(logits, alpha[2:], c)
        return self.post(r, x, gates=v, gate_scales=alpha[1:2], gate_biases=b, combination=mix)

    def exact(self, r):
        def rms(values):
            return values * (values.square().mean(1, keepdim=True) + 1e-6).rsqrt()

        h = self.H
        alpha = self.alpha.repeat_interleave(self.alpha.new_tensor([h, h, h * h]).long())
        mix = alpha * (rms(r.flatten(1)) @ decode(self.f).T) + self.beta
        pre, post, logits = mix.split([h, h, h * h], 1)
        x = (
            rms(torch.einsum("th,thi->ti", pre.sigmoid() + 1e-6, r))
            * self.weight
            @ decode(self.w).T
        )
        kept = torch.einsum("tsd,tsi->tdi", norms.sinkhorn(logits.view(-1, h, h)), r)
        return 2 * post.sigmoid()[..., None] * x[:, None] + kept

    def twice(self, r):
        one = self(r, self.first(r).image)
        return self(one.mixed, one.image).mixed


def test_two_hyper_connected_blocks(device):
    """The reference does not round to BF16 between the steps."""
    block = Block(device, "bf16")
    want = block.exact(block.exact(block.residual.double())).flatten(1)
    size = want.square().mean(1, keepdim=True).sqrt()
    Expected(want, 0.06 * size.expand_as(want)).check(block.twice(block.residual).flatten(1))


def test_blocks_compile_into_one_graph(device):
    block = Block(device, "mxfp8")
    calls = [(block.residual.clone(),), (block.residual[:3].clone(),)]
    check_compiled(lambda r: block(r, block.first(r).image).mixed.flatten(1), calls)


@pytest.mark.parametrize(("to", "mmq"), [("nvfp4", None), ("q8_1", "ds4")])
def test_compiled_images_are_the_eager_ones(device, to, mmq):
    sample, quantizer = Sampler(device), Quantizer(to, device, mmq=mmq)
    norm = nibble.Norm(96, device, torch.float16, mixing="add", quantizer=quantizer)

    def work(residual, x):
        results = norm(residual, x, outputs=["image", "f32", "mixed"])
        if mmq:
            images = results.image, quantizer.mmq_image(results.f32.flatten(0, 1), banks=2)
        else:
            images = results.image.data, results.image.scales, results.image.row_scales
        return results.mixed, results.f32, *images

    arrays = [sample.normal(2, 3, 96).half() for _ in range(2)]
    compiled = torch.compile(work, fullgraph=True, backend="aot_eager")
    for got, want in zip(compiled(*arrays), work(*arrays), strict=True):
        assert torch.equal(got, want)
    arguments = norm.key, "mixed bf16 image", "row_major", 1, *arrays, *[None] * 6
    torch.library.opcheck(torch.ops.nibble.norm, arguments, test_utils="test_faketensor")


def test_numpy_arrays():
    sample = Sampler("cpu")
    residual, x = sample.normal(3, 64), sample.normal(3, 64)
    norm = nibble.Norm(64, "cpu", torch.float32, mixing="add", quantizer=Quantizer("mxfp4", "cpu"))
    want, got = norm(residual, x.flip(0)), norm(residual.numpy(), x.numpy()[::-1])
    assert (got.mixed == want.mixed.numpy()).all()
    assert (got.image.data == want.image.data.numpy()).all()
