"""Norms against float64, and their images against the stand-alone quantiser's."""

import dataclasses
import itertools
import random

import pytest
import torch

import nibble
from layers import Backend, assert_equal, assert_same_bits, poisoned
from nibble import Normed, Quantizer
from nibble.testing.norms import NormCase
from nibble.testing.reference import FLOATS, k_multiple
from nibble.testing.samples import Sampler
from norm_runs import ACTS, MMQ_FORMATS, Guarded, check_norm, ties

MIXINGS = [None, "add", "post", "post_combined", "pre", "pre_elementwise"]
IMAGES = [(acts, None) for acts in ACTS] + [(to, kind) for kind, to in MMQ_FORMATS.items()]
DTYPES = list(FLOATS.values())
with_images = pytest.mark.parametrize(
    ("to", "mmq"), IMAGES, ids=[f"mmq_{mmq}" if mmq else str(to) for to, mmq in IMAGES]
)


def many_tokens(device):
    """On a GPU, enough for the kernel that does not spread a token over several blocks."""
    return 9 if device == "cpu" else torch.cuda.get_device_properties().multi_processor_count + 3


def random_case(seed, sample, width):
    choose = random.Random(seed).choice
    mixing, streams = MIXINGS[seed % len(MIXINGS)], choose([1, 2, 3, 4, 4, 16])
    streams = min(streams, 4) if width > 768 else streams
    values = width if str(mixing).startswith("pre") else streams * width
    group = choose([width, values, *(g for g in (32, 256, 768) if values % g == 0)])
    options = {"x_dtype": choose([None, *DTYPES]), "epsilon": choose([1e-6, 1e-2])}
    if mixing not in (None, "add") and (gate := choose([None, "sigmoid", "silu"])):
        options |= {"gate": gate, "gate_in": choose([None, (0.5, -1)]), "gate_out": (2, 0.125)}
    if choose([True, True, False]):
        weight = sample.floats(1, choose([group, values]), choose(DTYPES))[0]
        options["weight"] = weight.index_fill_(0, torch.arange(8, 24, device=weight.device), 0)
    else:
        options["scale"] = choose([None, (1.75, 0), (-0.5, 0.25)])
    return NormCase(width, choose(DTYPES), mixing, streams, group=group, **options)


@pytest.mark.parametrize("seed", range(4 * len(IMAGES)))
def test_generated_norms(device, seed):
    to, mmq = IMAGES[(seed + seed // len(IMAGES)) % len(IMAGES)]
    sample, choose = Sampler(device, seed), random.Random(-seed).choice
    widths = [w for w in (36, 77, 96, 256, 464, 544, 768, 2304) if w % k_multiple(to) == 0]
    case = random_case(seed, sample, choose(widths))
    cols = choose([case.width, case.group])
    rotation = choose([0, 0, choose([r for r in (0, 16, 32, 64, 128) if not r or cols % r == 0])])
    rounding = choose(["ceil", "floor", "nearest"])
    quantizer = Quantizer(to, device, mmq=mmq, rotation=rotation, rounding=rounding)
    norm = case.norm(device, quantizer=quantizer, image_cols=cols)
    options = {}
    if quantizer.encoding.needs_outer_scale and choose([True, False]):
        options["tensor_scale"] = torch.tensor([0.02], device=device)
    if not mmq and quantizer.encoding.format in ("mxfp4", "mxfp8", "nvfp4"):
        options["scale_layout"] = choose(["row_major", "128x4"])
    for leading in (choose([(3,), (2, 3), (2, 3, 1)]), (many_tokens(device),)):
        arrays = case.inputs(sample, *leading)
        for array in (arrays[name] for name in ("residual", "x") if name in arrays):
            array[..., 32:160] = 0
            array.flatten(0, len(leading) - 1)[1] = 0
        check_norm(case, norm, arrays, padding=choose([0, 32]), **options)


@with_images
def test_ties_round_as_in_the_quantizer(device, to, mmq):
    """A group of ones has a factor of one, so the normalised values are the weights."""
    sample, width = Sampler(device), 27 * 128
    case = NormCase(width, group=128, epsilon=0, weight=ties(sample, width))
    norm = case.norm(device, quantizer=Quantizer(to, device, mmq=mmq), image_cols=width)
    signs = sample.normal(2, 1, width).sign()
    assert torch.equal(check_norm(case, norm, {"residual": signs}).f32, signs * case.weight)


def test_rounding_to_e2m1(device):
    weight = torch.zeros(32, device=device)
    weight[:6] = torch.tensor([0.25, 0.25000006, 0.75, 2.5, 5, 7], device=device)
    quantizer = Quantizer("mxfp4", device, rounding="floor")
    norm = nibble.Norm(32, device, torch.float32, epsilon=0, weight=weight, quantizer=quantizer)
    image = norm(torch.ones(1, 32, device=device)).image
    assert nibble.dequantize(image)[0, :6].tolist() == [0, 0.5, 1, 2, 4, 6]


@pytest.mark.parametrize("group", [256, 768, 2304, 4608, 3, 1])
def test_groups_may_cross_streams_and_tokens(device, group):
    sample = Sampler(device)
    case = NormCase(576, mixing="post", streams=4, group=group, weight=sample.normal(2 * group))
    norm = case.norm(device, quantizer=Quantizer("mxfp8", device), image_cols=576)
    check_norm(case, norm, case.inputs(sample, 3, 6))


def test_a_group_beyond_shared_memory(device):
    case = NormCase(16384, torch.bfloat16, "post_combined", 4, group=65536)
    norm = case.norm(device, quantizer=Quantizer("nvfp4", device))
    check_norm(case, norm, case.inputs(Sampler(device), 2))


def test_gate_scales_and_biases_repeat_along_a_bank(device):
    sample, case = Sampler(device), NormCase(64, mixing="post", streams=4, gate="silu")
    norm = case.norm(device)
    for counts in (3, 7), (20, 1), (0, 8), (2, 0):
        arrays = case.inputs(sample, 2, 5)
        for name, count in zip(("gate_scales", "gate_biases"), counts, strict=True):
            arrays[name] = sample.normal(count)
        check_norm(case, norm, {name: a for name, a in arrays.items() if a.numel()})


def test_small_examples(device):
    tensor = Backend(device).tensor
    r, x, gates = tensor([[[1, 2], [3, 4]]]), tensor([[10, 20]]), tensor([[1, 0.5]])

    def run(mixing, *arguments, **arrays):
        norm = nibble.Norm(2, device, torch.float32, mixing=mixing, streams=2, epsilon=0)
        return norm(r, *arguments, **arrays)

    assert run("add", x).mixed.tolist() == [[[11, 22], [13, 24]]]
    assert run("post", x, gates=gates).mixed.tolist() == [[[11, 22], [8, 14]]]
    to_second = tensor([[[0, 1], [0, 2]]])
    mixed = run("post_combined", x, gates=gates, combination=to_second).mixed
    assert mixed.tolist() == [[[10, 20], [12, 20]]]
    pre = run("pre", gates=tensor([[-9, 5]]))
    assert pre.mixed.tolist() == [[6, 2]]
    assert pre.f32[0].tolist() == pytest.approx([6 / 20**0.5, 2 / 20**0.5], rel=1e-6)


def hyper_connection(device, width=256, dtype=torch.bfloat16, to="mxfp8", **options):
    sample = Sampler(device)
    weight = sample.floats(1, width, dtype)[0]
    case = NormCase(width, dtype, "post_combined", 4, gate="sigmoid", weight=weight)
    return sample, case, case.norm(device, quantizer=Quantizer(to, device), **options)


def tensors_of(results):
    image = results.image.tensors if results.image else {}
    return {name: t for name, t in results._asdict().items() if torch.is_tensor(t)} | image


def assert_same_results(got, want, context=""):
    __tracebackhide__ = True
    for name, tensor in tensors_of(got).items():
        rows = (t.reshape(-1, t.shape[-1]) for t in (tensor, tensors_of(want)[name]))
        assert_same_bits(*rows, f"{name} {context}")


def test_every_subset_of_outputs(device):
    sample, case, norm = hyper_connection(device)
    arrays = case.inputs(sample, 3)
    everything = check_norm(case, norm, arrays)
    for wanted in itertools.product([False, True], repeat=len(Normed._fields)):
        names = list(itertools.compress(Normed._fields, wanted))
        results = norm(**arrays, outputs=names)
        assert tuple(result is not None for result in results) == wanted
        assert_same_results(results, everything, names)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_token_has_the_same_bits_in_any_batch(device, dtype):
    sample, case, norm = hyper_connection(device, 4096, dtype, "mxfp4")
    arrays = case.inputs(sample, many_tokens(device))
    whole = check_norm(case, norm, arrays)
    last = {name: a if name.startswith("gate_") else a[-1:] for name, a in arrays.items()}
    alone = norm(**last, outputs=["mixed", "f32"])
    assert_same_results(alone, Normed(whole.mixed[-1:], whole.f32[-1:]))


@pytest.mark.parametrize("to", ["mxfp4", "nvfp4", "int8"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_value_stays_in_its_token(device, to, bad):
    sample, case, norm = hyper_connection(device, to=to)
    arrays = case.inputs(sample, 3)
    clean = tensors_of(norm(**arrays, outputs=Normed._fields))
    arrays["residual"][1, 2, 100] = bad
    results = norm(**arrays, outputs=Normed._fields)
    assert nibble.dequantize(results.image)[4:8].isnan().any(1).all()
    for name, tensor in tensors_of(results).items():
        assert_same_bits(*(t.view(3, -1)[::2] for t in (tensor, clean[name])), name)


def spaced(array):
    return torch.stack([array, torch.full_like(array, torch.nan)], -1)[..., 0]


def off_by_one(array):
    return torch.cat([array.new_full((1,), torch.nan), array.flatten()])[1:].view(array.shape)


def tokens_last(array):
    return array.movedim(1, -1).contiguous().movedim(-1, 1)


def banks_inside(array):
    return array.transpose(0, 1).contiguous().transpose(0, 1)


@pytest.mark.parametrize("rearranged", [spaced, off_by_one, tokens_last, banks_inside])
def test_unusual_strides_give_the_same_bytes(device, rearranged):
    sample, case, norm = hyper_connection(device, to="nvfp4")
    arrays = case.inputs(sample, 2, 3)
    usual = check_norm(case, norm, arrays)
    for name in ("residual", "x", "gates", "combination"):
        changed = arrays | {name: rearranged(arrays[name])}
        fused = device == "cpu" or rearranged is banks_inside or name in ("gates", "combination")
        assert_same_results(check_norm(case, norm, changed, fused), usual, name)
        assert fused or name in norm.plan(**changed).reason
    out = Normed(*(rearranged(torch.zeros_like(array)) for array in usual[:-1]))
    assert_same_results(norm(**arrays, out=out, outputs=["image"]), usual)


def test_an_expanded_residual(device):
    sample, case, norm = hyper_connection(device)
    for _ in range(2):
        arrays = case.inputs(sample, 3)
        copied = norm(**arrays | {"residual": arrays["residual"][:, :1].repeat(1, 4, 1)})
        arrays["residual"] = arrays["residual"][:, :1].expand(3, 4, -1)
        assert_same_results(norm(**arrays), copied)


def test_a_residual_add_in_place(device):
    sample = Sampler(device)
    norm = nibble.Norm(2880, device, torch.bfloat16, mixing="add", weight=sample.normal(2880))
    residual, x = (sample.floats(5, 2880, torch.bfloat16) for _ in range(2))
    want = norm(residual, x)
    assert_same_bits(want.mixed, residual + x)
    norm(residual, x, out=Normed(mixed=residual, bf16=x))
    assert_same_results(Normed(mixed=residual, bf16=x), want)


def test_no_tokens_write_nothing(device):
    sample, case, norm = hyper_connection(device)
    for leading in (0,), (0, 3):
        results = norm(**case.inputs(sample, *leading))
        assert (results.mixed.shape, results.image.rows) == ((*leading, 4, 256), 0)


@pytest.mark.parametrize("pdl", [False, True])
def test_a_graph_replays_with_new_values_and_a_dirty_workspace(device, pdl):
    sample, case, norm = hyper_connection(device, pdl=pdl)
    arrays = case.inputs(sample, 3)
    arrays["x"] = spaced(arrays["x"])
    out = norm(**arrays)
    workspace = poisoned(norm.plan(**arrays).workspace_bytes, device)
    replay = Backend(device).captured(lambda: norm(**arrays, out=out, workspace=workspace))
    for name, array in case.inputs(sample, 3).items():
        arrays[name].copy_(array)
    workspace.fill_(0xFF)
    replay()
    assert_same_results(out, norm(**arrays))


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    tokens, case = 2**19 + 128, NormCase(4096, torch.bfloat16)
    if torch.cuda.mem_get_info()[0] < 14 << 30:
        pytest.skip("needs 14 GiB")
    residual = torch.ones(tokens, 1, 4096, dtype=torch.bfloat16, device="cuda")
    residual[-1] = -2
    norm = case.norm("cuda", quantizer=Quantizer("mxfp8", "cuda"))
    results = norm(residual, outputs=["bf16", "image"])
    want = torch.tensor([[1], [-1]])
    assert_equal(results.bf16[-2:, 0], want)
    last = results.image.replace(data=results.image.data[-2:], scales=results.image.scales[-2:])
    assert_equal(nibble.dequantize(last), want)


@pytest.mark.gpu
def test_more_tokens_than_a_grid_has_rows():
    case = NormCase(32, mixing="add")
    norm = case.norm("cuda", quantizer=Quantizer("mxfp4", "cuda"))
    check_norm(case, norm, case.inputs(Sampler("cuda"), 70000))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"width": 0}, "width is 0"),
        ({"streams": 0}, "streams is 0"),
        ({"streams": 17}, "streams is 17.*16"),
        ({"mixing": "sum"}, "mixing is 'sum'"),
        ({"mixing": "add"}, "gate is sigmoid, but mixing add has no gates"),
        ({"gate": None, "gate_out": (2, 0)}, "gate_out is given"),
        ({"gate_in": (torch.inf, 0)}, "gate_in is .inf"),
        ({"dtype": torch.float64}, "dtype is torch.float64"),
        ({"epsilon": -1}, "epsilon is -1"),
        ({"group": 96}, "weight_count is 256.*96"),
        ({"scale": (2, 0)}, "both given"),
        ({"width": 232, "weight": None}, "232.*16"),
    ],
)
def test_bad_norms_are_named(device, changes, message):
    _, case, norm = hyper_connection(device, to="nvfp4")
    with pytest.raises(nibble.Error, match=message):
        dataclasses.replace(case, **changes).norm(device, quantizer=norm.quantizer)


def test_bad_calls_are_named_and_write_nothing(device):
    sample, case, norm = hyper_connection(device)
    arrays, memory = case.inputs(sample, 3), Guarded(device)
    residual, one = arrays["residual"], sample.normal(1)
    out = Normed(f32=memory.array(residual.shape, torch.float32))
    for changes, message in [
        ({"x": None}, "x.data is NULL"),
        ({"x": arrays["x"][:2]}, r"x has shape \(2, 256\); expected \(3, 256\)"),
        ({"x": arrays["x"].float()}, "x is torch.float32; expected bfloat16"),
        ({"x": arrays["x"].to("meta")}, "x is on meta"),
        ({"residual": residual[0]}, "residual has shape"),
        ({"gates": [1.0]}, "gates is a list"),
        ({"gate_biases": one[:0]}, "gate_biases is empty"),
        ({"outputs": ["f64"]}, "outputs is"),
        ({"tensor_scale": one}, "tensor_scale is given"),
        ({"tensor_scale": one, "outputs": ["image"]}, "tensor_scales is given"),
        ({"out": out._replace(mixed=residual)}, "cannot work in place"),
        ({"out": out._replace(mixed=residual[:1].expand(3, 4, -1))}, "out.mixed.*stride"),
        ({"out": out._replace(image=one)}, "needs a Matrix"),
        (
            {"x": spaced(arrays["x"]), "outputs": ["image"], "workspace": poisoned(16, device)},
            "workspace_bytes is 16",
        ),
    ]:
        with pytest.raises(nibble.Error, match=message):
            norm(**arrays | {"out": out} | changes)
        assert memory.memories[0].min() == 0xFF, message
    with pytest.raises(nibble.Error, match="whole groups of 768"):
        NormCase(256, group=768).norm(device)(sample.normal(2, 1, 256))
    check_norm(case, norm, arrays)
