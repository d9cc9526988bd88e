"""Runs the nibble program as a user would."""

import json
import os
import subprocess
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parents[3]
BUILD = Path(os.environ.get("NIBBLE_BUILD", ROOT / "build")).resolve()
PROGRAM = BUILD / "nibble"


def command(*words):
    return [str(word) for word in (PROGRAM, *words)]


def run(*words, status=0, **options):
    __tracebackhide__ = True
    done = subprocess.run(command(*words), capture_output=True, text=True, timeout=80, **options)
    assert done.returncode == status, done.stderr
    return done


def run_json(*words):
    return json.loads(run(*words, "--json").stdout)


def refused(*words, status=1, saying=(), **options):
    """The command fails with one line on standard error, which holds everything in `saying`."""
    __tracebackhide__ = True
    done = run(*words, status=status, **options)
    assert done.stdout == ""
    assert done.stderr.startswith("nibble: ") and done.stderr.count("\n") == 1, done.stderr
    for part in saying:
        assert str(part) in done.stderr


def inspect(model):
    return {layer["name"]: layer for layer in run_json("inspect", model)["layers"]}


def only_tensor(path, name):
    tensors = load_file(path)
    assert list(tensors) == [name]
    return tensors[name].clone()


def dequantize(scratch, model, layer, *options):
    path = scratch / "w.safetensors"
    run("dequantize", model, "--layer", layer, "--output", path, *options)
    w = only_tensor(path, "w")
    assert w.dtype == torch.float32
    return w


def matmul(scratch, model, layer, x, *options, device="cpu"):
    x_path, y_path = scratch / "x.safetensors", scratch / "y.safetensors"
    save_file({"input": x}, x_path)
    files = "--input", x_path, "--output", y_path
    run("matmul", model, "--layer", layer, *files, "--device", device, *options)
    return only_tensor(y_path, "y")


def snapshot(folder):
    """Everything under a folder, hidden files included."""
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def sparse_model(path, n, k):
    entry = {"dtype": "BF16", "shape": [n, k], "data_offsets": [0, 2 * n * k]}
    header = json.dumps({"a.weight": entry}).encode().ljust(120)
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 128 + 2 * n * k)
    return path
