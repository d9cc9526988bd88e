"""GGUF files, through the program and the binding."""

import os
import struct

import gguf
import pytest
import torch
from gguf_files import SUPPORTED, Type, expert_block, floats, like_a_model, random_tensor, write
from program import dequantize, inspect, matmul, refused, run, run_json, snapshot
from writers import assert_product, assert_values

import nibble
from layers import assert_equal
from nibble.checkpoint import Model
from nibble.testing.reference import decode

LAYER = "blk.0.ffn_down"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "smol.gguf"


def assert_holds(path, tensors):
    """Each of these tensors is a layer with the package's values."""
    with Model(path) as model:
        for name, tensor in tensors.items():
            assert_equal(nibble.dequantize(model.load(name).weights), tensor.values, name)


def test_every_type_is_decoded_or_listed(tmp_path, path):
    tensors = {f"{kind.name}.weight": random_tensor(kind.name, 5, 512) for kind in Type}
    write(path, tensors, like_a_model)
    listed = inspect(path)
    for name in (kind.name for kind in Type):
        layer = listed.pop(name)
        assert (layer["convention"], layer["n"], layer["k"]) == ("gguf", 5, 512)
        if name in SUPPORTED:
            stored = tensors[f"{name}.weight"]
            assert (layer["format"], layer["bytes"]) == (name.lower(), stored.data.size)
            assert torch.equal(dequantize(tmp_path, path, name), stored.values)
        else:
            assert layer["unsupported"] == f"weights of type {name} are not supported"
    assert not listed
    refused("dequantize", path, "--layer", "Q8_K", "--output", tmp_path / "y", saying=["type Q8_K"])


def test_what_the_package_quantises(path):
    values = torch.randn(9, 96) * torch.logspace(-9, 3, 9)[:, None]
    tensors = {
        name: floats(values, name) for name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4")
    }
    write(path, tensors)
    assert_holds(path, tensors)


def test_every_fp4_scale(path):
    tensors = {"mx": random_tensor("MXFP4", 253, 32), "nv": random_tensor("NVFP4", 255, 64)}
    tensors["mx"].data[:, 0] = range(253)  # larger ones overflow FP32
    tensors["nv"].data[:, 1] = range(255)
    write(path, tensors)
    assert_holds(path, tensors)


@pytest.mark.parametrize("name", SUPPORTED[1:])
def test_matmul(tmp_path, path, name):
    weight, bias = random_tensor(name, 70, 512), random_tensor("F32", 70)
    write(path, {f"{LAYER}.weight": weight, f"{LAYER}.bias": bias})
    x = torch.randn(5, 512).to(torch.bfloat16 if name == "BF16" else torch.float16)
    y = matmul(tmp_path, path, f"{LAYER}.weight", x, "--out-type", "f32")
    assert_product(y, x, weight.values.double(), bias.values)
    if name not in ("F16", "BF16"):
        y = matmul(tmp_path, path, LAYER, x, "--out-type", "f32", "--acts", "q8_1")
        assert_product(y, floats(x, "Q8_0").values, weight.values.double(), bias.values)


@pytest.mark.parametrize(("n", "k"), [(1, 2880), (258, 1440), (464, 672)])
def test_shapes_that_no_tile_divides(tmp_path, path, n, k):
    tensors = {name: random_tensor(name, n, k) for name in ("MXFP4", "Q5_0")}
    write(path, tensors)
    x = torch.randn(3, k).bfloat16()
    for name, weight in tensors.items():
        y = matmul(tmp_path, path, name, x, "--out-type", "f32")
        assert_product(y, x, weight.values.double(), torch.zeros(n))


def test_scales_beside_a_weight(path):
    tensors = {f"{name}.weight": random_tensor(name, 4, 64) for name in ("NVFP4", "Q4_0", "F32")}
    beside = {"NVFP4.scale": [0.3], "NVFP4.input_scale": [0.25], "Q4_0.scale": [7]}
    beside["F32.scale"] = [2] * 64  # some routers scale their input
    write(path, tensors | {name: floats(values) for name, values in beside.items()})
    with Model(path) as model:
        for name, scale in (("NVFP4", 0.3), ("Q4_0", 7), ("F32", 1)):
            want = tensors[f"{name}.weight"].values * scale
            assert_values(decode(model.load(name).weights), want)
        layer = model.load("NVFP4")
        assert (layer.input_scale.item(), layer.input_format) == (0.25, "nvfp4")


def expert_values(tensors, part):
    stem = f"blk.0.ffn_{part}_exps"
    if f"{stem}.weight" not in tensors:
        halves = zip(expert_values(tensors, "gate"), expert_values(tensors, "up"), strict=True)
        return [torch.cat(pair, 1) for pair in halves]
    scale = tensors.get(f"{stem}.scale", floats([1])).values.double()[:, None, None]
    return tensors[f"{stem}.weight"].values * scale, tensors[f"{stem}.bias"].values


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("types", ["Q4_K Q6_K", "MXFP4 MXFP4", "NVFP4 NVFP4", "BF16 Q8_0"])
def test_experts(tmp_path, path, types, fused):
    tensors = expert_block(*types.split(), fused=fused)
    write(path, tensors)
    assert sum(layer["experts"] == 3 for layer in inspect(path).values()) == 3 - fused
    with Model(path) as model:
        experts = model.pack_experts("blk.0")
    assert experts.gate_up.weights.problem.halves == "split"
    assert_equal(decode(experts.router.weights), tensors["blk.0.ffn_gate_inp.weight"].values)
    for part, layer in (("gate_up", experts.gate_up), ("down", experts.down)):
        values, bias = expert_values(tensors, part)
        assert_values(torch.stack([decode(layer.weights.unpack(e)) for e in range(3)]), values)
        assert_values(dequantize(tmp_path, path, f"blk.0.ffn_{part}_exps"), values)
        assert_equal(layer.bias, bias)
    if "NVFP4" in types:
        assert experts.down.input_scale == tensors["blk.0.ffn_down_exps.input_scale"].values.max()


def test_halves_of_different_types_are_read_apart(path):
    tensors = expert_block("Q4_K", "Q6_K")
    tensors["blk.0.ffn_up_exps.weight"] = up = random_tensor("Q5_K", 3, 256, 256)
    write(path, tensors)
    with Model(path) as model:
        with pytest.raises(nibble.Error, match="ffn_up_exps differs from blk.0.ffn_gate_exps"):
            model.pack_experts("blk.0")
        assert_equal(
            nibble.dequantize(model.load("blk.0.ffn_up_exps", expert=2).weights), up.values[2]
        )


def test_parts_that_do_not_fit_spare_the_other_layers(path):
    tensors = {f"{name}.weight": random_tensor("NVFP4", 4, 64) for name in "abc"}
    tensors |= {"a.bias": floats([1] * 5), "b.scale": floats([1, 2]), "norm.weight": floats([1])}
    write(path, tensors | {"d.weight": random_tensor("Q4_0", 1025, 1, 32)})
    assert {name: layer.get("unsupported") for name, layer in inspect(path).items()} == {
        "a": "a.bias is not one float for each output",
        "b": "b.scale is not one float for each expert",
        "c": None,
        "d": "it has 1025 experts, and the limit is 1024",
    }


def test_bench_and_quantize(tmp_path, path):
    kinds = ("Q8_K", "Q4_K", "F32")
    write(path, {f"{name}.weight": random_tensor(name, 64, 256) for name in kinds})
    rows = run_json("bench", path, "-m", 1, "--acts", "q8_1", "--device", "cpu")["rows"]
    assert [(row["weights"], row["acts"]) for row in rows] == [("q4_k", "q8_1")]
    refused("quantize", path, tmp_path / "out", "--format", "mxfp4", saying=[path, "not GGUF"])
    assert list(tmp_path.iterdir()) == [path]


# ---- Files as they are really saved ----


def five_layers():
    return {f"blk.{i}.attn_q.weight": random_tensor("Q5_0", 3 + i, 96) for i in range(5)}


@pytest.mark.parametrize("alignment", [1, 8, 32, 64, 4096])
@pytest.mark.parametrize("per_part", [0, 2])
def test_alignments_and_split_files(path, alignment, per_part):
    tensors = five_layers()
    options = {"split_max_tensors": per_part, "small_first_shard": per_part > 0}
    parts = write(path, tensors, lambda w: w.add_custom_alignment(alignment), **options)
    assert len(parts) == (4 if per_part else 1)
    for part in parts:
        assert_holds(part, tensors)


def test_downloads_and_older_files(tmp_path, path):
    tensors = five_layers()
    write(path, tensors, like_a_model)
    data = path.read_bytes()
    (tmp_path / "config.json").write_text("not read")
    for name, content in {
        "sha256-6a0746a1": data,
        "MODEL Q5_0 (1).GGUF": data + bytes(1000),
        "unpadded.gguf": data[: -(-tensors["blk.4.attn_q.weight"].data.size % 32)],
        "version-2.gguf": data[:4] + b"\2" + data[5:],
    }.items():
        (tmp_path / name).write_bytes(content)
        assert_holds(tmp_path / name, tensors)


def test_parts_that_are_links_into_a_download_cache(tmp_path, path):
    tensors = five_layers()
    parts = write(path, tensors, split_max_tensors=3)
    for i, part in enumerate(parts):
        part.symlink_to(part.rename(tmp_path / f"blob{i}").name)
    assert_holds(parts[0], tensors)


def test_no_part_is_overwritten(tmp_path, path):
    parts = write(path, five_layers(), split_max_tensors=3, small_first_shard=True)
    before = snapshot(tmp_path)
    for part in parts:
        words = parts[1], "--layer", "blk.0.attn_q", "--output", part
        refused("dequantize", *words, saying=["it is an input"])
    assert snapshot(tmp_path) == before


# ---- Bad files ----


def string(text):
    return struct.pack("<Q", len(text)) + text


def key(name, kind, value):
    return string(name) + struct.pack("<I", kind) + value


def entry(name=b"a.weight", shape=(32, 2), kind=Type.Q4_0, offset=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def container(*entries, keys=(), version=3, counts=None, data=bytes(128)):
    counts = counts or (len(entries), len(keys))
    header = b"GGUF" + struct.pack("<IQQ", version, *counts) + b"".join([*keys, *entries])
    return header + bytes(-len(header) % 32) + data


def with_key(name, kind, value):
    return container(entry(), keys=[key(name, kind, value)])


def nested(depth):
    return with_key(b"k", 9, struct.pack("<IQ", 9, 1) * (depth - 1) + struct.pack("<IQ", 0, 0))


def split(number, count):
    keys = {b"split.no": number, b"split.count": count}
    return container(keys=[key(name, 4, struct.pack("<I", value)) for name, value in keys.items()])


BAD_FILES = {
    "empty": (b"", "not a GGUF file"),
    "lfs_pointer": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "web_page": (b"<!DOCTYPE html>", "a web page"),
    "ggml": (b"tjgg\3\0\0\0", "an old GGML file"),
    "version_1": (container(version=1), "GGUF version 1"),
    "version_4": (container(version=4), "GGUF version 4"),
    "many_keys": (container(counts=(0, 2**63)), "cut short or damaged"),
    "many_tensors": (container(counts=(2**64 - 1, 0)), "cut short or damaged"),
    "too_many_tensors": (container(counts=(2**18 + 1, 0), data=bytes(7 << 20)), "limit is 262144"),
    "long_string": (with_key(b"k", 8, b"\xff" * 8), "cut short or damaged"),
    "long_array": (with_key(b"k", 9, struct.pack("<IQ", 10, 2**61)), "cut short or damaged"),
    "value_type": (with_key(b"k", 13, b""), "unknown value type 13"),
    "too_deep": (nested(9), "deeper than the limit of 8"),
    "alignment_0": (with_key(b"general.alignment", 4, bytes(4)), "general.alignment is 0"),
    "alignment_48": (with_key(b"general.alignment", 0, b"\x30"), "general.alignment is 48"),
    "alignment_text": (with_key(b"general.alignment", 8, string(b"32")), "is not an integer"),
    "long_name": (container(entry(b"a" * 1025)), "over the limit of 1024"),
    "name_not_utf8": (container(entry(b"\xff")), "not UTF-8"),
    "name_with_zero": (container(entry(b"a\0b")), "not UTF-8"),
    "high_rank": (container(entry(shape=(32, 1, 1, 1, 1))), "a.weight: its shape has 5 dim"),
    "huge_shape": (container(entry(shape=(2**32, 2**32))), "a.weight: its shape is too large"),
    "negative_shape": (container(entry(shape=(32, 2**64 - 1))), "its shape is too large"),
    "partial_block": (container(entry(shape=(48, 2))), "a.weight: K = 48 is not a whole number"),
    "misaligned": (container(entry(offset=8)), "a.weight: its offset 8 is not a multiple"),
    "far_offset": (container(entry(offset=2**64 - 32)), "a.weight: the file is cut short"),
    "overlap": (container(entry(), entry(b"b", offset=32)), "b: its data overlaps that of a.w"),
    "repeated_name": (container(entry(), entry(offset=64)), "a.weight: it is also in"),
    "renamed_part": (split(1, 3), "its name must end in -00002-of-00003.gguf"),
    "part_past_the_last": (split(3, 3), "split.no is 3 and split.count 3"),
    "too_many_parts": (split(0, 2**16), "at most 65535"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files(path, name):
    content, cause = BAD_FILES[name]
    path.write_bytes(content)
    refused("inspect", path, saying=[path, cause])


def test_the_limits_themselves_are_allowed(path):
    for content in (nested(8), split(0, 0), container(entry(b"a" * 1024, (32, 1, 2, 1)))):
        path.write_bytes(content)
        run("inspect", path)
    for over, status in ((0, 0), (1, 1)):
        start = container(counts=(0, 1))[:24] + key(b"k", 8, b"")
        path.write_bytes(start + struct.pack("<Q", (256 << 20) - len(start) - 8 + over))
        os.truncate(path, 257 << 20)
        assert ("over the limit" in run("inspect", path, status=status).stderr) == over


def test_types_that_the_package_lacks(tmp_path, path):
    q2_0 = b"\0\x38" + b"\xe4" * 16
    entries = entry(b"future", (7, 3), 999), entry(shape=(64, 1), kind=42, offset=64)
    path.write_bytes(container(*entries, data=bytes(64) + q2_0))
    assert inspect(path)["future"]["unsupported"] == "its GGUF type is unknown"
    assert dequantize(tmp_path, path, "a").tolist() == [[-0.5, 0, 0.5, 1] * 16]


def test_special_scale_codes(tmp_path, path):
    blocks = b"".join(bytes([code]) + b"\x22" * 16 for code in (0, 134, 255))
    path.write_bytes(container(entry(shape=(32, 3), kind=Type.MXFP4), data=blocks))
    assert_equal(dequantize(tmp_path, path, "a"), [[2**-127], [128], [torch.nan]])


@pytest.mark.parametrize("kind", [Type.MXFP4, Type.Q8_0], ids=lambda kind: kind.name)
def test_offsets_past_four_gigabytes(tmp_path, path, kind):
    """Of a tensor in its file, and of the last expert in its tensor."""
    last = random_tensor(kind.name, 2048, 4096)
    experts = entry(b"a.weight", (4096, 2048, 1024), kind, offset=5 << 30)
    path.write_bytes(container(experts, data=b""))
    os.truncate(path, path.stat().st_size + (5 << 30) + 1023 * last.data.size)
    with path.open("ab") as file:
        file.write(last.data.tobytes())
    assert torch.equal(dequantize(tmp_path, path, "a", "--expert", 1023), last.values)


def test_a_big_endian_file_is_named(path):
    write(path, five_layers(), endianess=gguf.GGUFEndian.BIG)
    refused("inspect", path, saying=[path, "big-endian"])


def test_a_file_cut_anywhere_is_refused(path):
    write(
        path, {"a": random_tensor("Q8_0", 2, 32), "b": random_tensor("Q4_1", 8, 32)}, like_a_model
    )
    for size in reversed(range(4, path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(nibble.Error, match="smol.gguf: .*cut short"):
            Model(path)


def test_bad_split_models(tmp_path, path):
    first, second, third = write(path, five_layers(), split_max_tensors=2)
    refused("inspect", tmp_path, saying=["for GGUF, give the file itself"])
    second.write_bytes(third.read_bytes())
    refused("inspect", first, saying=[second, "do not make it part 2"])
    second.write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    refused("inspect", third, saying=[second, "git lfs pull"])
    second.unlink()
    refused("inspect", first, saying=[second, "is missing"])
