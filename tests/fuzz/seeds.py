"""Writes FOLDER/{safetensors,config,gguf}/ and FOLDER/words.dict, from which the fuzzers start."""

import json
import re
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from gguf_files import SUPPORTED, expert_block, like_a_model, random_tensor, write
from producer_exports import extract, schemes
from writers import WRITERS, plain

SOURCES = Path(__file__).parents[2] / "src" / "io"


def listing(tensors):
    file = safetensors.torch.save({name: t.contiguous().clone() for name, t in tensors.items()})
    start = 8 + int.from_bytes(file[:8], "little")
    entries = sorted(json.loads(file[8:start]).items(), key=lambda item: item[1]["data_offsets"])
    lines = (" ".join(map(str, [name, e["dtype"], *e["shape"]])) for name, e in entries)
    return file, "\n".join(lines).encode() + b"\n\n" + file[start:][:4096]


def safetensors_models():
    """Tensors and their settings."""
    for writer in WRITERS.values():
        stored = writer(8, 64)
        yield stored.named("a") | {"a.bias": torch.ones(8)}, stored.settings
        yield writer(8, 256).named("a"), stored.settings
        tensors = plain(2, 64).named("m.gate")
        for expert in range(2):
            for part in ("gate_proj", "up_proj"):
                tensors |= stored.named(f"m.experts.{expert}.{part}")
        yield tensors, stored.settings
    yield plain(4, 12).named("h.c_attn"), None
    gpt_oss = {}
    for name, n in (("gate_up_proj", 64), ("down_proj", 32)):
        gpt_oss[f"m.experts.{name}_blocks"] = torch.ones(2, n, 1, 16, dtype=torch.uint8)
        gpt_oss[f"m.experts.{name}_scales"] = torch.ones(2, n, 1, dtype=torch.uint8)
        gpt_oss[f"m.experts.{name}_bias"] = torch.ones(2, n)
    yield gpt_oss, {"quant_method": "mxfp4"}


def producers_models(scratch):
    """The real tools' settings and layers."""
    for tool, scheme in schemes():
        export = extract(tool, scheme, scratch / tool)
        tensors = safetensors.torch.load_file(export / "model.safetensors")
        short = {name.replace("model.layers.0.self_attn.", ""): t for name, t in tensors.items()}
        yield short, json.loads((export / "config.json").read_text())["quantization_config"]


def seeds(scratch):
    for tensors, settings in [*safetensors_models(), *producers_models(scratch)]:
        file, listed = listing(tensors)
        yield "safetensors", file
        yield "safetensors", b"\n" + listed
        index = {"weight_map": dict.fromkeys(tensors, "a.safetensors")}
        for choice, text in ((0, {"quantization_config": settings}), (2, settings), (4, index)):
            yield "config", bytes([choice]) + json.dumps(text).encode() + b"\1" + listed

    models = [{"a.weight": random_tensor(name, 2, 256)} for name in [*SUPPORTED, "Q8_K"]]
    models += [expert_block("MXFP4", "Q4_0", 2, 32, 32, fused) for fused in (False, True)]
    models += [expert_block("NVFP4", "NVFP4", 2, 64, 64)]
    for tensors in models:
        for options in (
            {},
            {"describe": like_a_model},
            {"split_max_tensors": -(-len(tensors) // 2)},
        ):
            parts = write(scratch / "a.gguf", tensors, **options)
            yield "gguf", b"<part>".join(part.read_bytes() for part in parts)


def main(folder):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        for number, (target, content) in enumerate(seeds(Path(scratch))):
            (folder / target).mkdir(parents=True, exist_ok=True)
            (folder / target / f"seed-{number}").write_bytes(content)
    text = "".join(path.read_text() for path in SOURCES.glob("*.[ch]"))
    words = re.findall(r"[\w.:-]{2,60}", " ".join(re.findall(r'"[^"%\n]*"', text)))
    (folder / "words.dict").write_text("\n".join(f'"{word}"' for word in sorted(set(words))))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
