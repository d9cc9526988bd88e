import os
from functools import partial

import torch
from common import TOKENS, applied_weights, produce
from gptqmodel import BACKEND, GPTQModel
from gptqmodel.quantization.config import AWQConfig, FP8Config, GPTQConfig

os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # it needs two, and takes one for every two cores


def export(kind, settings, source, out):
    model = GPTQModel.load(source, kind(**settings, offload_to_disk=False, device="cpu"))
    data = [{"input_ids": row.tolist(), "attention_mask": [1] * len(row)} for row in TOKENS]
    backend = {GPTQConfig: BACKEND.GPTQ_TORCH, AWQConfig: BACKEND.AWQ_TORCH}.get(kind, BACKEND.AUTO)
    model.quantize(data, backend=backend)
    model.save(out)
    again = GPTQModel.load(out, backend=backend, device="cpu", dtype=torch.float16)
    return applied_weights(again.model, torch.float16)


def gptq(**settings):
    return partial(export, GPTQConfig, {"bits": 4, "group_size": 32} | settings)


def fp8(method, **more):
    return partial(export, FP8Config, {"weight_scale_method": method} | more)


produce(
    {f"{bits}-bit asymmetric": gptq(bits=bits, sym=False) for bits in (2, 3, 4, 8)}
    | {
        "4-bit": gptq(group_size=128),
        "act-order": gptq(desc_act=True, act_group_aware=False),
        "version 2": gptq(sym=False, format="gptq_v2"),
        "dynamic": gptq(dynamic={r"+:.*[kv]_proj": {"bits": 8, "group_size": 64, "sym": False}}),
        "AWQ": partial(export, AWQConfig, {"bits": 4, "group_size": 32}),
        "FP8 per tensor": fp8("tensor"),
        "FP8 per row": fp8("row"),
        "block FP8": fp8("block", weight_block_size=[128, 128]),
    }
)
