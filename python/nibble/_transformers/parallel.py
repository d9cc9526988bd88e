"""Which share of a transformers model each rank holds."""

import math
import warnings
from collections.abc import Iterator

import torch

from .._binding.library import Error
from .._pytorch.packing import Packing, Share

_ATTENTION = "q_proj", "k_proj", "v_proj", "o_proj"
_MLP = "gate_proj", "up_proj", "down_proj"


def _deal(count: int, unit: int, rank: int, ranks: int) -> slice | None:
    """Whole units, as evenly as they go. None if a rank would have none."""
    units = -(-count // unit) if unit else 0
    if units < ranks:
        return None
    start, stop = (min(-(-units * r // ranks) * unit, count) for r in (rank, rank + 1))
    return slice(start, stop)


def _has_only(module: torch.nn.Module, layers: tuple[str, ...], others: set[str]) -> bool:
    allowed = others | {f"{layer}.{part}" for layer in layers for part in ("weight", "bias")}
    linear = all(type(getattr(module, layer, None)) is torch.nn.Linear for layer in layers)
    return linear and all(name in allowed for name, _ in module.named_parameters())


def _attention_items(module: torch.nn.Module) -> tuple[int, dict[str, int]] | None:
    head, group = getattr(module, "head_dim", 0), getattr(module, "num_key_value_groups", 0)
    sizes = {name: parameter.numel() for name, parameter in module.named_parameters()}
    per_head = {name for name in ("q_norm.weight", "k_norm.weight") if sizes.get(name) == head}
    # A module that keeps its number of heads does not take it from its tensors.
    if not head or not group or hasattr(module, "num_heads"):
        return None
    if not _has_only(module, _ATTENTION, {"sinks", *per_head}):
        return None
    if sizes["q_proj.weight"] != sizes["o_proj.weight"]:
        return None
    widths = dict(zip(_ATTENTION, (group * head, head, head, group * head), strict=True))
    count = len(module.get_parameter("k_proj.weight")) // head
    return count, widths | ({"sinks": group} if "sinks" in sizes else {})


def _items(
    packing: Packing, name: str, module: torch.nn.Module
) -> tuple[int, dict[str, int]] | None:
    """What a block is split into, key-value heads or columns, and their width in each part."""
    if (block := packing.blocks.get(name)) and block.fused:
        return block.sources.stacks[1].shape[2], dict.fromkeys(block.layout.stacks, 1)
    if hasattr(module, "up_proj") and _has_only(module, _MLP, set()):
        return len(module.get_parameter("up_proj.weight")), dict.fromkeys(_MLP, 1)
    return _attention_items(module) if hasattr(module, "q_proj") else None


def _tensor_shares(
    packing: Packing, name: str, module: torch.nn.Module, rank: int, ranks: int
) -> Iterator[tuple[str, Share]]:
    if not (items := _items(packing, name, module)):
        return
    count, widths = items
    if any(f"{name}.{part}" not in packing.matrices for part in widths if part != "sinks"):
        return
    summed = {part: part in ("o_proj", "down_proj") for part in widths}
    sizes = {part: packing.units(f"{name}.{part}")[summed[part]] for part in widths}
    unit = math.lcm(*(sizes[part] // math.gcd(sizes[part], widths[part]) for part in widths))
    if not (own := _deal(count, unit, rank, ranks)):
        reason = f"it has fewer than {ranks} parts" if unit else "its columns are in act-order"
        warnings.warn(f"{type(module).__name__} stays whole on every rank: {reason}", stacklevel=1)
    elif name in packing.blocks:
        yield name, Share(cols=own)
    else:
        for part, width in widths.items():
            cut = slice(own.start * width, own.stop * width)
            yield f"{name}.{part}", Share(cols=cut) if summed[part] else Share(rows=cut)


def plan_shares(packing: Packing, parallel: str, rank: int, ranks: int) -> dict[str, Share]:
    """By the name of a module or a parameter. Any other is whole on every rank."""
    shares: dict[str, Share] = {}
    for name, module in packing.model.named_modules():
        if parallel == "tensor":
            shares.update(_tensor_shares(packing, name, module, rank, ranks))
        elif (block := packing.blocks.get(name)) and block.fused:
            count = block.layout.count
            if not (own := _deal(count, 1, rank, ranks)):
                raise Error(f"{name} has {count} experts, which is fewer than the {ranks} ranks")
            shares[name] = Share(experts=own)
    if not shares:
        kind = type(packing.model).__name__
        raise Error(f"parallel is {parallel!r}, but {kind} has nothing to split so")
    return shares
