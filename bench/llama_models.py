"""llama.cpp's programs, and models with random weights in llama-quantize's mixes."""

import dataclasses
import functools
import math
import os
import subprocess
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from nibble.testing.samples import Sampler

ROOT = Path(__file__).resolve().parents[1]
SOURCE = ROOT / os.environ.get("LLAMA_CPP", "build/llama.cpp")
PROGRAMS = ROOT / os.environ.get("LLAMA_BUILD", SOURCE / "build") / "bin"
PLUGIN = ROOT / "build" / "libnibble-llama.so"
Type = gguf.GGMLQuantizationType


def environment(plugin: bool) -> dict[str, str]:
    switches = ("LD_PRELOAD", "GGML_BACKEND_PATH")
    plain = {name: value for name, value in os.environ.items() if name not in switches}
    return plain | ({"LD_PRELOAD": str(PLUGIN)} if plugin else {})


def run(
    program: str | Path, *words: object, plugin: bool = False
) -> subprocess.CompletedProcess[str]:
    command = [str(PROGRAMS / program), *map(str, words)]
    done = subprocess.run(
        command, env=environment(plugin), capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise RuntimeError(f"{program} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    if plugin and ": loaded into ggml" not in done.stderr:
        raise RuntimeError(f"the plug-in did not load: {done.stderr[:500]}")
    return done


@dataclasses.dataclass(frozen=True)
class Shape:
    """Of a Llama, with four heads of 64 to each key head, and a quarter of any experts in use."""

    layers: int
    hidden: int
    width: int
    vocabulary: int
    experts: int = 0

    def tensors(self) -> dict[str, tuple[int, ...]]:
        hidden, experts = self.hidden, (self.experts,) if self.experts else ()
        suffix = "_exps" if experts else ""
        layer = {
            **dict.fromkeys(("attn_norm", "ffn_norm"), (hidden,)),
            **dict.fromkeys(("attn_q", "attn_output"), (hidden, hidden)),
            **dict.fromkeys(("attn_k", "attn_v"), (hidden // 4, hidden)),
            **{f"ffn_{name}{suffix}": (*experts, self.width, hidden) for name in ("gate", "up")},
            f"ffn_down{suffix}": (*experts, hidden, self.width),
            **({"ffn_gate_inp": (self.experts, hidden)} if experts else {}),
        }
        tensors = {
            **dict.fromkeys(("token_embd", "output"), (self.vocabulary, hidden)),
            "output_norm": (hidden,),
            **{f"blk.{i}.{name}": size for i in range(self.layers) for name, size in layer.items()},
        }
        return {f"{name}.weight": size for name, size in tensors.items()}

    def writer(self, path: Path) -> Any:
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_block_count(self.layers)
        writer.add_context_length(4096)
        writer.add_embedding_length(self.hidden)
        writer.add_feed_forward_length(self.width)
        writer.add_head_count(self.hidden // 64)
        writer.add_head_count_kv(self.hidden // 256)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_vocab_size(self.vocabulary)
        writer.add_tokenizer_model("none")
        if self.experts:
            writer.add_expert_count(self.experts)
            writer.add_expert_used_count(self.experts // 4)
        return writer


def save(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _random_tensor(kind: Type, size: tuple[int, ...]) -> Any:
    """Sums of products stay near 1."""
    sample, rows, cols = Sampler("cpu", seed=math.prod(size)), math.prod(size[:-1]), size[-1]
    if kind == Type.F32:
        return (sample.normal(*size) / cols**0.5 if size[1:] else torch.ones(size)).numpy()
    if kind == Type.MXFP4:
        data = sample.integers(0, 256, rows, cols // 32, 17, dtype=torch.uint8)
        data[..., 0] = 125 - round(math.log2(cols) / 2)
    else:
        data = sample.weights(kind.name.lower(), rows, cols).data
    return data.view(*size[:-1], -1).numpy()


def write_random(path: Path, shape: Shape, types: dict[str, Type]) -> None:
    """A tensor that is not in `types` is F32."""
    writer, tensor_of = shape.writer(path), functools.cache(_random_tensor)
    for name, size in shape.tensors().items():
        kind = types.get(name, Type.F32)
        writer.add_tensor(name, tensor_of(kind, size), raw_dtype=kind)
    save(writer)


def _write_even_importances(path: Path, shape: Shape) -> None:
    """The smallest mixes need some."""
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name, size in shape.tensors().items():
        if len(size) > 1:
            count = math.prod(size[:-2])
            writer.add_tensor(f"{name}.in_sum2", np.ones((count, size[-1]), np.float32))
            writer.add_tensor(f"{name}.counts", np.ones((count, 1), np.float32))
    save(writer)


def write_quantised(path: Path, shape: Shape, mix: str) -> None:
    """Through llama-quantize, which is slow for a large shape."""
    original, importances = path.with_suffix(".f32"), path.with_suffix(".imatrix")
    write_random(original, shape, {})
    _write_even_importances(importances, shape)
    run("llama-quantize", "--imatrix", importances, original, path, mix, 1)
    original.unlink()
    importances.unlink()


def write_in_mix(path: Path, shape: Shape, mix: str) -> None:
    """Random blocks, of the types that llama-quantize gives a narrow model of the same depth."""
    write_quantised(path, dataclasses.replace(shape, hidden=256, width=256, vocabulary=32), mix)
    types = {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors}
    write_random(path, shape, types)
