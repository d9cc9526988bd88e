"""Kernels that only move bytes: the bound for anything that memory limits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from timing import Work

# Words and warps per block.
TILES = [(2048, 4), (4096, 8), (16384, 16)]


@triton.jit  # type: ignore[untyped-decorator]
def _move(source, words, sink, WORDS_IN: tl.constexpr, WORDS_OUT: tl.constexpr):  # type: ignore[no-untyped-def]
    """Writes each block's sum, so that every load is needed, to WORDS_OUT words."""
    block = tl.program_id(0)
    lanes = tl.arange(0, WORDS_IN)
    offsets = block * WORDS_IN + lanes
    total = tl.sum(tl.load(source + offsets, mask=offsets < words, other=0))
    if WORDS_OUT == 1:
        tl.store(sink + block, total)
    else:
        tl.store(sink + block * WORDS_OUT + lanes, total + lanes, mask=lanes < WORDS_OUT)


def _kernel_work(sources: list[Tensor], bytes_out: int, words_in: int, warps: int) -> Work:
    words = len(sources[0])
    blocks = -(-words // words_in)
    words_out = max(bytes_out // (16 * blocks) * 4, 1)
    sinks = [source.new_zeros(blocks, words_out) for source in sources]

    def check() -> None:
        assert int(sinks[-1][:, 0].sum() - sources[-1].sum()) % 2**32 == 0, "wrong sum"

    return Work(
        lambda i: _move[(blocks,)](
            sources[i], words, sinks[i], words_in, words_out, num_warps=warps
        ),
        len(sources),
        check,
    )


def _memcpy_work(sources: list[Tensor], bytes_out: int) -> Work:
    """The same traffic, half of it read and half written."""
    words = (sources[0].nbytes + bytes_out) // 8
    halves = [source[:words] for source in sources]
    sinks = [torch.zeros_like(half) for half in halves]

    def check() -> None:
        assert torch.equal(sinks[-1], halves[-1]), "wrong copy"

    return Work(lambda i: sinks[i].copy_(halves[i]), len(sources), check)


def movers(bytes_in: int, bytes_out: int, copies: int, device: str) -> list[Work]:
    """Candidates, of which the fastest counts. `bytes_out` is at most `bytes_in`."""
    shape = (bytes_in // 4,)
    sources = [torch.randint(2**31, shape, dtype=torch.int32, device=device) for _ in range(copies)]
    kernels = [_kernel_work(sources, bytes_out, *tile) for tile in TILES if device == "cuda"]
    return [*kernels, _memcpy_work(sources, bytes_out)]
