"""Runs mixture-of-experts layers in poisoned memory, and checks them against the reference."""

import torch

import nibble
from layers import GUARD_BYTES, bits_of, poisoned
from nibble.testing.experts import Experts
from nibble.testing.reference import GATED


def shared_tile(backend, experts):
    """A tile that suits both multiplications, so that each compiles one kernel for every M."""
    options = experts.options | {"layout": "contiguous", "kernel": backend.kernel}
    m = options["max_m"] = options["max_m"] * experts.top_k
    tiles = []
    for matrices, halves, changes in (
        (experts.gate_up, experts.halves, {"out_type": None}),
        (experts.down, None, {"activation": None, "activation_alpha": 0, "activation_limit": 0}),
    ):
        first = matrices[0]
        shape = first.rows, first.cols, len(matrices), halves
        problem = nibble.Problem(backend.target, first.encoding, experts.acts, *shape)
        plans = backend.plans(problem, m, **options | changes)
        tiles.append([(p.kernel, p.block_m, p.block_n, p.block_k) for p in plans])
    shared = [tile for tile in tiles[0] if tile in tiles[1]]
    # Tests that name no kernel family agree on a size, and so share their kernels.
    tile = min(shared, key=lambda tile: not backend.kernel and tile[1:3] != (32, 64))
    return dict(zip(("kernel", "block_m", "block_n", "block_k"), tile, strict=True))


class Moe:
    """A layer for up to `tokens`. With `planned`, it takes the plans that a user would get."""

    def __init__(self, backend, weights, acts, top_k, tokens, *, planned=False, **options):
        gated = options.setdefault("activation", "swiglu_clamped") in GATED
        settings = {"halves": "interleaved" if gated else None}
        for name in options.keys() & {"halves", "scoring", "weights_on_input"}:
            settings[name] = options.pop(name)
        self.experts = Experts(*weights, acts, top_k, options=options, **settings)
        options["max_m"] = tokens
        if not planned:
            options |= shared_tile(backend, self.experts)
        self.layer = self.experts.layer()
        self.context = ""

    def run(self, x, *, out_padding=0, out_offset=GUARD_BYTES, in_place=False, **arguments):
        __tracebackhide__ = True
        layer, tokens = self.layer, len(x) if torch.is_tensor(x) else x.rows
        plans = layer.plans(tokens, arguments.get("expected_m", 0))
        self.context = f"{tokens} tokens, {plans[0]}, {plans[1]}"
        cols = layer.down.problem.n
        size = tokens * (cols + out_padding) * layer.out_dtype.itemsize
        memory = poisoned(out_offset + size + GUARD_BYTES, layer.device)
        wide = memory[out_offset:-GUARD_BYTES].view(layer.out_dtype)
        out = wide.view(tokens, cols + out_padding)[:, :cols]
        if in_place:
            arguments["residual"] = out.copy_(arguments["residual"])
        workspace = poisoned(layer.workspace_size(tokens) + GUARD_BYTES, layer.device)
        y = layer(x, out=out, workspace=workspace[:-GUARD_BYTES], **arguments).clone()
        bits_of(out).fill_(-1)
        assert memory.min() == 0xFF, f"{self.context}: wrote outside Y"
        assert workspace[-GUARD_BYTES:].min() == 0xFF, f"{self.context}: wrote past the workspace"
        return y

    def check(self, x, **arguments):
        __tracebackhide__ = True
        y = self.run(x, **arguments)
        self.experts.expected(self.layer, x, **arguments).check(y, self.context)
        return y
