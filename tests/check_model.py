"""Runs a quantised model's layers through `nibble matmul`, and checks every element in float64.

    python tests/check_model.py MODEL model.layers.0. --device cuda

MODEL is a folder that `nibble quantize` wrote. Nothing here uses Nibble to decode it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

DTYPES = {
    "F32": np.float32,
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "U8": np.uint8,
    "I32": np.int32,
    "I64": np.int64,
}
SUM_BOUND = 2.0**-12


def read_tensors(path):
    raw = np.memmap(path, dtype=np.uint8, mode="r")
    start = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(bytes(raw[8:start]))
    return {
        name: raw[start:][slice(*entry["data_offsets"])]
        .view(DTYPES[entry["dtype"]])
        .reshape(entry["shape"])
        for name, entry in header.items()
        if entry.get("dtype") in DTYPES
    }


def write_input(path, x, dtype):
    entry = {"dtype": dtype, "shape": x.shape, "data_offsets": [0, x.nbytes]}
    header = json.dumps({"x": entry}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + x.tobytes())


def decode(tensors, layer):
    """The weights, and whether a 16-bit route may round them."""
    scales, packed = tensors[f"{layer}.weight_scale"], tensors.get(f"{layer}.weight_packed")
    if packed is None:
        elements = tensors[f"{layer}.weight"].astype(np.float64)
    else:
        pairs = packed.view(np.uint8)
        codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1)
        is_integer = packed.dtype == np.int32
        elements = codes - 8.0 if is_integer else codes.view(ml_dtypes.float4_e2m1fn)
    factors = 2.0 ** (scales - 127.0) if scales.dtype == np.uint8 else scales.astype(np.float64)
    weights = elements.astype(np.float64)
    weights *= np.repeat(factors, weights.shape[1] // factors.shape[1], axis=1)
    weights /= float(tensors.get(f"{layer}.weight_global_scale", [1])[0])
    return weights, scales.dtype.itemsize > 1 and scales.shape[1] > 1


def random_input(generator, m, k, dtype):
    """Rows differ in size, and a few columns are outliers, as in a real model."""
    x = generator.standard_normal((m, k)) * 2.0 ** generator.uniform(-3, 1, (m, 1))
    x[:, generator.integers(k, size=3)] *= 20
    return x.astype(DTYPES[dtype])


def share_of_bound(y, x, weights, bias, weights_rounded):
    """Each element's error over its limit; infinite for NaN."""
    eps = SUM_BOUND + weights_rounded * float(ml_dtypes.finfo(x.dtype).eps) / 2
    x = x.astype(np.float64)
    expected = x @ weights.T + bias
    limit = eps * (np.abs(x) @ np.abs(weights).T)
    out = ml_dtypes.finfo(y.dtype)
    limit += float(out.eps) / 2 * (np.abs(expected) + limit) + float(out.smallest_subnormal)
    assert y.shape == expected.shape, f"Y is {y.shape}, not {expected.shape}"
    return np.nan_to_num(np.abs(y.astype(np.float64) - expected) / limit, nan=np.inf)


def check_layer(options, tensors, layer, generator, scratch):
    """Returns the number of runs that failed."""
    weights, weights_rounded = decode(tensors, layer)
    bias = np.asarray(tensors.get(f"{layer}.bias", 0), dtype=np.float64)
    x_path, y_path = scratch / "x.safetensors", scratch / "y.safetensors"
    failures = 0
    for m in options.m:
        x = random_input(generator, m, weights.shape[1], options.acts.upper())
        write_input(x_path, x, options.acts.upper())
        command = [options.nibble, "matmul", options.model, "--layer", layer, "--input", x_path]
        command += ["--output", y_path, "--device", options.device, "--out-type", options.out_type]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            print(f"FAIL  {layer}, M={m}: exit status {done.returncode}: {done.stderr.strip()}")
            failures += 1
            continue
        shares = share_of_bound(read_tensors(y_path)["y"], x, weights, bias, weights_rounded)
        wrong = np.argwhere(shares > 1)
        where = f"; {len(wrong)} wrong, the first at {wrong[0].tolist()}" if len(wrong) else ""
        print(
            f"{'FAIL' if len(wrong) else 'ok  '}  {done.stdout.strip()};",
            f"error {shares.max():.2g} of the bound{where}",
            flush=True,
        )
        failures += len(wrong) > 0
    return failures


def parse_options():
    build = Path(os.environ.get("NIBBLE_BUILD", Path(__file__).parents[1] / "build"))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("prefix", help="of the layers' names, such as model.layers.0.")
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("-m", type=int, nargs="+", default=[1, 19, 300], help="rows of input")
    parser.add_argument("--acts", choices=["bf16", "f16"], default="bf16")
    parser.add_argument("--out-type", choices=["bf16", "f16", "f32"], default="f32")
    parser.add_argument("--nibble", type=Path, default=build / "nibble", help="the program")
    return parser.parse_args()


def main():
    options = parse_options()
    tensors = {}
    for path in options.model.glob("*.safetensors"):
        tensors |= read_tensors(path)
    layers = sorted(
        name.removesuffix(".weight_scale")
        for name in tensors
        if name.startswith(options.prefix) and name.endswith(".weight_scale")
    )
    if not layers:
        sys.exit(f"{options.model} has no quantised layer whose name starts with {options.prefix}")
    generator = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        failures = sum(
            check_layer(options, tensors, layer, generator, Path(scratch)) for layer in layers
        )
    runs = len(layers) * len(options.m)
    print(f"{len(layers)} layers on {options.device}: {runs - failures} passed, {failures} failed")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
