"""Which layers of a model are quantised, and how: the choices that `nibble quantize` makes too."""

from collections.abc import Sequence
from ctypes import c_int64

from .abi_io import lib


def quantizes(name: str) -> bool:
    """False for an embedding, an output head, a router, a layer inside one, or an FP32 one."""
    return bool(lib.nib_recipe_quantizes(name.encode()))


def fused_with(name: str) -> list[str]:
    """The layers that share an NVFP4 tensor scale with this one, itself included."""
    parent, dot, word = name.rpartition(".")
    family = lib.nib_recipe_fused(name.encode()) or word.encode()
    return [parent + dot + sibling for sibling in family.decode().split(" ")]


def tensor_scale(largest: float) -> float:
    """NVFP4's, from the largest magnitude among the layers that share it."""
    return float(lib.nib_recipe_tensor_scale(largest))


def integer_group(widths: Sequence[int]) -> int:
    """The default group for a model whose quantised layers have these values of K."""
    return int(lib.nib_recipe_group((c_int64 * len(widths))(*widths), len(widths)))
