"""A whole mixture-of-experts layer.

A `gated` one is of GPT-OSS's kind, with biases, from logits. Any other is a plain SwiGLU layer,
from ids and weights.
"""

import functools
from typing import Any

import torch
from torch import Tensor

import nibble
from cases import GATE, HALVES, Layer
from nibble.testing.experts import Experts
from nibble.testing.samples import Sampler
from timing import Work

EXPERTS, TOP_K = 32, 4  # GPT-OSS-20B's

# What an H100 can sustain, for each microsecond.
LIMIT_BYTES, LIMIT_FLOPS_16_BIT, LIMIT_FLOPS_8_BIT = 3.1e6, 800e6, 1400e6


class MoeData:
    """Random weights and biases."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        sampler = Sampler(layer.device)
        gate_up, down = Experts.sample(sampler, layer.weights, layer.experts, layer.k, layer.n)
        options = nibble.Options(activation=GATE if layer.gated else "swiglu")
        halves = HALVES if layer.gated else "split"
        self.experts = Experts(gate_up, down, layer.acts, layer.top_k, halves, options)
        self.expert_bytes = 3 * sum(layer.weights.bytes(layer.n, layer.k))
        self.gate_up_bias = sampler.normal(layer.experts, 2 * layer.n).bfloat16()
        self.down_bias = sampler.normal(layer.experts, layer.k).bfloat16()
        self._copies: list[nibble.MoE] = []

    def copies(self, count: int, pdl: bool = False) -> list[nibble.MoE]:
        """Each has weights of its own."""
        self._copies += [self.experts.layer() for _ in range(count - len(self._copies))]
        if not pdl:
            return self._copies[:count]
        options = self.experts.options | nibble.Options(pdl=True)
        return [nibble.MoE(c.gate_up, c.down, c.top_k, **options) for c in self._copies[:count]]


moe_data_of = functools.lru_cache(maxsize=1)(MoeData)


def _on_other_experts(logits: Tensor, top_k: int) -> list[Tensor]:
    """The same routing, relabelled as often as it can be with no expert used twice."""
    experts = logits.shape[1]
    used = torch.zeros(experts, dtype=torch.int32, device=logits.device)
    used[logits.topk(top_k).indices] = 1
    count = int(used.sum())
    used_first = logits[:, used.argsort(descending=True)]
    return [used_first.roll(i * count, dims=1) for i in range(experts // count)]


class MoeBatch:
    """Random tokens. Calls rotate over `logits`, and then over layer copies.

    Routing is uniform. If `skewed`, the logits of the expert of rank r are lower by log(r) / 2.
    """

    def __init__(self, data: MoeData, tokens: int, skewed: bool = False) -> None:
        layer = data.layer
        sampler = Sampler(layer.device, seed=tokens)
        self.data = data
        self.x = sampler.floats(tokens, layer.k, torch.bfloat16)
        logits = sampler.normal(tokens, layer.experts)
        if skewed:
            logits -= (1 + sampler.normal(layer.experts).argsort()).log() / 2
        self.logits = _on_other_experts(logits, layer.top_k)
        self.ids = [logits.topk(layer.top_k).indices for logits in self.logits]
        self.copies = layer.copies(len(torch.cat(self.ids).unique()) * data.expert_bytes)
        self.calls = self.copies * len(self.logits)

    def limit(self) -> float:
        """Microseconds to read the active weights or to multiply, whichever is longer."""
        layer, ids = self.data.layer, self.ids[0]
        rate = LIMIT_FLOPS_16_BIT if layer.acts.bits == 16 else LIMIT_FLOPS_8_BIT
        reading = len(ids.unique()) * self.data.expert_bytes / LIMIT_BYTES
        return round(max(reading, 6 * ids.numel() * layer.n * layer.k / rate), 3)

    def _arguments(self, routing: int) -> dict[str, Any]:
        data, logits, ids = self.data, self.logits[routing], self.ids[routing]
        if data.layer.gated:
            return dict(logits=logits, gate_up_bias=data.gate_up_bias, down_bias=data.down_bias)
        return dict(ids=ids.int(), router_weights=logits.gather(1, ids).softmax(1))

    def work(self, pdl: bool = False) -> Work:
        data, x = self.data, self.x
        layers = data.copies(self.copies, pdl)
        y = torch.full_like(x, torch.nan)
        size = layers[0].workspace_size(len(x))
        workspace = torch.empty(size, dtype=torch.uint8, device=x.device)

        given = [self._arguments(routing) for routing in range(len(self.logits))]

        def call(i: int) -> None:
            copy, routing = divmod(i, len(given))
            layers[copy](x, out=y, workspace=workspace, **given[routing])

        def check() -> None:
            data.experts.expected(layers[-1], x, **given[-1]).check(y, self.plans())

        return Work(call, self.calls, check)

    def plans(self) -> str:
        return " + ".join(map(str, self.data.copies(1)[0].plans(len(self.x))))


moe_batch_of = functools.lru_cache(maxsize=1)(MoeBatch)
