"""compressed-tensors and Nibble read each other's checkpoints."""

import pytest
import torch
from program import dequantize, inspect, run
from safetensors.torch import save_file
from writers import assert_values, random_scales

N, K = 200, 256


@pytest.fixture(scope="module")
def package():
    """Imported on first use, because it takes seconds."""
    return pytest.importorskip("compressed_tensors")


def calibrate(linear):
    """Scales from each group's least and greatest weight."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, arguments = linear.weight.data, linear.quantization_scheme.weights
    rows, cols = (*linear.weight_scale.shape, 1)[:2]
    height = arguments.block_structure[0] if arguments.block_structure else N // rows
    padded = torch.nn.functional.pad(weight, (0, 0, 0, rows * height - N))
    groups = padded.view(rows, height, cols, -1)
    divisor = getattr(linear, "weight_global_scale", None)
    if divisor is not None:
        divisor.data = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), arguments, divisor)
    for name, parameter in linear.named_parameters():
        if name.startswith("input_"):
            parameter.data.fill_(0 if name.endswith("zero_point") else 0.5)
        elif name in ("weight_scale", "weight_zero_point"):
            parameter.data.copy_((scale if name == "weight_scale" else zero).view(parameter.shape))


def calibrated_model(preset, weights):
    from compressed_tensors import quantization

    model = torch.nn.ModuleDict({"proj": torch.nn.Linear(K, N, bias=False)})
    model.proj.weight.data = torch.randn(N, K) * random_scales(N, 1) * 8
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    if weights:
        scheme.weights = quantization.QuantizationArgs(type="int", **weights)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme})
    quantization.apply_quantization_config(model, config)
    calibrate(model.proj)
    model.proj.quantization_status = quantization.QuantizationStatus.FROZEN
    return model


def assert_same_weights(ours, theirs, format):
    """The package decodes NVFP4 through BF16, which rounds the scale and then the product."""
    assert ours.count_nonzero() > ours.numel() / 8
    if format == "nvfp4":
        torch.testing.assert_close(ours, theirs.float(), rtol=2**-7, atol=0)
    else:
        assert_values(ours.to(theirs.dtype), theirs)


@pytest.mark.parametrize(
    ("preset", "weights", "format"),
    [
        ("NVFP4", None, "nvfp4"),
        ("NVFP4A16", None, "nvfp4"),
        ("MXFP4", None, "mxfp4"),
        ("MXFP8", None, "mxfp8"),
        ("FP8", None, "fp8"),
        ("FP8_DYNAMIC", None, "fp8"),
        ("FP8_BLOCK", None, "fp8"),
        ("W2A16", None, "int2"),
        ("W3A16", None, "int3"),
        ("W4A16", None, "int4"),
        ("W4A16_ASYM", None, "int4"),
        ("W8A16", None, "int8"),
        ("W8A8", None, "int8"),
        ("W4AFP8", None, "int4"),  # stored one to a byte
        ("W4A16", {"num_bits": 4, "strategy": "tensor", "symmetric": False}, "int4"),
        ("W4A16", {"num_bits": 3, "strategy": "channel", "symmetric": False}, "int3"),
        ("W4A16", {"num_bits": 8, "group_size": 64, "symmetric": False}, "int8"),
        ("W8A8", {"num_bits": 8, "strategy": "channel", "symmetric": False}, "int8"),
    ],
)
def test_nibble_reads_what_the_package_writes(tmp_path, package, preset, weights, format):
    model = calibrated_model(preset, weights)
    compressor = package.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    bare = dequantize(tmp_path, tmp_path, "proj")
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)

    assert inspect(tmp_path)["proj"]["format"] == format
    assert_same_weights(dequantize(tmp_path, tmp_path, "proj"), model.proj.weight.data, format)
    assert_same_weights(bare, model.proj.weight.data, format)


def test_a_calibrated_model_that_was_never_compressed_is_plain(tmp_path, package):
    model = calibrated_model("W4A16", None)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    package.ModelCompressor.from_pretrained_model(model, "dense").update_config(tmp_path)
    assert torch.equal(dequantize(tmp_path, tmp_path, "proj"), model.proj.weight.data)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8", "fp8", "int4"])
def test_transformers_loads_what_nibble_writes(tmp_path, package, format):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=format != "fp8",
    )
    original = transformers.LlamaForCausalLM(config).bfloat16()
    original.save_pretrained(tmp_path / "source")
    out = tmp_path / "out"
    run("quantize", tmp_path / "source", out, "--format", format, "--ignore", "*.o_proj")

    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        out, output_loading_info=True
    )
    assert not any(report.values()), report
    tokens = torch.arange(20)[None]
    with torch.no_grad():
        logits = loaded(tokens).logits  # which decompresses the weights
        layers = inspect(out)
        for name, layer in layers.items():
            ours, theirs = dequantize(tmp_path, out, name), loaded.get_submodule(name).weight
            assert_same_weights(ours, theirs, layer["format"])
            original.get_submodule(name).weight.copy_(ours)
        torch.testing.assert_close(logits, original(tokens).logits, rtol=0, atol=0.01)
    assert [layer["format"] for layer in layers.values()].count(format) == 6
