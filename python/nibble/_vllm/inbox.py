"""Where vLLM's loaders leave a layer's tensors until all of them have come.

A loader looks for a parameter with the tensor's name, and calls its `weight_loader`. Here that
parameter is only a receipt, with one element for each delivery that it awaits. A reload takes a
layer as complete once as many elements have been written as its parameters have, and it calls each
loader twice: first on the meta device, only to count.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from .._binding.library import Error, Status

Item = TypeVar("Item")


def add_receipt(
    layer: torch.nn.Module, name: str, deliveries: int, loader: Callable[..., Any], **traits: Any
) -> None:
    receipt = torch.nn.Parameter(torch.zeros(deliveries), requires_grad=False)
    vars(receipt).update(traits, weight_loader=loader)
    layer.register_parameter(name, receipt)


def sign(receipt: Tensor, deliveries: int = 1) -> bool:
    """False if this call only counts."""
    if receipt.is_meta:
        receipt.data[:deliveries].copy_(torch.empty(deliveries, device="meta"))
    return not receipt.is_meta


def owned(tensor: Tensor) -> Tensor:
    """A file's tensor lasts, but a trainer that sends weights may reuse its GPU buffer."""
    return tensor.detach() if tensor.is_cpu else tensor.detach().clone()


class Inbox(Generic[Item]):
    """Gathers the tensors of each stored layer, under a key such as vLLM's shard id."""

    def __init__(self, suffixes: Iterable[str]) -> None:
        self.suffixes = list(suffixes)
        self._waiting: dict[Hashable, dict[str, Item]] = defaultdict(dict)

    def add(self, key: Hashable, suffix: str, item: Item) -> dict[str, Item] | None:
        """Returns all of the key's items if this is the last."""
        self._waiting[key][suffix] = item
        return self._waiting.pop(key) if len(self._waiting[key]) == len(self.suffixes) else None

    def require_empty(self) -> None:
        waiting, self._waiting = self._waiting, defaultdict(dict)
        for tensors in waiting.values():
            missing = ", ".join(suffix for suffix in self.suffixes if suffix not in tensors)
            raise Error(
                f"vLLM's loader gave it {', '.join(tensors)}, but no {missing}", Status.FILE
            )
