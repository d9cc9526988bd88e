"""Two real processes over gloo, against one. On a GPU they share it."""

import dataclasses
import json
import os
import subprocess
import sys

import rank
import torch
from tiny import errors, gpt_oss, llama, logits_routed_by
from writers import WRITERS

import nibble
from layers import assert_same_bits

TENSOR, EXPERT = {"parallel": "tensor"}, {"parallel": "expert"}
CASES = {
    "tensor": ("gpt_oss", TENSOR),
    "expert": ("gpt_oss", EXPERT),
    "tensor, mxfp8": ("gpt_oss", TENSOR | {"acts": "mxfp8"}),
    "tensor, own share only": ("tensor{rank}", TENSOR),
    "expert, own share only": ("expert{rank}", EXPERT),
    "awq": ("awq", TENSOR),
    "three blocks": ("blocks", TENSOR),
    "act-order": ("act_order", TENSOR),
    "quantised on load": ("plain", TENSOR | {"weights": "nvfp4"}),
}


def without_the_others_share(tiny, parallel, own):
    """The experts that a rank has no use for are NaN."""
    tensors = {name: tensor.clone() for name, tensor in tiny.tensors.items()}
    for name, tensor in tensors.items():
        if ".experts." in name and not (parallel == "tensor" and "down_proj_bias" in name):
            axis = 0 if parallel == "expert" else 1 if "gate_up" in name else 2
            tensor.view(torch.uint8).chunk(2, axis)[1 - own].fill_(0xFF)
    return dataclasses.replace(tiny, tensors=tensors)


def save_checkpoints(root):
    whole = gpt_oss()
    ordered = llama().with_layers(
        lambda name: WRITERS["gptq_act_order" if "mlp" in name else "gptq"]
    )
    checkpoints = {
        "gpt_oss": whole,
        "awq": llama(WRITERS["awq"]),
        "blocks": llama(WRITERS["deepseek_v3"], intermediate_size=384),
        "act_order": dataclasses.replace(ordered, settings=None),
        "plain": llama(),
    }
    for parallel in ("tensor", "expert"):
        for own in range(2):
            checkpoints[f"{parallel}{own}"] = without_the_others_share(whole, parallel, own)
    for name, tiny in checkpoints.items():
        tiny.save(root / name)


def test_two_ranks_match_one(device, tmp_path):
    save_checkpoints(tmp_path)
    (tmp_path / "cases.json").write_text(json.dumps(CASES))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen([sys.executable, rank.__file__, tmp_path, own, device], env=environment)
        for own in "01"
    ]
    try:
        alone = {
            name: nibble.from_pretrained(
                tmp_path / ("gpt_oss" if "{rank}" in folder else folder),
                device,
                max_m=32,
                **arguments | {"parallel": None},
            )
            for name, (folder, arguments) in CASES.items()
        }
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    first, second = (torch.load(tmp_path / f"rank{own}.pt") for own in range(2))
    for name, one in alone.items():
        assert_same_bits(first[name]["logits"], second[name]["logits"], name)
        assert torch.equal(first[name]["tokens"], second[name]["tokens"]), name
        # One rank rounds the output of each expert, which two do not, and MXFP8 magnifies that.
        limit = 0.3 if "mxfp8" in name else 0.08
        want = logits_routed_by(first[name]["routings"], one)
        assert errors(first[name]["logits"], want).max() < limit, name
    for parallel in ("tensor", "expert"):
        assert_same_bits(first[f"{parallel}, own share only"]["logits"], first[parallel]["logits"])
    for name in ("expert", "awq", "quantised on load"):
        whole = rank.packed_bytes(alone[name])
        assert first[name]["bytes"] == second[name]["bytes"] < 0.7 * whole, name
    assert first["three blocks"]["bytes"] > second["three blocks"]["bytes"]
    assert (
        "stays whole on every rank: its columns are in act-order" in first["act-order"]["warnings"]
    )
