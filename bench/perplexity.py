"""A model's perplexity on a text, in PyTorch's BF16 and in each pair of formats."""

import argparse
import hashlib
import math
from pathlib import Path
from typing import Any

import torch
import transformers

import _checkout  # noqa: F401
import nibble

GGUF_TYPES = ["q8_0", "q5_0", "q4_0"]  # those that the gguf package can write
PAIRS = [
    *(f"{weights}.bf16" for weights in ("int8", "fp8", "mxfp8", "nvfp4", "mxfp4")),
    *(f"{weights}.bf16" for weights in ("int4_g32", "int3_g32", "int2_g32")),
    *("f16.f16", "int8.int8", "fp8.fp8", "mxfp8.mxfp8", "mxfp4.mxfp8", "mxfp4.q8_1"),
    *("nvfp4.nvfp4", "mxfp4.mxfp4", "int4_g32.int8", "int4_g32.int4"),
    *(f"{weights}.q8_1" for weights in GGUF_TYPES),
]


def load(name: str, device: str, weights: str, acts: str, scale_search: bool) -> Any:
    if weights not in GGUF_TYPES:
        scale_search &= weights not in ("int8", "fp8", "f16", "bf16")  # which have no block scales
        return nibble.from_pretrained(
            name, device, weights=weights, acts=acts, scale_search=scale_search
        )
    import gguf

    model, kind = nibble.from_pretrained(name, device), gguf.GGMLQuantizationType[weights.upper()]
    for key, layer in list(model.named_modules()):
        if type(layer) is torch.nn.Linear and layer is not model.get_output_embeddings():
            blocks = torch.from_numpy(gguf.quantize(layer.weight.float().cpu().numpy(), kind))
            packed = nibble.pack(nibble.Matrix(nibble.Encoding(weights), blocks.to(device)), acts)
            model.set_submodule(key, nibble.nn.Linear(packed, layer.bias, dtype=model.dtype))
    return model


@torch.inference_mode()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    """Every token but the first of each window is predicted."""
    losses = [model(ids, labels=ids).loss.item() for ids in windows.to(model.device).split(1)]
    return math.exp(sum(losses) / len(losses))


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an unquantised model's folder, or its name on the hub")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--pairs", nargs="+", default=PAIRS, metavar="WEIGHTS.ACTS")
    parser.add_argument("--scale-search", action="store_true", help="for the weights' block scales")
    parser.add_argument("--windows", type=int, default=4, help="from the start of the text")
    parser.add_argument("--context", type=int, default=512, help="tokens in a window")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args(words)

    text, count = arguments.text.read_text("utf-8-sig"), arguments.windows * arguments.context
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer(text, truncation=True, max_length=count, return_tensors="pt").input_ids
    if ids.numel() < count:
        parser.error(f"{arguments.text} has {ids.numel()} tokens; the windows need {count}")
    windows = ids.view(arguments.windows, -1)
    print(f"{count} tokens of a text with SHA-256 {hashlib.sha256(text.encode()).hexdigest()}")

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype="bfloat16"
    )
    print(f"PyTorch bf16 {perplexity(model.to(arguments.device), windows):.2f}", flush=True)
    for pair in arguments.pairs:
        weights, _, acts = pair.partition(".")
        del model
        model = load(
            arguments.model, arguments.device, weights, acts or "bf16", arguments.scale_search
        )
        print(f"{pair} {perplexity(model, windows):.2f}", flush=True)


if __name__ == "__main__":
    main()
