"""A hyper-connection's post step, a weighted norm of each stream, and ggml's MXFP4 image."""

import functools
from typing import Any

import torch
from torch import Tensor

from cases import Layer
from nibble import Normed, Quantizer
from nibble.testing import mmq
from nibble.testing.norms import NormCase
from nibble.testing.reference import FLOATS, Expected
from nibble.testing.samples import Sampler
from timing import Work

MOST_COMBINED_STREAMS = 16


def mixings_for(streams: int) -> list[str]:
    return ["post", "post_combined"] if streams <= MOST_COMBINED_STREAMS else ["post"]


class NormBatch:
    """A layer's `weights` are the residual's type, its N the streams and its K the width."""

    def __init__(self, layer: Layer, tokens: int, mixing: str) -> None:
        self.layer, self.rows = layer, tokens * layer.n
        sample, dtype = Sampler(layer.device), FLOATS[layer.weights.format]
        weight = sample.floats(1, layer.k, dtype)[0]
        self.case = NormCase(
            layer.k, dtype, mixing, layer.n, gate="sigmoid", gate_out=(2, 0), weight=weight
        )
        self.quantizer = Quantizer("mxfp4", layer.device, mmq="mxfp4")
        arrays = self.case.inputs(sample, tokens)
        self.image_bytes = self.quantizer.mmq_size(self.rows, layer.k)
        self.bytes_in = sum(array.nbytes for array in arrays.values())
        self.bytes_out = arrays["residual"].nbytes + self.image_bytes
        copies = range(layer.copies(self.bytes_in))
        self.inputs: list[dict[str, Any]] = [
            {name: array.clone() for name, array in arrays.items()} for _ in copies
        ]

    def _outputs(self) -> list[tuple[Tensor, Tensor]]:
        """The new residual and the image, for each copy."""
        like = self.inputs[0]["residual"]
        return [
            (torch.zeros_like(like), like.new_zeros(self.image_bytes, dtype=torch.uint8))
            for _ in self.inputs
        ]

    def _check(self, mixed: Tensor, image: Tensor) -> None:
        exact = self.case.check(self.inputs[-1], Normed(mixed)).values.view(self.rows, -1)
        largest = exact.view(self.rows, -1, 32).abs().amax(2).repeat_interleave(32, dim=1)
        half_step = 0.201  # of the block's largest: 5 becomes 4
        got = mmq.decode_mxfp4(image, self.rows)[:, : self.layer.k]
        Expected(exact, half_step * largest + 2**-8 * exact.abs()).check(got)

    def fused(self, pdl: bool = False) -> Work:
        norm = self.case.norm(self.layer.device, quantizer=self.quantizer, pdl=pdl)
        outputs = self._outputs()

        def call(i: int) -> None:
            norm(**self.inputs[i], out=Normed(outputs[i][0], image=outputs[i][1]))

        return Work(call, len(outputs), lambda: self._check(*outputs[-1]))

    def peer(self, name: str) -> list[Work]:
        """Candidates, of which the fastest counts."""
        if name == "unfused":
            return [self._unfused(between) for between in {"f32", self.layer.weights.format}]
        from plain_kernels import movers

        # With a 16-bit residual this spares the copy some bytes: it writes no more than it reads.
        bytes_out = min(self.bytes_in, self.bytes_out)
        return movers(self.bytes_in, bytes_out, len(self.inputs), self.layer.device)

    def _unfused(self, between: str) -> Work:
        """The normalised values pass through one buffer of that type, which may stay in L2."""
        norm, outputs = self.case.norm(self.layer.device), self._outputs()
        values = torch.zeros_like(outputs[0][0], dtype=FLOATS[between])

        def call(i: int) -> None:
            norm(**self.inputs[i], out=Normed(outputs[i][0], **{between: values}))
            self.quantizer.mmq_image(values.flatten(0, 1), out=outputs[i][1])

        return Work(call, len(outputs), lambda: self._check(*outputs[-1]))


norm_batch_of = functools.lru_cache(maxsize=1)(NormBatch)
