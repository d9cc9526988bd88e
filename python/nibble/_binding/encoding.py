"""How a matrix is quantised."""

import ctypes
import functools
import re
from dataclasses import dataclass

from . import abi
from .library import check, lib

_NAME = re.compile(r"(fp8|int\d)(?:_g(?:(\d+)x)?(\d+))?(?:_(\w+)scales)?(_zeros)?(_ordered)?")


@dataclass(frozen=True)
class Encoding:
    """A format and, for FP8 and the integers, its block scales. A name stands for one."""

    format: str
    group: int = 0
    group_rows: int = 1
    scale_type: str = "f32"
    zero_points: bool = False
    column_order: bool = False

    @staticmethod
    def of(encoding: "Encoding | str") -> "Encoding":
        """From a name as `str` spells it."""
        if not isinstance(encoding, str):
            return encoding
        if "_" not in encoding or not (parts := _NAME.fullmatch(encoding)):
            return Encoding(encoding)
        format, rows, group, scale_type, zeros, ordered = parts.groups()
        blocks = int(group or 0), int(rows or 1), scale_type or "f32"
        return Encoding(format, *blocks, bool(zeros), bool(ordered))

    @staticmethod
    def from_struct(struct: abi.Encoding) -> "Encoding":
        name = abi.name_of("format", struct.format)
        return Encoding(
            name,
            struct.group if _NAME.fullmatch(name) else 0,  # other formats imply theirs
            struct.group_rows or 1,
            abi.name_of("format", struct.scale_type) if struct.scale_type else "f32",
            bool(struct.flags & abi.HAS_ZERO_POINTS),
            bool(struct.flags & abi.HAS_COLUMN_ORDER),
        )

    def __str__(self) -> str:
        """Such as "mxfp4", "fp8_g128x128" or "int4_g64_f16scales_zeros"."""
        rows = f"{self.group_rows}x" if self.group_rows > 1 else ""
        parts = {
            self.format: True,
            f"g{rows}{self.group}": self.group > 0,
            f"{self.scale_type}scales": self.scale_type != "f32",
            "zeros": self.zero_points,
            "ordered": self.column_order,
        }
        return "_".join(part for part, applies in parts.items() if applies)

    @functools.cached_property
    def struct(self) -> abi.Encoding:
        struct = abi.Encoding(
            abi.parse("format", self.format),
            self.group,
            self.group_rows if self.group_rows != 1 else 0,
            abi.parse("format", self.scale_type) if self.scale_type != "f32" else 0,
            abi.HAS_ZERO_POINTS * self.zero_points | abi.HAS_COLUMN_ORDER * self.column_order,
        )
        abi.require_fit(struct, {"group": self.group})
        return struct

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "struct"}

    @property
    def needs_outer_scale(self) -> bool:
        """Whether values need a scale for each row, or for the tensor."""
        unscaled = self.format.startswith(("fp8", "int")) and not self.group
        return unscaled or self.format == "nvfp4"

    @property
    def bits(self) -> int:
        """Of `data` for each element, rounded down. That includes a GGUF block's scales."""
        return self.bytes(1, 256)[0] * 8 // 256

    def cols_in(self, row_bytes: int) -> int:
        """How many elements a row of `data` holds."""
        return row_bytes * 256 // self.bytes(1, 256)[0]

    def bytes(self, rows: int, cols: int, scale_layout: str = "row_major") -> tuple[int, int]:
        """Bytes of elements and of block scales in a matrix with adjacent rows."""
        matrix = abi.Matrix(
            encoding=self.struct,
            scale_layout=abi.parse("scale_layout", scale_layout),
            rows=rows,
            cols=cols,
        )
        data, scales = ctypes.c_size_t(), ctypes.c_size_t()
        check(lib.nib_matrix_bytes(matrix, data, scales))
        return data.value, scales.value
