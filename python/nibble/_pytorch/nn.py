"""PyTorch modules over packed weights, which are constants."""

from .linear import Linear
from .moe import MoE

__all__ = ["Linear", "MoE"]
