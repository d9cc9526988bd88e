"""What a call takes: NumPy arrays, new tensors of a known shape, and shares of a checkpoint."""

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from writers import LAYER, WRITERS, assert_values

import nibble
from layers import Backend, assert_same_bits
from nibble.testing.reference import decode
from test_binding import run_python

WITHOUT_PYTORCH = """
import sys
sys.modules["torch"] = None
import nibble, numpy as np
w, x = np.full((8, 64), 1.5, np.float32), np.full((2, 64), 2, np.float16)
y = nibble.prepare(nibble.pack(nibble.quantize(w, "mxfp4"), "f16"))(x)
print(type(y).__name__, y.dtype, np.unique(y))
"""


def test_numpy_needs_no_pytorch():
    result = run_python(WITHOUT_PYTORCH)
    assert result.stdout == "ndarray float16 [192.]\n", result.stderr


def test_numpy_gives_what_pytorch_does():
    sample = Backend("cpu").sample
    w, x, bias = sample.normal(2, 24, 64), sample.normal(5, 64).bfloat16(), sample.normal(2, 24)
    ids = sample.integers(0, 2, 5, 2)

    def multiply(w, x, bias, ids):
        weights = nibble.pack([nibble.quantize(expert, "nvfp4") for expert in w], "nvfp4")
        op = nibble.prepare(weights, out_type="f32", layout="indexed")
        return op, op(nibble.quantize(x, "nvfp4"), bias=bias, routing=ids)

    rows = x.float().numpy().astype(ml_dtypes.bfloat16)
    op, y = multiply(w.numpy(), rows, bias.numpy(), ids.numpy())
    assert_same_bits(torch.from_numpy(y), multiply(w, x, bias, ids)[1])
    for message, wrong in {
        "x has strides": {"x": rows[::-1]},
        "x is float64": {"x": rows.astype(float)},
        "x is >f4": {"x": rows.astype(">f4")},
        "out is read-only": {"out": np.broadcast_to(y, y.shape)},
    }.items():
        with pytest.raises(nibble.Error, match=message):
            op(**{"x": rows, "routing": ids.numpy()} | wrong)


def test_a_repeated_call_reads_its_own_tensors(device):
    """Each result is kept, so that no two calls have the same addresses."""
    on = Backend(device)
    weights = nibble.pack(on.sample.weights("nvfp4", 64, 64), "nvfp4")
    op, kept = nibble.prepare(weights, max_m=8), []
    quantizer = nibble.Quantizer("nvfp4", device, consumer=op)
    for _ in range(3):
        x, bias, scale = on.sample.normal(8, 64), on.sample.normal(64), on.sample.scales(1) / 500
        want = nibble.prepare(weights, max_m=8)(x, bias=bias, tensor_scale=scale)
        forms = quantizer(x, tensor_scale=scale), quantizer.prepared(x, tensor_scale=scale)
        results = op(x, bias=bias, tensor_scale=scale), *(op(form, bias=bias) for form in forms)
        kept.append((want, results, x, bias, scale, forms))
    for want, results, *_ in kept:
        for y in results:
            assert_same_bits(y, want)
    with pytest.raises(nibble.Error, match="prepared for another operation"):
        nibble.prepare(weights, max_m=8)(forms[1], bias=bias)


@pytest.mark.parametrize("writer", [name for name in WRITERS if "256" not in name])
def test_a_share_of_a_layer(tmp_path, writer):
    stored, half = WRITERS[writer](256, 256), slice(128, 256)
    with nibble.Model(stored.save(tmp_path)) as model:
        acts = "f16" if writer == "f16" else "bf16"
        assert_values(
            decode(model.pack(LAYER, acts=acts, rows=half).weights.unpack()), stored.values[half]
        )
        if "act_order" in writer:
            with pytest.raises(nibble.Error, match="scattered over all columns"):
                model.pack(LAYER, cols=half)
        else:
            share = model.pack(LAYER, acts=acts, cols=half).weights
            assert_values(decode(share.unpack()), stored.values[:, half])


def test_a_share_that_splits_a_scale_block_is_refused(tmp_path):
    model = nibble.Model(WRITERS["modelopt_nvfp4"](64, 464).save(tmp_path))
    with pytest.raises(nibble.Error, match="0:232 of 464; expected whole blocks of 16"):
        model.pack(LAYER, cols=slice(232))


@pytest.mark.parametrize("format", ["q4_0", "q6_k"])
def test_layers_of_a_gguf_file(tmp_path, format):
    sample, kind = Backend("cpu").sample, gguf.GGMLQuantizationType[format.upper()]
    writer, values = gguf.GGUFWriter(tmp_path / "model.gguf", "llama"), {}
    for part in ("gate", "up", "down"):
        rows = sample.weights(format, 2 * 512, 512).data.numpy().reshape(2, 512, -1)
        writer.add_tensor(f"blk.0.ffn_{part}_exps.weight", rows, raw_dtype=kind)
        values[part] = torch.from_numpy(gguf.dequantize(rows, kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with nibble.Model(tmp_path / "model.gguf") as model:
        layer = model.load("blk.0.ffn_up_exps", expert=1)
        experts = model.pack_experts("blk.0", acts="q8_1", width=slice(256, 512))
    assert_values(nibble.dequantize(layer.weights), values["up"][1])
    gate_up = torch.cat([values["gate"][1, 256:], values["up"][1, 256:]])
    assert_values(nibble.dequantize(experts.gate_up.weights.unpack(1)), gate_up)
    assert_values(nibble.dequantize(experts.down.weights.unpack(1)), values["down"][1, :, 256:])
