"""The stand-alone quantiser's rotations, Q8_1 blocks and images for ggml."""

import pytest
import torch

import nibble
from layers import assert_same_bits
from nibble import Quantizer
from nibble.testing import mmq
from nibble.testing.norms import hadamard
from nibble.testing.reference import FLOATS, Expected, decode
from nibble.testing.samples import Sampler
from norm_runs import ACTS, MMQ_FORMATS, quantized_alone, ties


def data_sets(device, rows, cols):
    sample = Sampler(device, cols)
    yield from (sample.floats(rows, cols, dtype) for dtype in FLOATS.values())
    yield ties(sample, rows * cols).view(rows, cols)
    yield sample.normal(rows, cols) * sample.integers(-100, 12, rows, 1).exp2()


@pytest.mark.parametrize("kind", MMQ_FORMATS)
def test_images_are_as_documented(device, kind):
    quantizer = Quantizer(MMQ_FORMATS[kind], device, mmq=kind)
    for banks, rows, cols in (1, 1, 32), (1, 5, 512), (3, 2, 544), (2, 3, 2880):
        for x in data_sets(device, banks * rows, cols):
            memory = quantized_alone(quantizer, x, banks)
            memory.assert_intact(kind)
            want = mmq.image(kind, x.cpu().view(banks, rows, cols))
            assert_same_bits(memory.arrays[0].cpu(), want, f"{x.dtype} {banks}x{rows}x{cols}")


def test_an_mxfp4_record_by_hand(device):
    x = torch.zeros(2, 96, device=device)
    x[1, [0, 1, 16, 17, 64, 95]] = torch.tensor([5, 0.75, -0.0, -2.5, 5.9, 1], device=device)
    image = Quantizer("mxfp4", device, mmq="mxfp4").mmq_image(x).tolist()
    want = [0] * (4 * 144)
    for at, byte in {0: 127, 4: 128, 16: 0x86, 17: 0xC2, 48: 0x05, 63: 0x10}.items():
        want[144 + at] = byte
    assert image == want


@pytest.mark.parametrize(
    ("kind", "halves"),
    [("d4", None), ("ds4", [1, 127, 2, 254, 0, 0, 0, 0]), ("d2s6", [2, 0, 127, 0, 254, 0, 0, 0])],
)
def test_a_q8_1_record_by_hand(device, kind, halves):
    x = torch.zeros(1, 64, device=device)
    x[0, [0, 1, 2, 32]] = torch.tensor([127, 2.5, -2.5, 254], device=device)
    image = Quantizer("q8_1", device, mmq=kind).mmq_image(x)
    assert image[:16].view(torch.half if halves else torch.float).tolist() == (
        halves or [1, 2, 0, 0]
    )
    codes = [64, 1, -1, 127] if kind == "d2s6" else [127, 3, -3, 127]
    assert image[16:].view(torch.int8)[[0, 1, 2, 32]].tolist() == codes
    assert (len(image), int(image[16:].count_nonzero())) == (4 * 144, 4)


@pytest.mark.parametrize("size", [16, 32, 64, 128])
def test_a_rotation_is_sylvesters(device, size):
    x = Sampler(device).floats(5, 384, torch.float32)
    runs = x.double().view(-1, size)
    want = Expected.product(runs, hadamard(size).to(device), 2**-21)
    want.check(nibble.quantize(x, "f16", rotation=size).data.view(-1, size))


def test_rotating_both_operands_keeps_the_product_and_tames_outliers(device):
    sample = Sampler(device)
    x, w = sample.normal(16, 512), sample.normal(64, 512)
    x[:, ::128] *= 50
    rotated = (w.double().view(-1, 128) @ hadamard(128).to(device)).view(w.shape)
    exact = x.double() @ w.double().T
    plain = decode(nibble.quantize(x, "int8")) @ w.double().T
    turned = decode(nibble.quantize(x, "int8", rotation=128)) @ rotated.T
    assert (turned - exact).norm() < 0.5 * (plain - exact).norm()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("to", "rotation", "kind"),
    [
        ("q8_1", 0, None),
        *((to, 16 << i % 4, None) for i, to in enumerate(ACTS)),
        *((to, 0, kind) for kind, to in MMQ_FORMATS.items()),
    ],
    ids=str,
)
def test_the_gpu_writes_the_cpus_bytes(to, rotation, kind):
    on_cpu, on_gpu = (Quantizer(to, d, rotation=rotation, mmq=kind) for d in ("cpu", "cuda"))
    extremes = (
        Sampler("cpu").normal(6, 640) * torch.tensor([1e-44, 1e-37, 1e-9, 1e9, 1e30, 1])[:, None]
    )
    if kind not in ("ds4", "d2s6") and not rotation:  # a sum's NaN has no fixed bits
        extremes[5, [3, 200]] = torch.tensor([torch.nan, -torch.inf])
    for x in (*data_sets("cpu", 6, 640), extremes):
        got, want = quantized_alone(on_gpu, x.cuda()), quantized_alone(on_cpu, x)
        for pair in zip(got.memories, want.memories, strict=True):
            assert_same_bits(pair[0].cpu(), pair[1], f"{x.dtype}")


def test_bad_images_are_named(device):
    x = torch.ones(6, 96, device=device)
    image = Quantizer("q8_1", device, mmq="d4")
    for call, message in [
        (lambda: Quantizer("mxfp4", device, rotation=8), "rotation is 8"),
        (lambda: nibble.quantize(x, "mxfp4", rotation=64), "96.*rotation, 64"),
        (lambda: Quantizer("mxfp8", device, mmq="d4"), "mxfp8; for mmq d4 it must be q8_1"),
        (lambda: Quantizer("q8_1", device).mmq_image(x), "mmq is None"),
        (lambda: image(x), "writes only that image"),
        (lambda: image.mmq_image(x, banks=4), "banks is 4"),
        (lambda: image.mmq_image(x[:, :48]), "48.*32"),
        (lambda: image.mmq_image(x, out=image.mmq_image(x)[:-1]), "bytes is 3455"),
    ]:
        with pytest.raises(nibble.Error, match=message):
            call()
