"""Writes the files that users store, and a record of their values, with a release's own code.

    PYTHONPATH=RELEASE/python NIBBLE_BUILD=RELEASE/build python store.py FOLDER

It uses only public names, and tests/python/compat/test_stored.py reads the files with the same
functions. Files that a release has written are never written again.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import nibble
from nibble.testing.samples import Sampler

PROMPT = torch.tensor([[3, 1, 4, 15, 9]])
SIZES = {
    "vocab_size": 16,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
MODELS = {
    "llama": {"mlp_bias": True},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}
QUANTIZED = "mxfp4", "nvfp4", "mxfp8", "fp8", "int4"
SAVED = [
    ("llama", "nvfp4"),
    ("llama", "fp8_g32x32"),
    ("llama", "int4"),
    ("gpt_oss", "mxfp4"),
    ("qwen3_moe", "nvfp4"),
]
LINEAR = [
    ("mxfp4", "mxfp8"),
    ("nvfp4", "nvfp4"),
    ("mxfp8", "bf16"),
    ("fp8", "fp8"),
    ("fp8_g32x32", "bf16"),
    ("int2_g32", "bf16"),
    ("int3_g32_bf16scales", "bf16"),
    (nibble.Encoding("int4", 32, 1, "f16", zero_points=True, column_order=True), "f16"),
    ("int8", "int8"),
    ("bf16", "bf16"),
    ("q4_k", "bf16"),
    ("q8_0", "q8_1"),
]
MOE = [
    ("mxfp4", "bf16", "interleaved", "swiglu_clamped"),
    ("nvfp4", "nvfp4", "split", "swiglu"),
    ("int4_g32", "bf16", None, "relu2"),
]


def modules(seed):
    """Seeds differ in every stored value, but not in structure."""
    sample, made = Sampler("cpu", seed), torch.nn.ModuleDict()

    def scale(acts):
        return sample.scales(1) / 100 if acts in ("nvfp4", "fp8") else None

    for weights, acts in LINEAR:
        name = str(weights)
        packed = nibble.pack(sample.weights(weights, 6, 256 if name == "q4_k" else 64), acts)
        made[name] = nibble.nn.Linear(packed, sample.normal(6), input_scale=scale(acts), range=255)
    for weights, acts, halves, activation in MOE:
        n = 64 if halves else 32
        made[f"moe_{weights}"] = nibble.nn.MoE(
            nibble.pack([sample.weights(weights, n, 32) for _ in "01"], acts, halves=halves),
            nibble.pack([sample.weights(weights, 32, 32) for _ in "01"], acts),
            2,
            gate_up_bias=sample.normal(2, n),
            down_bias=sample.normal(2, 32),
            input_scale=scale(acts),
            down_input_scale=scale(acts),
            activation=activation,
            range=255,
        )
    return made


def digest(tensor):
    """Of the values alone, whatever their type and the sign of their zeros."""
    values = tensor.detach().float().flatten() + 0.0
    return hashlib.sha256(values.numpy().tobytes()).hexdigest()[:16]


def module_digests(model):
    """Of every packed matrix and every parameter."""
    found = {name: digest(parameter) for name, parameter in model.named_parameters()}
    for name, module in model.named_modules():
        if isinstance(module, nibble.nn.Linear | nibble.nn.MoE):
            for part, weights in module.weights.items():
                experts = map(weights.unpack, range(weights.problem.experts))
                found[f"{name}.{part}"] = digest(torch.stack(list(map(nibble.dequantize, experts))))
    return found


def layer_digests(path):
    """Of every layer, as the C reader gives it."""
    found = {}
    with nibble.Model(path) as model:
        infos = list(model.layers)
    for info in infos:
        for expert in range(info.experts):
            layer = nibble.load_layer(path, info.name, "cpu", expert)
            found[f"{info.name} {expert}"] = digest(nibble.dequantize(layer.weights))
            if layer.bias is not None:
                found[f"{info.name} {expert} bias"] = digest(layer.bias)
    return found


def output(module):
    is_moe = isinstance(module, nibble.nn.MoE)
    x = torch.arange(3 * (32 if is_moe else module.in_features)).view(3, -1).sin().to(module.dtype)
    return (module(x, logits=x[:, :2]) if is_moe else module(x)).float()


def logits(model):
    with torch.no_grad():
        return model(PROMPT).logits.float()


def save_source(folder, kind):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for parameter in model.parameters():
        parameter.copy_(torch.randn_like(parameter) / 6 + (parameter.ndim == 1) / 2)
    model.bfloat16().save_pretrained(folder)


def main(folder, sources):
    torch.manual_seed(0)
    folder.mkdir()
    for kind in MODELS:
        save_source(sources / kind, kind)
    values, outputs = {}, {}

    def record(name, model):
        values[name] = {"layers": layer_digests(folder / name)}
        if model:
            values[name]["modules"], outputs[name] = module_digests(model), logits(model)

    program = Path(os.environ["NIBBLE_BUILD"], "nibble")
    for name in (*(f"quantize-{format}" for format in QUANTIZED), "quantize-int4.safetensors"):
        format = Path(name).stem.partition("-")[2]
        words = program, "quantize", sources / "llama", folder / name, "--format", format
        subprocess.run(words, check=True)
        record(name, (folder / name).is_dir() and nibble.from_pretrained(folder / name))
    for kind, weights in SAVED:
        name = f"save_pretrained-{kind}-{weights}"
        model = nibble.from_pretrained(sources / kind, weights=weights)
        model.save_pretrained(folder / name)
        record(name, model)

    made = modules(seed=1)
    torch.save(made, folder / "modules.pt")
    torch.save(made.state_dict(), folder / "state_dict.pt")
    values["modules"] = module_digests(made)
    outputs |= {name: output(module) for name, module in made.items()}
    save_file(outputs, folder / "outputs.safetensors")
    (folder / "values.json").write_text(json.dumps(values, indent=0) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
