"""Mixture-of-experts checkpoints."""

import itertools

import pytest
import torch
from program import dequantize, inspect, matmul, refused
from writers import (
    WRITERS,
    assert_product,
    assert_values,
    gptq,
    plain,
    random_exponents,
    random_fp4,
    save_model,
)

import nibble
from nibble.checkpoint import Model
from nibble.testing.reference import Expected, decode, tolerance

EXPERTS, HIDDEN, WIDTH = 3, 160, 192  # a block of 128 rows would straddle gate and up
BLOCK = "model.layers.0.mlp"
GPT_OSS_NAMINGS = {
    "transformers": (BLOCK, "experts.gate_up_proj", "experts.down_proj", "_", "router"),
    "original": ("block.0.mlp", "mlp1", "mlp2", "_weight.", "gate"),
}


class GptOss:
    def __init__(self, naming):
        self.block, gate_up, down, joint, router = GPT_OSS_NAMINGS[naming]
        self.gate_up, self.down = f"{self.block}.{gate_up}", f"{self.block}.{down}"
        self.router = torch.randn(EXPERTS, HIDDEN).bfloat16(), torch.randn(EXPERTS).bfloat16()
        self.tensors = {
            f"{self.block}.{router}.weight": self.router[0],
            f"{self.block}.{router}.bias": self.router[1],
            f"{self.block}.norm.scale": torch.ones(HIDDEN),
        }
        self.values, self.biases = {}, {}
        for name, n, k in ((self.gate_up, 2 * WIDTH, HIDDEN), (self.down, HIDDEN, WIDTH)):
            blocks, elements = random_fp4(EXPERTS, n, k // 32, 32)
            codes, scales = random_exponents(EXPERTS, n, k // 32)
            self.values[name] = (elements * scales[..., None]).flatten(2)
            self.biases[name] = self.tensors[f"{name}_bias"] = torch.randn(EXPERTS, n).bfloat16()
            self.tensors |= {f"{name}{joint}blocks": blocks, f"{name}{joint}scales": codes}
        self.settings = {"quant_method": "mxfp4"} if naming == "transformers" else None

    def save(self, folder):
        return save_model(folder, self.tensors, self.settings, shards=2)


class PerExpert:
    """Each matrix is a layer of its own."""

    def __init__(self, writer, names=("gate_proj", "up_proj", "down_proj"), experts=EXPERTS):
        self.tensors, self.values = plain(experts, HIDDEN).named(f"{BLOCK}.gate"), {}
        shapes = (WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
        for name, shape in zip(names, shapes, strict=True):
            layers = [writer(*shape) for _ in range(experts)]
            for expert, stored in enumerate(layers):
                self.tensors |= stored.named(f"{BLOCK}.experts.{expert}.{name}")
            self.values[name] = torch.stack([stored.values for stored in layers])
        self.settings = stored.settings
        self.gate_up = torch.cat([self.values[names[0]], self.values[names[1]]], dim=1)

    def replace(self, layer, stored=None):
        layer = f"{BLOCK}.experts.{layer}"
        self.tensors = {n: t for n, t in self.tensors.items() if not n.startswith(f"{layer}.")}
        self.tensors |= stored.named(layer) if stored else {}

    def save(self, folder):
        return save_model(folder, self.tensors, self.settings, shards=2)


def check_packed(layer, values, bias=None, activation=None):
    """Runs two rows on each expert."""
    problem, device = layer.weights.problem, layer.weights.device
    dtype = torch.float16 if problem.acts == "f16" else torch.bfloat16
    x = torch.randn(2 * len(values), problem.k).to(dtype)
    op = nibble.prepare(
        layer.weights, torch.float32, layout="contiguous", activation=activation, max_m=len(x)
    )
    offsets = torch.arange(0, len(x) + 1, 2, device=device)
    y = op(x.to(device), routing=offsets, bias=layer.bias).cpu()
    eps = tolerance(op.plan(len(x)).route, problem.weights, nibble.Encoding(problem.acts))
    for expert, weights in enumerate(values):
        rows = slice(2 * expert, 2 * expert + 2)
        expected = Expected.product(x[rows].double(), weights, eps)
        expected = expected if bias is None else expected.plus(bias[expert])
        halves = "interleaved" if activation == "swiglu_clamped" else "split"
        expected.activated(activation, halves).check(y[rows], f"expert {expert}")


@pytest.mark.parametrize("naming", GPT_OSS_NAMINGS)
def test_gpt_oss_through_the_program(tmp_path, naming):
    block = GptOss(naming)
    model = block.save(tmp_path / "model")
    listed = inspect(model)
    for name, values in block.values.items():
        layer = listed[name]
        assert (layer["convention"], layer["format"], layer["bias"]) == ("gpt-oss", "mxfp4", True)
        assert (layer["experts"], layer["n"], layer["k"]) == values.shape
        assert_values(dequantize(tmp_path, model, name), values)
        assert_values(dequantize(tmp_path, model, name, "--expert", 1), values[1])
        x = torch.randn(3, layer["k"]).bfloat16()
        y = matmul(tmp_path, model, name, x, "--expert", 2)
        assert_product(y, x, values[2], block.biases[name][2])

    files = "--input", tmp_path / "x.safetensors", "--output", tmp_path / "y.safetensors"
    refused("matmul", model, "--layer", block.down, *files, saying=["3 experts", "--expert"])
    refused("matmul", model, "--layer", block.down, *files, "--expert", 3, saying=["below 3"])


@pytest.mark.parametrize("naming", GPT_OSS_NAMINGS)
def test_gpt_oss_packs_with_its_halves_interleaved(tmp_path, naming, device):
    block = GptOss(naming)
    with Model(block.save(tmp_path)) as model:
        experts = model.pack_experts(block.block, device)
    name = block.gate_up
    check_packed(experts.gate_up, block.values[name], block.biases[name], "swiglu_clamped")
    check_packed(experts.down, block.values[block.down], block.biases[block.down])
    assert torch.equal(experts.router.weights.data.cpu(), block.router[0])
    assert torch.equal(experts.router.bias.cpu(), block.router[1])


def test_gpt_oss_runs_as_one_layer(tmp_path, device):
    block = GptOss("transformers")
    experts = Model(block.save(tmp_path)).pack_experts(BLOCK, device)
    gate_up, down = experts.gate_up, experts.down
    options = {"activation": "swiglu_clamped", "out_dtype": torch.float32, "max_m": 5}
    layer = nibble.MoE(gate_up.weights, down.weights, top_k=2, **options)
    x, logits = torch.randn(5, HIDDEN).bfloat16(), torch.randn(5, EXPERTS)
    y = layer(
        x.to(device), logits=logits.to(device), gate_up_bias=gate_up.bias, down_bias=down.bias
    )

    top, ids = logits.double().topk(2)
    shares = torch.zeros(5, EXPERTS, dtype=torch.float64).scatter(1, ids, top.softmax(1))
    values = slack = 0
    for expert, share in enumerate(shares.T):
        hidden = Expected.product(x.double(), block.values[block.gate_up][expert], 2**-12)
        hidden = hidden.plus(block.biases[block.gate_up][expert])
        hidden, weights = hidden.activated("swiglu_clamped"), block.values[block.down][expert]
        out = Expected.product(hidden.values, weights, 2**-8 + 2**-12)  # it is rounded to BF16
        out = Expected(out.values, out.slack + hidden.slack @ weights.abs().T)
        out = out.plus(block.biases[block.down][expert]).times(share)
        values, slack = values + out.values, slack + out.slack
    Expected(values, slack).check(y.cpu())


def test_gpt_oss_decodes_as_transformers_does(tmp_path):
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    block = GptOss("transformers")
    parts = block.tensors[f"{block.down}_blocks"], block.tensors[f"{block.down}_scales"]
    theirs = mxfp4.convert_moe_packed_tensors(*parts).cpu().mT
    assert_values(dequantize(tmp_path, block.save(tmp_path / "model"), block.down), theirs)


@pytest.mark.parametrize(
    ("suffix", "change", "cause"),
    [
        ("_scales", lambda t: t[:2], "its shape is [2, 160, 6], but the layer needs [3, 160, 6]"),
        ("_scales", lambda t: t.bfloat16(), "its type is BF16"),
        ("_blocks", lambda t: t.flatten(2), "its shape is [3, 160, 96]"),
        ("_bias", lambda t: t[0], "its shape is [160], but the layer needs [3, 160]"),
        ("_scales", None, "which is missing"),
    ],
)
def test_inconsistent_gpt_oss_tensors(tmp_path, suffix, change, cause):
    block = GptOss("transformers")
    name = block.down + suffix
    tensor = block.tensors.pop(name)
    block.tensors |= {name: change(tensor)} if change else {}
    layers = inspect(block.save(tmp_path))
    reason = layers.pop(block.down)["unsupported"]
    assert name in reason and cause in reason
    assert layers and not any("unsupported" in layer for layer in layers.values())


def sharing_orders(writer):
    """Gives each expert's gate and up one column order, as calibration does."""
    seeds = itertools.cycle(range(1, EXPERTS + 1))
    return lambda n, k: writer(n, k, act_order=next(seeds))


@pytest.mark.parametrize("name", WRITERS)
def test_experts_stored_apart_are_gathered_and_joined(tmp_path, name):
    writer = WRITERS[name]
    ordered = getattr(writer, "keywords", {}).get("act_order")
    block = PerExpert(sharing_orders(writer) if ordered else writer)
    path = block.save(tmp_path / "model")
    assert_values(dequantize(tmp_path, path, f"{BLOCK}.experts.up_proj"), block.values["up_proj"])
    assert_values(dequantize(tmp_path, path, f"{BLOCK}.experts.gate_up_proj"), block.gate_up)
    experts = Model(path).pack_experts(BLOCK, acts="f16" if name == "f16" else "bf16")
    check_packed(experts.gate_up, block.gate_up, activation="swiglu")
    check_packed(experts.down, block.values["down_proj"])
    assert experts.router.weights.rows == EXPERTS


def test_halves_keep_their_own_tensor_scales_and_biases(tmp_path, device):
    block = PerExpert(WRITERS["modelopt_nvfp4"], ("w1", "w3", "w2"), experts=12)
    bias = torch.randn(12, 2 * WIDTH).half()
    for expert in range(12):
        for name, half in zip(("w1", "w3"), bias[expert].chunk(2), strict=True):
            block.tensors[f"{BLOCK}.experts.{expert}.{name}.bias"] = half
    path = block.save(tmp_path / "model")
    gate_up = Model(path).pack_experts(BLOCK, device).gate_up
    check_packed(gate_up, block.gate_up, bias, "swiglu")
    scales = [t for n, t in block.tensors.items() if n.endswith(("1.input_scale", "3.input_scale"))]
    assert (gate_up.input_format, gate_up.input_scale.item()) == ("nvfp4", max(scales))

    x = torch.randn(3, HIDDEN).bfloat16()
    y = matmul(tmp_path, path, f"{BLOCK}.experts.w13", x, "--expert", 10, device=device)
    assert_product(y, x, block.gate_up[10], bias[10])


@pytest.mark.parametrize("expert", [0, 2])
def test_an_uncalibrated_expert_has_its_columns_in_order(tmp_path, expert):
    block = PerExpert(sharing_orders(gptq))
    stored = gptq(HIDDEN, WIDTH)
    block.replace(f"{expert}.down_proj", stored)
    block.values["down_proj"][expert] = stored.values
    check_packed(Model(block.save(tmp_path)).pack_experts(BLOCK).down, block.values["down_proj"])


def test_halves_with_different_column_orders_still_load_apart(tmp_path):
    block = PerExpert(WRITERS["gptq_act_order"])
    model = Model(block.save(tmp_path))
    with pytest.raises(nibble.Error, match="0.up_proj order their columns differently"):
        model.pack_experts(BLOCK)
    check_packed(model.pack(f"{BLOCK}.experts.up_proj"), block.values["up_proj"])


@pytest.mark.parametrize(
    ("layers", "replacement", "cause"),
    [
        (["1.down_proj"], None, "expert 1 is missing"),
        (["0.up_proj"], None, "has no gate, up and down experts"),
        (["2.up_proj"], None, "gate_proj has 3 experts, but .*up_proj has 2"),
        (["2.down_proj"], None, "is 2 x 160 x 192, but .* needs it to be 3 x 160 x 192"),
        (["2.gate_proj", "2.up_proj", "2.down_proj"], None, "to 3 experts, but .* 2 experts"),
        (["1.down_proj"], "bf16", "1.down_proj differs from .*0.down_proj in shape or format"),
        (["1.up_proj"], "compressed_fp8_channel", "1.up_proj are stored differently"),
    ],
)
def test_inconsistent_experts(tmp_path, layers, replacement, cause):
    block = PerExpert(WRITERS["compressed_fp8_tensor"])
    for layer in layers:
        shape = block.values[layer[2:]].shape[1:]
        block.replace(layer, replacement and WRITERS[replacement](*shape))
    model = Model(block.save(tmp_path))
    with pytest.raises(nibble.Error, match=cause):
        model.pack_experts(BLOCK)
    intact = model.load(f"{BLOCK}.experts.0.down_proj")
    assert_values(decode(intact.weights), block.values["down_proj"][0])


def test_an_expert_number_does_not_wrap(tmp_path):
    block = GptOss("original")
    for expert in (-1, EXPERTS, 2**32):
        with pytest.raises(nibble.Error, match=f"expert is {expert}"):
            nibble.load_layer(block.save(tmp_path), block.down, expert=expert)
