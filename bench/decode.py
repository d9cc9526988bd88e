"""Greedy decoding of a random model of GPT-OSS-20B's architecture and size, under a CUDA graph.

It runs transformers' model with its experts packed, and with the same values in BF16.
"""

import argparse
import gc
import json
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

import _checkout  # noqa: F401
import nibble
from nibble.testing.reference import decode
from nibble.testing.samples import Sampler

SIZES = {
    "20b": {"num_hidden_layers": 24, "num_local_experts": 32},  # the config's defaults are 120B's
    "tiny": {
        **{"num_hidden_layers": 2, "num_local_experts": 8, "vocab_size": 96, "sliding_window": 4},
        **{"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8},
    },
}
# transformers' implementations that a graph can capture, then Nibble's activation formats.
VARIANTS = ["grouped_mm", "batched_mm", "bf16", "mxfp8"]
# The most by which a row of the first block's experts may differ from FP32, as a share of its RMS.
LIMITS = {"mxfp8": 0.1}


def _is_packed(variant: str) -> bool:
    return not variant.endswith("_mm")


def build(size: str, variant: str, device: str, batch: int) -> Any:
    """Each block has its own copy of one set of experts, in another order."""
    config = transformers.GptOssConfig(**SIZES[size])  # type: ignore[arg-type]
    factory: Any = transformers.AutoModelForCausalLM
    implementation = "eager" if _is_packed(variant) else variant
    with torch.device("meta"):
        model = factory.from_config(
            config, dtype=torch.bfloat16, experts_implementation=implementation
        )
    model.requires_grad_(False).eval()
    count, hidden, width = config.num_local_experts, config.hidden_size, config.intermediate_size
    sample, shapes = Sampler(device), ((2 * width, hidden), (hidden, width))
    gate_up, down = ([sample.weights("mxfp4", n, k) for _ in range(count)] for n, k in shapes)
    biases = [sample.normal(count, n).bfloat16() / 8 for n, _ in shapes]
    blocks = [layer.mlp for layer in model.model.layers]
    originals, stacks = [block.experts for block in blocks], []
    for block in blocks:
        del block.experts
    for name, parameter in model.to_empty(device=device).named_parameters():
        parameter.fill_(1) if "norm" in name else parameter.normal_(
            0, 0.02, generator=sample.generator
        )
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)

    if not _is_packed(variant):
        stacks = [torch.stack([decode(m).T.bfloat16() for m in part]) for part in (gate_up, down)]
    for turn, (block, experts) in enumerate(zip(blocks, originals, strict=True)):
        order = [(expert + turn) % count for expert in range(count)]
        if _is_packed(variant):
            block.experts = nibble.nn.MoE(
                nibble.pack([gate_up[e] for e in order], variant, halves="interleaved"),
                nibble.pack([down[e] for e in order], variant),
                config.num_experts_per_tok,
                gate_up_bias=biases[0][order],
                down_bias=biases[1][order],
                activation="swiglu_clamped",
                max_m=batch,
            )
            continue
        names = "gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"
        values = {name: value[order] for name, value in zip(names, stacks + biases, strict=True)}
        experts.load_state_dict(values, assign=True)
        block.experts = experts

    x = sample.normal(1, hidden).bfloat16()
    _, weights, ids = blocks[0].router(x)
    want = torch.zeros_like(x, dtype=torch.float64)
    for expert, weight in zip(ids[0].tolist(), weights[0].tolist(), strict=True):
        both = x.double() @ decode(gate_up[expert]).T + biases[0][expert]
        want += weight * (
            originals[0]._apply_gate(both) @ decode(down[expert]).T + biases[1][expert]
        )
    error = (blocks[0].experts(x, ids, weights) - want).norm() / want.norm()
    assert error < LIMITS.get(variant, 0.02), f"{variant}: the experts are off by {error:.3f}"
    return model


class Decoder:
    """A step reads its position and token from the device, so that one graph serves every step."""

    def __init__(self, model: Any, batch: int, length: int) -> None:
        config, device = model.config, model.device
        self.model, self.window = model, config.sliding_window
        self.tokens = torch.zeros(batch, length + 1, dtype=torch.long, device=device)
        self.tokens[:, 0] = torch.arange(batch)
        self.position = torch.zeros(1, dtype=torch.long, device=device)
        self.places = torch.arange(length, device=device)
        shape = 2, batch, config.num_key_value_heads, length, config.head_dim
        self.caches = [
            torch.zeros(shape, dtype=model.dtype, device=device) for _ in model.model.layers
        ]

    def update(
        self, key: Tensor, value: Tensor, layer: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        """As transformers calls its caches."""
        keys, values = self.caches[layer]
        return keys.index_copy_(2, self.position, key), values.index_copy_(2, self.position, value)

    def step(self) -> None:
        age = (self.position - self.places).view(1, 1, 1, -1)
        seen = {"full_attention": age >= 0, "sliding_attention": (age >= 0) & (age < self.window)}
        logits = self.model(
            self.tokens.index_select(1, self.position),
            attention_mask={kind: mask.to(self.model.dtype).log() for kind, mask in seen.items()},
            position_ids=self.position[None],
            past_key_values=self,
        ).logits
        self.position += 1
        self.tokens.index_copy_(1, self.position, logits.argmax(-1))

    def run(self, step: Callable[[], None], steps: int) -> Tensor:
        for state in (self.position, self.tokens[:, 1:], *self.caches):
            state.zero_()
        for _ in range(steps):
            step()
        return self.tokens[:, : steps + 1].to("cpu", copy=True)


@torch.no_grad()
def measure(size: str, variant: str, device: str, batch: int, tokens: int) -> dict[str, Any]:
    decoder = Decoder(build(size, variant, device, batch), batch, tokens)
    name = f"mxfp4 x {variant}" if _is_packed(variant) else f"BF16, {variant}"
    row: dict[str, Any] = {"experts": name, "batch": batch, "tokens": tokens, "device": device}
    step, eager = decoder.step, decoder.run(decoder.step, min(tokens, 4))
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            decoder.step()
        step = graph.replay
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        decoded = decoder.run(step, tokens)
        seconds.append(time.perf_counter() - started)
        assert torch.equal(decoded[:, : eager.shape[1]], eager), (
            f"{name}: replay differs from eager"
        )
    row["tokens_per_second"] = round(batch * tokens / sorted(seconds)[1], 1)
    if device == "cuda":
        row["device"] = torch.cuda.get_device_name()
        row["peak_gb"] = round(torch.cuda.max_memory_allocated() / 1e9, 2)
    return row


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="20b")
    parser.add_argument("--variants", nargs="+", default=VARIANTS[::-1])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=256)
    given = parser.parse_args(words)
    for variant in given.variants:
        row = measure(given.size, variant, given.device, given.batch, given.tokens)
        print(json.dumps(row), flush=True)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
