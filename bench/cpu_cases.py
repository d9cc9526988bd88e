"""The cpu suite. Nibble and ggml both take F32 input, quantise it, and write F32."""

import ctypes
import dataclasses
import functools
from typing import Unpack

import torch

import ggml_peer
import nibble
from cases import Data, Layer, data_of
from nibble import Encoding
from nibble._binding import abi
from nibble._binding.library import check, lib
from nibble.testing.reference import Expected
from nibble.testing.samples import Sampler
from timing import Work


class CpuBatch:
    """Input that BF16 and every 8-bit quantiser hold exactly, so that one bound checks them all."""

    def __init__(self, data: Data, m: int) -> None:
        self.data, self.m = data, m
        sample, k = Sampler("cpu", seed=m), data.layer.k
        integers = (sample.normal(m, k) * 40).round().clamp(-127, 127)
        integers[:, ::32] = 127
        exponents = sample.integers(-9, -4, m, -(-k // 256)).repeat_interleave(256, dim=1)[:, :k]
        self.x = integers * 2.0**exponents
        self.expected = Expected.product(self.x.double(), data.values, 2**-12)

    def work(self, acts: str | None = None, **options: Unpack[nibble.Options]) -> Work:
        """Calls the C function, as the peer does: the binding's own checks would be timed too."""
        data, x = self.data, self.x
        if acts:
            data = Data(dataclasses.replace(data.layer, acts=Encoding(acts)))
            x = x.bfloat16()
        ops = data.ops(**options | {"out_type": "f32"})
        matrix = nibble.Matrix.of(x)
        y = torch.full((self.m, data.layer.n), torch.nan)
        workspace = torch.empty(ops[0].workspace_size(self.m), dtype=torch.uint8)
        args = abi.RunArgs(
            m=self.m,
            x=ctypes.pointer(matrix.struct),
            y=y.data_ptr(),
            workspace=workspace.data_ptr(),
            workspace_bytes=len(workspace),
        )

        def call(i: int, _alive: object = (matrix, workspace)) -> None:
            check(lib.nib_run(ops[i].handle, args))

        return Work(call, len(ops), lambda: self.expected.check(y, str(ops[0].plan(self.m))))

    def plan(self) -> nibble.Plan:
        return self.data.plans(self.m)[0]

    def ggml(self) -> list[Work]:
        copies = self.data.layer.copies(self.data.bytes)

        def work(graph: ggml_peer.Graph) -> Work:
            """The last call of a round does the whole round."""
            return Work(
                lambda i: i + 1 == copies and graph.compute(),
                copies,
                lambda: self.expected.check(graph.result(), "ggml"),
            )

        graphs = ggml_peer.graphs(self.data.matrix, self.x, copies, self.plan().threads)
        return [work(graph) for graph in graphs]

    def columns(self, extras: bool) -> dict[str, Work]:
        columns = {"us": self.work()}
        if extras:
            columns["bf16_us"] = self.work("bf16")
            if self.plan().cpu_level.startswith("avx512"):
                columns["avx2_us"] = self.work(cpu_level="avx2")
        return columns


@functools.lru_cache(maxsize=1)
def cpu_batch_of(layer: Layer, m: int) -> CpuBatch:
    return CpuBatch(data_of(layer), m)
