"""A whole mixture-of-experts layer of GPT-OSS's kind. A Layer's N is its expert width."""

import functools

import torch
from torch import Tensor

import nibble
from cases import GATE, HALVES, Layer
from nibble.testing.experts import Experts
from nibble.testing.samples import Sampler
from timing import Work

EXPERTS, TOP_K = 32, 4


class MoeData:
    """Random weights and biases."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        sampler = Sampler(layer.device)
        gate_up, down = Experts.sample(sampler, layer.weights, EXPERTS, layer.k, layer.n)
        options = nibble.Options(activation=GATE)
        self.experts = Experts(gate_up, down, layer.acts, TOP_K, HALVES, options)
        self.expert_bytes = 3 * sum(layer.weights.bytes(layer.n, layer.k))
        self.gate_up_bias = sampler.normal(EXPERTS, 2 * layer.n).bfloat16()
        self.down_bias = sampler.normal(EXPERTS, layer.k).bfloat16()
        self._copies: list[nibble.MoE] = []

    def copies(self, count: int, pdl: bool = False) -> list[nibble.MoE]:
        """Each has weights of its own."""
        self._copies += [self.experts.layer() for _ in range(count - len(self._copies))]
        if not pdl:
            return self._copies[:count]
        options = self.experts.options | nibble.Options(pdl=True)
        return [nibble.MoE(c.gate_up, c.down, TOP_K, **options) for c in self._copies[:count]]


moe_data_of = functools.lru_cache(maxsize=1)(MoeData)


def _on_other_experts(logits: Tensor) -> list[Tensor]:
    """The same routing, relabelled as often as it can be with no expert used twice."""
    used = torch.zeros(EXPERTS, dtype=torch.int32, device=logits.device)
    used[logits.topk(TOP_K).indices] = 1
    count = int(used.sum())
    used_first = logits[:, used.argsort(descending=True)]
    return [used_first.roll(i * count, dims=1) for i in range(EXPERTS // count)]


class MoeBatch:
    """Random tokens, routed uniformly. Calls rotate over `logits`, and then over layer copies."""

    def __init__(self, data: MoeData, tokens: int) -> None:
        layer = data.layer
        sampler = Sampler(layer.device, seed=tokens)
        self.data = data
        self.x = sampler.floats(tokens, layer.k, torch.bfloat16)
        self.logits = _on_other_experts(sampler.normal(tokens, EXPERTS))
        self.ids = [logits.topk(TOP_K).indices for logits in self.logits]
        self.copies = layer.copies(len(torch.cat(self.ids).unique()) * data.expert_bytes)
        self.calls = self.copies * len(self.logits)

    def work(self, pdl: bool = False) -> Work:
        data, x = self.data, self.x
        layers = data.copies(self.copies, pdl)
        y = torch.full_like(x, torch.nan)
        size = layers[0].workspace_size(len(x))
        workspace = torch.empty(size, dtype=torch.uint8, device=x.device)

        def call(i: int) -> None:
            copy, routing = divmod(i, len(self.logits))
            layers[copy](
                x,
                logits=self.logits[routing],
                gate_up_bias=data.gate_up_bias,
                down_bias=data.down_bias,
                out=y,
                workspace=workspace,
            )

        def check() -> None:
            biases = {"gate_up_bias": data.gate_up_bias, "down_bias": data.down_bias}
            want = data.experts.expected(layers[-1], x, logits=self.logits[-1], **biases)
            want.check(y, self.plans())

        return Work(call, self.calls, check)

    def plans(self) -> str:
        return " + ".join(map(str, self.data.copies(1)[0].plans(len(self.x))))


moe_batch_of = functools.lru_cache(maxsize=1)(MoeBatch)
