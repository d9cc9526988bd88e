"""One of two processes: rank.py FOLDER RANK DEVICE. Runs the cases in FOLDER/cases.json."""

import json
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from tiny import PROMPT, logits_and_routings

import nibble


def packed_bytes(model):
    return sum(len(buffer) for name, buffer in model.named_buffers() if "packed_" in name)


def run(folder, device, **arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = nibble.from_pretrained(folder, device, max_m=32, **arguments)
    logits, routings = logits_and_routings(model)
    return {
        "logits": logits,
        "routings": routings,
        "tokens": model.generate(PROMPT.to(device), max_new_tokens=3).cpu(),
        "bytes": packed_bytes(model),
        "warnings": " ".join(str(warning.message) for warning in caught),
    }


if __name__ == "__main__":
    root, rank, device = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    torch.set_num_threads(1)
    store = (root / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=80), world_size=2, rank=rank)
    results = {
        name: run(root / folder.format(rank=rank), device, **arguments)
        for name, (folder, arguments) in json.loads((root / "cases.json").read_text()).items()
    }
    torch.save(results, root / f"rank{rank}.pt")
    dist.destroy_process_group()
