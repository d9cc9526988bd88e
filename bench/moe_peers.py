"""Humming's two indexed GEMMs alone: routing, the activation and the sum are left out."""

import functools
from typing import Any

import torch
from torch import Tensor

from moe_cases import EXPERTS, TOP_K, MoeBatch, MoeData
from nibble import Matrix
from nibble.testing.reference import Expected, decode
from nibble.testing.samples import Sampler
from peers import EPS, humming_layer, humming_tuning, to_fp8, with_own_weights
from timing import Work


@functools.lru_cache(maxsize=2)
def _layer(data: MoeData, name: str, input_type: str) -> Any:
    matrices: list[Matrix] = getattr(data.experts, name)
    tensors = {
        "weight": torch.stack([matrix.data for matrix in matrices]),
        "weight_scale": torch.stack([matrix.tensors["scales"] for matrix in matrices]),
    }
    return humming_layer(
        matrices[0],
        tensors,
        {"quant_method": "mxfp4"},
        input_type,
        num_experts=EXPERTS,
        pad_n_to_multiple=256,  # its default tuning fails on N = 2880 as it is
        pad_k_to_multiple=128,
    )


def _sorted_slots(ids: Tensor, block_m: int) -> dict[str, Tensor]:
    """Slots by expert, each expert's padded to whole tiles with the number of slots."""
    parts = [(ids.flatten() == expert).nonzero().flatten() for expert in range(EXPERTS)]
    padded = [torch.cat([p, p.new_full((-len(p) % block_m,), ids.numel())]) for p in parts]
    owners = [expert for expert, part in enumerate(padded) for _ in range(len(part) // block_m)]
    return {
        "sorted_ids": torch.cat(padded).int(),
        "expert_ids": ids.new_tensor(owners).int(),
        "num_tokens_padded": ids.new_tensor(len(owners) * block_m).int(),
    }


def _gemm(batch: MoeBatch, name: str, x: Tensor, fp8: bool) -> Work:
    """`x` has a row for each token or for each slot. The output has one for each slot."""
    matrices: list[Matrix] = getattr(batch.data.experts, name)
    first = _layer(batch.data, name, "float8e4m3" if fp8 else "bfloat16")
    layers = [first, *(with_own_weights(first) for _ in range(batch.copies - 1))]
    slots = batch.ids[0].numel()
    top_k = slots // len(x)
    scales = None
    if fp8:
        x, scales = to_fp8(x.float(), x.float().abs().amax(1, keepdim=True))
    tuning = humming_tuning(first, slots, "indexed")
    routings = [_sorted_slots(ids, tuning["block_shape"][0]) for ids in batch.ids]
    y = torch.full((slots, matrices[0].rows), torch.nan, dtype=torch.bfloat16, device=x.device)

    def call(i: int) -> None:
        copy, routing = divmod(i, len(routings))
        layers[copy].forward(
            x,
            outputs=y,
            input_scale=scales,
            top_k=top_k,
            compute_config={"gemm_type": "indexed"},
            tuning_config=tuning,
            **routings[routing],
        )

    def check() -> None:
        values, owners = x.double() * (1 if scales is None else scales), batch.ids[-1].flatten()
        for expert in owners.unique().tolist():
            rows = (owners == expert).nonzero().flatten()
            want = Expected.product(values[rows // top_k], decode(matrices[expert]), EPS)
            want.check(y[rows], f"{name} of expert {expert}")

    return Work(call, batch.calls, check)


def humming_experts(batch: MoeBatch, fp8: bool) -> list[Work]:
    layer = batch.data.layer
    activated = Sampler(layer.device).floats(TOP_K * len(batch.x), layer.n, torch.bfloat16)
    gate_up, down = _gemm(batch, "gate_up", batch.x, fp8), _gemm(batch, "down", activated, fp8)

    def check() -> None:
        gate_up.check()
        down.check()

    return [Work(lambda i: (gate_up.call(i), down.call(i)), batch.calls, check)]
