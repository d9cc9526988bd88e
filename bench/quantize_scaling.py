"""Memory and processor time of `nibble quantize` on a checkpoint, and on one ten times its size.

It fails if the time grows more than twice as fast as the checkpoint.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

PROGRAM = Path(os.environ.get("NIBBLE_BUILD", Path(__file__).parents[1] / "build"), "nibble")
BUDGET_RATIO = 20

# A child's peak memory starts from its parent's, so a small process stands between.
MEASURE = """
import os, sys
_, status, used = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(status, used.ru_maxrss, used.ru_utime)
"""


class Case(NamedTuple):
    format: str
    shapes: tuple[tuple[int, int, int], tuple[int, int, int]]  # layers, rows and columns
    slack_seconds: float = 0  # where the small run is too short for the clock


CASES = {
    "layers": Case("nvfp4", ((2, 2048, 2048), (20, 2048, 2048))),
    "rows": Case("fp8", ((2, 2048, 2048), (2, 20480, 2048))),
    "tensors": Case("nvfp4", ((500, 16, 32), (5000, 16, 32)), 0.5),
}


class Cost(NamedTuple):
    peak_kib: float
    seconds: float


def _cost(folder: Path, format: str, layers: int, rows: int, cols: int) -> Cost:
    model, out = folder / "in.safetensors", folder / "out.safetensors"
    block = torch.randn(16, cols).bfloat16()
    names = [f"layers.{i}.down_proj" for i in range(layers)]
    names += [f"layers.{i}.embed_tokens" for i in range(layers // 2)]  # which are copied
    save_file({f"{name}.weight": block.repeat(rows // 16, 1) for name in names}, model)
    command = str(PROGRAM), "quantize", str(model), str(out), "--format", format
    done = subprocess.run([sys.executable, "-Sc", MEASURE, *command], capture_output=True)
    status, memory, seconds = map(float, done.stdout.split()[-3:])
    if status:
        raise RuntimeError(done.stderr.decode())
    out.unlink()
    return Cost(memory, seconds)


def measure(case: Case) -> list[Cost]:
    with tempfile.TemporaryDirectory() as folder:
        return [_cost(Path(folder), case.format, *shape) for shape in case.shapes]


def main() -> None:
    missed = []
    for name, case in CASES.items():
        small, large = measure(case)
        print(json.dumps({"ten_times": name, "small": small._asdict(), "large": large._asdict()}))
        if large.seconds > BUDGET_RATIO * small.seconds + case.slack_seconds:
            missed.append(name)
    if missed:
        sys.exit(f"over {BUDGET_RATIO} times the time for ten times the {', '.join(missed)}")


if __name__ == "__main__":
    main()
