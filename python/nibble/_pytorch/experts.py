"""A transformers block of experts: how it is laid out, and whether nibble.nn.MoE computes the same.

The blocks are known by their attributes, so that transformers need not be imported.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._binding.library import Error
from .._binding.op import prepare
from .._binding.planning import Options
from .._binding.weights import pack

_GATED = "swiglu", "swiglu_clamped", "geglu", "geglu_tanh"
_UNGATED = "relu2", "silu", "gelu", "gelu_tanh"
_TOP_K_KEYS = "top_k", "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"


@dataclass(frozen=True)
class Layout:
    """`halves` is None without a gate. Experts that are not `routed` each get every token."""

    count: int
    halves: str | None
    is_transposed: bool
    has_bias: bool
    routed: bool = True

    @property
    def stacks(self) -> tuple[str, str]:
        return "gate_up_proj" if self.halves else "up_proj", "down_proj"

    @property
    def parameters(self) -> list[str]:
        suffixes = ("", "_bias") if self.has_bias else ("",)
        return [stack + suffix for stack in self.stacks for suffix in suffixes]


def layout_of(module: Any) -> Layout | None:
    """None for any other module, and for experts that are already packed."""
    if not isinstance(down := getattr(module, "down_proj", None), Tensor):
        return None
    if type(module).__name__ == "Llama4TextExperts":
        return Layout(len(down), "split", is_transposed=True, has_bias=False, routed=False)
    if not hasattr(module, "is_concatenated"):
        return None
    halves = "split" if module.is_concatenated else "interleaved"
    gated = getattr(module, "has_gate", True)
    return Layout(len(down), halves if gated else None, module.is_transposed, module.has_bias)


def _activated(experts: Any, gate: Tensor | None, up: Tensor) -> Tensor:
    """By the model's own code."""
    if gate is None:
        y: Tensor = experts.act_fn(up)
    elif not hasattr(experts, "_apply_gate"):
        y = experts.act_fn(gate) * up
    elif experts.is_concatenated:
        y = experts._apply_gate(torch.cat([gate, up], -1))
    else:
        y = experts._apply_gate(torch.stack([gate, up], -1).flatten(-2))
    return y


# ---- Fused ----


def _constants(experts: torch.nn.Module, word: str) -> list[float]:
    """Zero, which is the activation's default, and then those such as `swiglu_limit`."""
    attributes = (item for module in experts.modules() for item in vars(module).items())
    return [0] + [value for key, value in attributes if word in key and type(value) in (int, float)]


def _candidates(experts: torch.nn.Module, gated: bool) -> Iterator[Options]:
    constants = _constants(experts, "limit"), _constants(experts, "alpha")
    for limit, alpha, name in itertools.product(*constants, _GATED if gated else _UNGATED):
        options = Options(activation=name)
        if limit:
            options["activation_limit"] = limit
        if alpha:
            options["activation_alpha"] = alpha
        yield options


@torch.no_grad()
def activation_of(experts: torch.nn.Module, layout: Layout) -> Options | None:
    """The options under which Nibble's CPU kernel gives what the model's activation does, if any.

    Every pair of gate and up is tried from 1/16 to 2^40, in both signs, so any clamp shows.
    """
    exponents = torch.tensor([half / 2 for half in range(-8, 12)] + [8, 12, 16, 40], device="cpu")
    points = torch.cat([2**exponents, -(2**exponents)]).bfloat16()
    x = torch.cartesian_prod(points, points) if layout.halves else points[:, None]
    # On a GPU, transformers may have given the activation a kernel that runs only there.
    stack = experts.get_parameter("down_proj")
    given = x.to("cpu" if stack.is_meta else stack.device, torch.float32)
    gate, up = given.T.contiguous()[..., None] if layout.halves else (None, given)
    want = _activated(experts, gate, up).cpu()
    # Where the curve is near zero, the error is measured against its value at one.
    at_one = 1 if gate is None else _activated(experts, torch.ones_like(gate), up).abs().cpu()
    identity = torch.eye(x.shape[1], dtype=x.dtype, device="cpu")
    weights = pack(identity, halves=layout.halves and "split")
    for options in _candidates(experts, gate is not None):
        try:
            got = prepare(weights, torch.float32, **options | Options(cpu_threads=1))(x)
        except Error:  # this activation has no such constant
            continue
        if ((got - want).abs() <= 1e-5 * (want.abs() + at_one)).all():
            return options
    return None


def top_k_of(experts: torch.nn.Module, block: torch.nn.Module) -> int | None:
    """From the block, its router or the config."""
    holders = block, *block.children(), getattr(experts, "config", None)
    values = (getattr(holder, key, None) for holder in holders for key in _TOP_K_KEYS)
    return next((value for value in values if isinstance(value, int)), None)


def obstacle_to_fusing(experts: torch.nn.Module, layout: Layout) -> str:
    """Other than the activation. Empty if there is none."""
    if not layout.routed:
        return "the model gives every token to every expert"
    if getattr(experts, "has_post_expert_norm", False):
        return "a norm follows each expert"
    if others := experts.state_dict().keys() - set(layout.parameters):
        return f"they also have {min(others)}"
    return ""


# ---- One by one ----


def install_apart(experts: Any, layout: Layout, layers: Sequence[torch.nn.ModuleDict]) -> None:
    """Puts each expert's packed layers in place of the stacks, named as checkpoints name them."""
    for name in layout.parameters:
        delattr(experts, name)
    for index, expert in enumerate(layers):
        experts.add_module(str(index), expert)
    forward = _routed if layout.routed else _unrouted
    # accelerate keeps the forward that its hook wraps under this name.
    name = "_old_forward" if hasattr(experts, "_old_forward") else "forward"
    setattr(experts, name, functools.partial(forward, experts, layout.count))


def _one_expert(experts: Any, index: int, x: Tensor) -> Tensor:
    expert = experts.get_submodule(str(index))
    gate = expert.gate_proj(x) if "gate_proj" in expert else None
    y: Tensor = expert.down_proj(_activated(experts, gate, expert.up_proj(x)).to(x.dtype))
    return y


def _routed(experts: Any, count: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    total = torch.zeros_like(x, dtype=torch.float32)
    for index in ids[ids < count].unique().tolist():
        tokens, slots = torch.where(ids == index)
        y = _one_expert(experts, index, x[tokens])
        if getattr(experts, "has_post_expert_norm", False):
            y = experts._apply_post_expert_norm(y, torch.full_like(tokens, index))
        total.index_add_(0, tokens, y.float() * weights[tokens, slots, None])
    return total.to(x.dtype)


def _unrouted(experts: Any, count: int, x: Tensor) -> Tensor:
    """x is every token for the first expert, then for the second, and so on."""
    inputs = x.view(count, -1, x.shape[-1])
    return torch.cat([_one_expert(experts, index, own) for index, own in enumerate(inputs)])
