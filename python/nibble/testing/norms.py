"""Mixing, normalisation and Sinkhorn's iteration in float64 PyTorch, and random inputs for them."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import Norm, Normed
from .._binding.norm import Affine
from .reference import Expected
from .samples import Sampler

STEP = 2**-21  # a few FP32 roundings


def sinkhorn(logits: Tensor, iterations: int = 20, epsilon: float = 1e-6) -> Tensor:
    """`logits` is [..., source, destination]."""
    c = logits.double().softmax(-1) + epsilon
    c = c / (c.sum(-2, keepdim=True) + epsilon)
    for _ in range(iterations - 1):
        c = c / (c.sum(-1, keepdim=True) + epsilon)
        c = c / (c.sum(-2, keepdim=True) + epsilon)
    return c


def hadamard(size: int) -> Tensor:
    """Sylvester's, scaled to be orthogonal."""
    signs = [[(-1) ** (row & col).bit_count() for col in range(size)] for row in range(size)]
    return torch.tensor(signs, dtype=torch.float64).mul(size**-0.5)


def _repeated(values: Tensor, like: Tensor) -> Tensor:
    """Along each bank of `like`, which is [..., tokens, streams, columns]."""
    index = torch.arange(like.shape[-3:].numel(), device=like.device) % values.numel()
    return values.double().flatten()[index].view(like.shape[-3:])


def _through(affine: Affine | None, values: Tensor) -> Tensor:
    return values if affine is None else affine[0] * values + affine[1]


def _check(want: Expected, got: Tensor, context: str) -> None:
    __tracebackhide__ = True
    rows = (array.reshape(-1, got.shape[-1]) for array in (want.values, want.slack))
    Expected(*rows).check(got.flatten(0, -2), context)


@dataclass(frozen=True)
class NormCase:
    """Norm's arguments, for a residual that has an axis of streams."""

    width: int
    dtype: torch.dtype = torch.float32
    mixing: str | None = None
    streams: int = 1
    x_dtype: torch.dtype | None = None
    gate: str | None = None
    gate_in: Affine | None = None
    gate_out: Affine | None = None
    group: int = 0
    epsilon: float = 1e-6
    weight: Tensor | None = dataclasses.field(default=None, repr=False)
    scale: Affine | None = None

    def norm(self, device: torch.device | str, **more: Any) -> Norm:
        return Norm(device=device, **vars(self), **more)

    def inputs(self, sample: Sampler, *leading: int) -> dict[str, Tensor]:
        """A call's arrays, with `leading` before the streams."""
        streams, other = self.streams, self.x_dtype or self.dtype

        def floats(dtype: torch.dtype, *shape: int) -> Tensor:
            rows = torch.Size(shape).numel()
            return sample.floats(rows, self.width, dtype).view(*shape, self.width)

        arrays = {"residual": floats(self.dtype, *leading, streams)}
        if self.mixing in ("add", "post", "post_combined"):
            arrays["x"] = floats(other, *leading)
        if self.mixing == "pre_elementwise":
            arrays["gates"] = floats(other, *leading, streams)
        elif self.mixing not in (None, "add"):
            arrays["gates"] = sample.normal(*leading, streams)
            if self.gate:
                arrays |= {"gate_scales": sample.scales(1), "gate_biases": sample.normal(streams)}
        if self.mixing == "post_combined":
            arrays["combination"] = sample.scales(*leading, streams, streams) / streams
        return arrays

    def _gates(self, arrays: dict[str, Tensor]) -> Expected:
        u = arrays["gates"].double()
        u = u if self.mixing == "pre_elementwise" else u[..., None]
        if not self.gate:
            return Expected(u, 0 * u)
        z = _through(self.gate_in, u)
        if "gate_scales" in arrays:
            z = z * _repeated(arrays["gate_scales"], u)
        size = z.abs()
        if "gate_biases" in arrays:
            z = z + _repeated(arrays["gate_biases"], u)
        gates = _through(self.gate_out, z.sigmoid() * (z if self.gate == "silu" else 1))
        steepness = abs(self.gate_out[0]) if self.gate_out else 1
        return Expected(gates, STEP * (gates.abs() + steepness * (1 + size + z.abs())))

    def mixed(self, arrays: dict[str, Tensor]) -> Expected:
        """[..., tokens, streams, width], with one stream after a pre step."""
        r = arrays["residual"].double()
        if self.mixing is None:
            return Expected(r, 0 * r)
        one = r.new_ones(())
        gates = self._gates(arrays) if "gates" in arrays else Expected(one, 0 * one)
        gate_slack = gates.slack + STEP * self.streams * gates.values.abs()
        if self.mixing.startswith("pre"):
            terms = gates.values * r, gate_slack * r.abs()
            return Expected(*(term.sum(-2, keepdim=True) for term in terms))
        x, size = arrays["x"].double()[..., None, :], r.abs()
        if self.mixing == "post_combined":
            by_destination = arrays["combination"].double().mT
            r, size = by_destination @ r, by_destination.abs() @ size
        return Expected(r + gates.values * x, STEP * self.streams * size + gate_slack * x.abs())

    def normalised(self, mixed: Tensor) -> Expected:
        """Of V as it was rounded, with its axis of streams."""
        groups = mixed.double().reshape(-1, self.group or self.width)
        values = groups * (groups.square().mean(1, keepdim=True) + self.epsilon).rsqrt()
        values = values.view(mixed.shape)
        if self.weight is not None:
            values = values * _repeated(self.weight, values)
        slack = 4 * STEP * values.abs() * (abs(self.scale[0]) if self.scale else 1)
        return Expected(_through(self.scale, values), slack)

    def check(self, arrays: dict[str, Tensor], results: Normed) -> Expected:
        """Checks the float outputs, which include `mixed`. Returns the normalised values."""
        __tracebackhide__ = True
        assert results.mixed is not None
        want = self.mixed(arrays)
        _check(want, results.mixed, f"{self}, mixed")
        want = self.normalised(results.mixed.reshape(want.values.shape))
        for name in ("f32", "bf16", "f16"):
            if (got := getattr(results, name)) is not None:
                _check(want, got, f"{self}, {name}")
        return want
