"""How near the planner's choices come to the best plans, in a sweep's rows."""

import itertools
import statistics
from collections.abc import Iterator

from suites import Row
from targets import verdict

# N x K, from Llama 3 and GPT-OSS. The cost model may be fitted to any shapes but the unseen ones.
FITTING_SHAPES = [
    (4096, 4096),
    (28672, 4096),
    (8192, 28672),
    (5760, 2880),
    (2880, 2880),
    (6144, 4096),
]
UNSEEN_SHAPES = [
    (7168, 5120),  # Qwen2.5-14B, QKV
    (5120, 13824),  # Llama-2-13B, down
    (19456, 2560),  # Qwen3-4B, gate and up
    (3072, 8192),  # Phi-3-mini, down
    (7168, 2048),  # DeepSeek-V3, the shared expert's down
    (1536, 8960),  # Qwen2.5-1.5B, down
]
HEIGHTS = [1, 3, 8, 12, 24, 33, 64, 100, 192, 257, 512, 1100, 3000, 8192]
DEFAULT_RANK = -1  # of the plan that an operation prepared for every M takes
WORST_LOSS, MEAN_LOSS, LARGEST_FALL = 1.10, 1.04, 1.10


def _layer(row: Row) -> str:
    return f"{row['weights']}.{row['acts']} {row['n']}x{row['k']}"


def summary(rows: list[Row]) -> Iterator[str]:
    timed = [row for row in rows if "us" in row]
    chosen = {(_layer(row), row["m"]): row["us"] for row in timed if row["rank"] == DEFAULT_RANK}
    losses = dict.fromkeys(chosen, 1.0)
    for row in timed:
        if (case := (_layer(row), row["m"])) in chosen:
            losses[case] = max(losses[case], chosen[case] / row["us"])
    if not losses:
        return
    (layer, m), worst = max(losses.items(), key=lambda item: item[1])
    mean = statistics.mean(losses.values())
    yield f"worst choice: {worst:.3f} x the best, {layer} m={m}; {verdict(worst <= WORST_LOSS)}"
    yield f"mean of {len(losses)} choices: {mean:.3f} x the best; {verdict(mean <= MEAN_LOSS)}"
    falls = [
        (chosen[fewer] / chosen[more], f"{fewer[0]} m={fewer[1]} to {more[1]}")
        for fewer, more in itertools.combinations(sorted(chosen), 2)
        if fewer[0] == more[0]
    ]
    if falls:
        fall, where = max(falls)
        yield f"largest fall as M grows: {fall:.3f}, {where}; {verdict(fall <= LARGEST_FALL)}"
