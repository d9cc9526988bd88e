"""A checkpoint ten times the size takes the same memory to quantise, and time in proportion."""

import subprocess
import sys

import pytest
import torch
from program import command
from safetensors.torch import save_file

# A child's peak memory starts from its parent's, so a small process stands between.
MEASURE = """
import os, sys
_, status, used = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(status, used.ru_maxrss, used.ru_utime)
"""


def cost_of_quantising(folder, format, layers, rows, cols):
    """Peak memory in KiB, and processor seconds."""
    model, out = folder / "in.safetensors", folder / "out.safetensors"
    block = torch.randn(16, cols).bfloat16()
    names = [f"layers.{i}.down_proj" for i in range(layers)]
    names += [f"layers.{i}.embed_tokens" for i in range(layers // 2)]  # which are copied
    save_file({f"{name}.weight": block.repeat(rows // 16, 1) for name in names}, model)
    words = sys.executable, "-Sc", MEASURE, *command("quantize", model, out, "--format", format)
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    status, memory, seconds = map(float, done.stdout.split()[-3:])
    assert status == 0, done.stderr
    model.unlink()
    out.unlink()
    return memory, seconds


@pytest.mark.parametrize(("format", "layers", "rows"), [("nvfp4", 10, 1), ("fp8", 1, 10)])
def test_ten_times_the_weights(tmp_path, format, layers, rows):
    memory, seconds = cost_of_quantising(tmp_path, format, 2, 2048, 2048)
    large = cost_of_quantising(tmp_path, format, 2 * layers, 2048 * rows, 2048)
    assert large[0] <= memory + 6144  # malloc may keep one buffer of rows
    assert large[1] <= 20 * seconds


def test_ten_times_the_tensors(tmp_path):
    """Only the table of tensors grows."""
    memory, seconds = cost_of_quantising(tmp_path, "nvfp4", 500, 16, 32)
    large = cost_of_quantising(tmp_path, "nvfp4", 5000, 16, 32)
    assert large[0] <= memory + 7500 * 5  # KiB for each
    assert large[1] <= 20 * seconds + 0.5
