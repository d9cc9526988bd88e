"""Cut-short, mislabelled and inconsistent files get errors that name file, tensor and cause."""

import json
import os
import random
import resource

import pytest
import torch
from program import dequantize, inspect, refused
from writers import E4M3, LAYER, WRITERS, assert_values, gptq, plain, save_model

import nibble
from nibble.checkpoint import Model

INDEX = "model.safetensors.index.json"
HEADER_LIMIT, NESTING_LIMIT = 256 << 20, 2048


def container(header, body=bytes(16)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def entry(**changes):
    return {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]} | changes


def one_tensor(**changes):
    return container({"a.weight": entry(**changes)})


def nested(depth):
    inside = "[" * (depth - 1) + "]" * (depth - 1)
    return container(f'{{"__metadata__": {inside}}}'.encode(), b"")


BAD_CONTAINERS = {
    "empty": (b"", "cut short: 0 bytes"),
    "cut_in_header": (one_tensor()[:20], "cut short: the header needs"),
    "cut_in_data": (one_tensor()[:-3], "tensor a.weight: the file is cut short: it ends 3 bytes"),
    "trailing_bytes": (one_tensor() + b"\n", "the last 1 bytes belong to no tensor"),
    "header_too_long": ((HEADER_LIMIT + 1).to_bytes(8, "little"), f"limit of {HEADER_LIMIT}"),
    "too_deep": (nested(NESTING_LIMIT + 1), "depth"),
    "not_json": (container(b"{'a': 1}"), "not valid JSON at byte"),
    "not_utf8": (container(b'{"\xff": 1}'), "not valid JSON"),
    "not_an_object": (container([]), "not a JSON object"),
    "repeated_name": (container(b'{"a": {}, "a": {}}'), "duplicate"),
    "long_name": (container({"a" * 1025: entry()}), "over the limit of 1024 bytes"),
    "no_dtype": (container({"a.weight": 3}), "tensor a.weight: it has no dtype"),
    "unknown_dtype": (one_tensor(dtype="F24"), 'tensor a.weight: unknown dtype "F24"'),
    "wrong_dtype": (one_tensor(dtype="F16"), "a.weight: its shape and type F16 need 8 bytes"),
    "no_shape": (one_tensor(shape=None), "tensor a.weight: it has no shape"),
    "negative_shape": (one_tensor(shape=[-2, -2]), "tensor a.weight: dimension 0"),
    "fractional_shape": (one_tensor(shape=[2, 2.5]), "tensor a.weight: dimension 1"),
    "overflowing_shape": (one_tensor(shape=[2**62 + 1, 4]), "a.weight: its shape is too large"),
    "high_rank": (one_tensor(shape=[1] * 9), "9 dimensions, and the limit is 8"),
    "reversed_offsets": (one_tensor(data_offsets=[16, 0]), "a.weight: its data_offsets"),
    "far_offsets": (one_tensor(data_offsets=[2**63 - 17, 2**63 - 1]), "a.weight: the file is cut"),
    "overlap": (container({"a": entry(), "b": entry()}), "its data overlaps that of"),
    "gap": (container({"a": entry(data_offsets=[4, 20])}, bytes(20)), "a: the 4 bytes before it"),
    "lfs_pointer": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "pickle": (b"PK\x03\x04\0\0\x08\x08" + bytes(30), "PyTorch pickle"),
    "web_page": (b"<!DOCTYPE html>", "a web page"),
    "config": (b'{"model_type": "llama"}', "give the model's folder"),
}


@pytest.mark.parametrize("name", BAD_CONTAINERS)
def test_bad_containers(tmp_path, name):
    content, cause = BAD_CONTAINERS[name]
    path = tmp_path / "bad.safetensors"
    path.write_bytes(content)
    refused("inspect", path, saying=[path, cause])
    with pytest.raises(nibble.Error) as caught:
        Model(path)
    assert (caught.value.status, cause in str(caught.value)) == (nibble.Status.FILE, True)


def test_the_limits_themselves_are_allowed(tmp_path):
    path = tmp_path / "large.safetensors"
    path.write_bytes(nested(NESTING_LIMIT))
    assert inspect(path) == {}
    name = "a" * 1017
    path.write_bytes(container({f"{name}.weight": entry()}))
    assert list(inspect(path)) == [name]


@pytest.mark.full
def test_the_longest_header_is_allowed(tmp_path):
    path = tmp_path / "large.safetensors"
    path.write_bytes(container(json.dumps({"a.weight": entry()}).encode().ljust(HEADER_LIMIT)))
    assert list(inspect(path)) == ["a"]
    path.unlink()


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", INDEX])
def test_json_of_many_empty_objects_is_refused_before_it_is_parsed(tmp_path, name):
    text = b'{"a": [' + b"{}," * (4 << 20) + b"{}]}"
    (tmp_path / name).write_bytes(container(text) if name == "model.safetensors" else text)

    def limit_the_heap():
        resource.setrlimit(resource.RLIMIT_DATA, (64 << 20, 64 << 20))

    refused("inspect", tmp_path, saying=[name, "items"], preexec_fn=limit_the_heap)


@pytest.mark.parametrize("name", ["model.safetensors", "renamed"])
def test_a_file_that_shrinks_while_it_is_open_is_refused(tmp_path, name):
    with Model(plain(64, 256).save(tmp_path)) as model:
        path = (tmp_path / "model.safetensors").rename(tmp_path / name)
        model.load(LAYER)
        os.truncate(path, 0)
        with pytest.raises(nibble.Error, match="has changed size"):
            model.load(LAYER)


def test_a_file_cut_anywhere_is_refused(tmp_path):
    path = gptq(8, 32).save(tmp_path) / "model.safetensors"
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(nibble.Error, match="model.safetensors: .*cut short"):
            Model(path)


def test_things_that_are_not_models(tmp_path):
    refused("inspect", tmp_path / "absent", saying=["absent: No such file"])
    refused("inspect", tmp_path, saying=[tmp_path, "holds no .safetensors file"])
    os.mkfifo(tmp_path / "pipe")
    refused("inspect", tmp_path / "pipe", saying=["pipe: not a regular file"])
    (tmp_path / "model.safetensors").symlink_to("blob")
    refused("inspect", tmp_path, saying=["model.safetensors: a symbolic link"])


# ---- Layers ----


def drop_row(tensor):
    return tensor[1:]


def drop_column(tensor):
    return tensor[:, 1:]


def as_bytes(tensor):
    return tensor.view(torch.uint8)


BAD_TENSORS = [
    ("modelopt_nvfp4", "weight_scale", drop_column, "[48, 15], but the layer needs [48, 16]"),
    ("modelopt_nvfp4", "weight_scale", torch.t, "[16, 48], but the layer needs [48, 16]"),
    ("modelopt_nvfp4", "weight_scale", as_bytes, "type is U8, but the layer needs F8_E4M3"),
    ("modelopt_nvfp4", "weight_scale", None, "missing"),
    ("modelopt_nvfp4", "weight_scale_2", None, "missing"),
    ("modelopt_nvfp4", "weight_scale_2", lambda t: t.repeat(2), "[2], but the layer needs [1]"),
    ("modelopt_nvfp4", "weight_scale_2", lambda t: t * torch.nan, "nan cannot be"),
    ("modelopt_nvfp4", "weight", lambda t: t[:, :116], "K = 232 is not a whole number of nvfp4"),
    ("modelopt_nvfp4", "weight", torch.flatten, "has 1 dimensions, not 2"),
    ("modelopt_nvfp4", "weight", lambda t: t[:0], "shape is 0 x 256"),
    ("modelopt_nvfp4", "weight", lambda t: t.view(torch.bfloat16), "BF16, which needs no scales"),
    ("modelopt_nvfp4", "weight", None, "the weights that it belongs to are missing"),
    ("modelopt_fp8", "weight_scale", lambda t: t.int(), "its type is I32"),
    ("modelopt_fp8", "bias", lambda _: torch.ones(47), "[47], but the layer needs [48]"),
    ("compressed_nvfp4", "weight_global_scale", torch.zeros_like, "0 cannot be a tensor's scale"),
    ("compressed_nvfp4", "weight_global_scale", None, "missing"),
    ("compressed_mxfp4", "weight_scale", drop_row, "[47, 8], but the layer needs [48, 8]"),
    ("compressed_mxfp4", "weight_scale", lambda t: t.view(E4M3), "[48, 8]"),
    ("compressed_mxfp4", "weight_packed", lambda t: t.half(), "its type is F16"),
    ("compressed_mxfp8", "weight_scale", drop_column, "[48, 7], but the layer needs [48, 8]"),
    ("compressed_fp8_channel", "weight_scale", drop_row, "47 scales along N = 48"),
    ("compressed_fp8_channel", "weight_scale", lambda t: t[:24], "the layer needs [48, 1]"),
    ("compressed_int4", "weight_shape", None, "missing"),
    ("compressed_int4", "weight_packed", drop_column, "[48, 31], but the layer needs [48, 32]"),
    ("compressed_int4", "weight_scale", lambda t: t[:, :4], "group size of 32 needs 8"),
    ("compressed_int4_zeros", "weight_zero_point", None, "missing"),
    ("compressed_int4_zeros", "weight_zero_point", drop_row, "the layer needs [6, 8]"),
    ("gptq", "qzeros", None, "missing"),
    ("gptq", "qzeros", drop_row, "[7, 6], but the layer needs [8, 6]"),
    ("gptq", "qweight", drop_row, "[31, 48], but the layer needs [32, 48]"),
    ("gptq", "g_idx", lambda t: t + 1, "column 224 is in group 8, but there are 8"),
    ("gptq", "g_idx", torch.zeros_like, "groups of unequal size"),
    ("gptq_symmetric", "qzeros", torch.zeros_like, "off centre by -7"),
    ("awq", "qweight", drop_column, "[256, 5], but the layer needs [256, 6]"),
    ("deepseek_v3", "weight_scale_inv", drop_column, "group size of 128 needs 2"),
    ("deepseek_v3", "weight_scale_inv", None, "missing"),
    ("deepseek_v3", "weight", lambda t: t.bfloat16(), "BF16, which needs no scales"),
]


def refused_layer(tmp_path, model, *saying):
    __tracebackhide__ = True
    output = tmp_path / "w.safetensors"
    refused("dequantize", model, "--layer", LAYER, "--output", output, saying=[model, *saying])
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize(
    ("name", "suffix", "change", "cause"), BAD_TENSORS, ids=[f"{c[0]}-{c[1]}" for c in BAD_TENSORS]
)
def test_bad_tensors(tmp_path, name, suffix, change, cause):
    stored = WRITERS[name](48, 256)
    tensor = stored.tensors.pop(suffix, None)
    stored.tensors |= {suffix: change(tensor)} if change else {}
    refused_layer(tmp_path, stored.save(tmp_path / "model"), f"{LAYER}.{suffix}", cause)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        (
            "compressed_mxfp4",
            {"format": "nvfp4-pack-quantized"},
            "mxfp4, but the config says nvfp4",
        ),
        ("modelopt_fp8", {"quant_algo": "NVFP4"}, "fp8, but the config says nvfp4"),
        ("gptq", {"bits": 8}, "the layer needs [64, 48]"),
        ("gptq", {"group_size": 128}, "group size of 128 needs 2"),
        ("gptq", {"quant_method": "awq", "checkpoint_format": None}, "qweight: its shape"),
        ("awq", {"quant_method": "gptq", "version": None}, "qweight: its shape"),
        ("gptq", {"bits": 5}, "5-bit integers are not supported"),
        ("gptq_symmetric", {"checkpoint_format": "gptq_v2"}, "off centre by -1"),
        ("gptq", {"checkpoint_format": "marlin"}, '"marlin" is not supported'),
        ("awq", {"version": "gemv"}, '"gemv" is not supported'),
        ("awq", {"version": None, "format": "gemv"}, '"gemv" is not supported'),
        ("deepseek_v3", {"weight_block_size": [64, 64]}, "group size of 64 needs 4"),
    ],
)
def test_configs_that_disagree_with_the_tensors(tmp_path, name, settings, cause):
    stored = WRITERS[name](48, 256)
    stored.settings |= settings
    refused_layer(tmp_path, stored.save(tmp_path / "model"), LAYER, cause)


@pytest.mark.parametrize("name", ["gptq_act_order", "compressed_int4_act_order"])
def test_activation_order_needs_its_index(tmp_path, name):
    stored = WRITERS[name](48, 256)
    stored.tensors = {s: t for s, t in stored.tensors.items() if not s.endswith("g_idx")}
    refused_layer(tmp_path, stored.save(tmp_path / "model"), LAYER, "g_idx tensor is missing")


def test_layers_that_cannot_be_loaded_are_listed_and_spare_the_rest(tmp_path):
    head, smoothed, stacked = plain(8, 32), WRITERS["modelopt_nvfp4"](8, 32), plain(8, 32).values
    smoothed.tensors["pre_quant_scale"] = torch.ones(32)
    tensors = head.named("head") | smoothed.named("smoothed") | gptq(8, 32, group=16).named("fine")
    tensors |= {"wide.weight": torch.ones(8, 32).to(torch.float8_e5m2)}
    tensors |= {"mlp.experts.down_proj": stacked[None].float()}
    tensors |= {"cube.weight": stacked[None].to(E4M3), "cube.weight_scale": torch.ones(1)}
    model = save_model(tmp_path / "model", tensors)
    causes = {
        "cube": "3 dimensions",
        "fine": "group size 16",
        "mlp.experts.down_proj": "stacked",
        "smoothed": "pre_quant_scale",
        "wide": "F8_E5M2",
    }
    listed = inspect(model)
    assert listed.keys() == causes.keys() | {"head"}
    for name, cause in causes.items():
        assert cause in listed[name]["unsupported"]
        with pytest.raises(nibble.Error, match=f"layer {name}: .*{cause}"):
            Model(model).pack(name)
    assert_values(dequantize(tmp_path, model, "head"), head.values)


@pytest.mark.parametrize("name", WRITERS)
def test_any_reshaped_or_retyped_tensor_is_read_or_refused(tmp_path, name):
    """Whatever is accepted has the shape that was listed."""
    choose = random.Random(name)
    stored = WRITERS[name](16, 128)
    dtypes = [torch.uint8, torch.int8, torch.int32, torch.int64, torch.float16, torch.float32, E4M3]
    for trial in range(40):
        tensors = stored.named()
        victim = choose.choice(sorted(tensors))
        dtype = choose.choice([tensors[victim].dtype] * 7 + dtypes)
        sizes = [0, 1, 2, 4, 16, 128, *tensors[victim].shape * 4]
        shape = [choose.choice(sizes) for _ in range(choose.choice([0, 1, 2, 2, 2, 3]))]
        tensors[victim] = torch.randint(3, shape).to(dtype)
        path = save_model(tmp_path / str(trial % 2), tensors, trial % 2 and stored.settings)
        try:
            with Model(path) as model:
                info, values = model.info(LAYER), nibble.dequantize(model.load(LAYER).weights)
        except nibble.Error as error:
            assert str(path) in str(error) and LAYER in str(error)
        else:
            assert values.shape == (info.n, info.k)


# ---- Folders ----

SHARD = "model-00002-of-00002.safetensors"


@pytest.mark.parametrize(
    ("changes", "saying"),
    [
        ({SHARD: None}, [INDEX, f"{LAYER}.qzeros", f"{SHARD} is missing"]),
        ({SHARD: None, INDEX: None}, ["shards are missing"]),
        ({SHARD: one_tensor()}, [SHARD, f"{LAYER}.qzeros", "the index puts it here"]),
        ({SHARD: b"\x40"}, [SHARD, "cut short"]),
        ({INDEX: b"{}"}, [INDEX, "weight_map is missing"]),
        ({INDEX: b'{"weight_map": {"a": "../a.safetensors"}}'}, [INDEX, "inside the folder"]),
        ({INDEX: None, "a.safetensors": one_tensor(), "b.safetensors": one_tensor()}, ["also in"]),
        ({"config.json": b""}, ["config.json: the file is empty"]),
        ({"config.json": b'{\n"bits": 4,\n}'}, ["config.json: not valid JSON at line 3"]),
        ({"config.json": b"[]"}, ["config.json: not a JSON object"]),
        ({"config.json": "{}".encode("utf-16")}, ["config.json: not UTF-8"]),
        ({"config.json": b"[" * 100_000}, ["config.json", "depth"]),
    ],
)
def test_bad_folders(tmp_path, changes, saying):
    stored = gptq(8, 32)
    save_model(tmp_path, stored.named(), stored.settings, shards=2)
    for name, content in changes.items():
        if content is None:
            (tmp_path / name).unlink()
        else:
            (tmp_path / name).write_bytes(content)
    refused("inspect", tmp_path, saying=[tmp_path, *saying])
