"""The targets, and how a run's rows stand against them."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from suites import BASELINE, Row


class Target(NamedTuple):
    """The least geometric mean of peer time / Nibble time, in one step or several."""

    suite: str
    weights: str | None
    heights: range
    peer: str
    steps: tuple[float, ...]
    acts: str | None = None


FEW, SOME, MANY = range(1, 17), range(17, 512), range(512, 2**31)
TARGETS = [
    Target("dense16", None, FEW, "humming", (1.45, 1.65)),
    Target("dense16", None, SOME, "humming", (1.05, 1.25)),
    Target("dense16", None, MANY, "humming", (1.00, 1.10)),
    Target("dense8", None, FEW, "humming_token", (1.25, 1.45)),
    Target("dense8", None, SOME, "humming_token", (0.90, 1.10)),
    Target("dense8", None, MANY, "humming_token", (0.85, 1.00)),
    Target("dense4", "mxfp4", MANY, "cublas_bf16", (1.30, 1.60)),
    Target("dense4", "nvfp4", MANY, "cublas_bf16", (0.85, 1.00)),
    Target("moe", None, range(1, 512), "humming", (1.30, 1.60), "bf16"),
    Target("moe", None, MANY, "humming", (1.00, 1.25), "bf16"),
    Target("moe", None, MANY, "humming_token", (0.85, 1.05), "mxfp8"),
    Target("block8", None, FEW, "deepgemm", (1.14,)),
    Target("block8", None, SOME, "deepgemm", (1.10,)),
    Target("block8", None, MANY, "deepgemm", (1.00,)),
    Target("masked8", None, range(1, 2**31), "deepgemm", (1.00,)),
    Target("w4a8", None, FEW, "humming", (1.20,)),
    Target("w4a8", None, range(256, 2**31), "humming", (1.05,)),
    Target("experts", None, range(1, 2), "limit", (0.55,)),
    Target("experts", None, range(2, 1024), "limit", (0.86,)),
    Target("experts", None, range(1024, 8192), "limit", (0.70,)),
    Target("experts", None, range(8192, 2**31), "limit", (0.52,)),
    Target("input", None, MANY, "copy", (0.70, 0.85)),
    Target("norm", None, FEW, "unfused", (1.20, 1.40)),
    Target("norm", None, MANY, "copy", (0.70, 0.85)),
    Target("cpu", None, FEW, "ggml", (1.00, 1.15)),
    Target("cpu", None, MANY, "ggml", (1.10, 1.50)),
]
# No pair may take longer than this multiple of the peer.
SLOWEST = {"read": 3, BASELINE: 2}
INVARIANT_COST = 1.25
SETUP_LIMITS = [
    ("prepare_cold_s", max, 10),
    ("prepare_cached_ms", max, 50),
    ("pack_gb_per_s", min, 50),
]


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def _means(rows: list[Row]) -> Iterator[str]:
    for suite, weights, heights, peer, steps, acts in TARGETS:
        named = [
            row
            for row in rows
            if row["suite"] == suite and row["m"] in heights and weights in (None, row["weights"])
            if acts is None or acts == row["acts"]
        ]
        ratios = [row["peers"][peer] / row["us"] for row in named if peer in row["peers"]]
        if ratios:
            mean = statistics.geometric_mean(ratios)
            lowest, highest = (pick(row["m"] for row in named) for pick in (min, max))
            yield (
                f"{suite} {weights or acts or 'all'} m={lowest}..{highest}: {mean:.3f} x {peer}"
                f" over {len(ratios)} of {len(named)} rows; "
                + ", ".join(f"{step:.2f} {verdict(mean >= step)}" for step in steps)
            )


def _slow_paths(rows: list[Row]) -> Iterator[str]:
    for peer, limit in SLOWEST.items():
        ratios = {
            f"{row['weights']}.{row['acts']} {row['layout']}": row["us"] / row["peers"][peer]
            for row in rows
            if row["suite"] == "pairs" and peer in row["peers"]
        }
        slow = [f"{name} {ratio:.2f}" for name, ratio in ratios.items() if ratio > limit]
        if ratios:
            yield (
                f"pairs: slowest of {len(ratios)} takes {max(ratios.values()):.2f} x {peer};"
                f" {limit} {verdict(not slow)} {', '.join(slow)}"
            )


def _setup(rows: list[Row]) -> Iterator[str]:
    for key, worst, limit in SETUP_LIMITS:
        if values := [row[key] for row in rows if row["suite"] == "setup"]:
            met = worst(*values, limit) == limit
            yield f"setup: worst {key} is {worst(values)}; {limit} {verdict(met)}"


def _batch_invariance(rows: list[Row]) -> Iterator[str]:
    if ratios := [row["invariant_us"] / row["us"] for row in rows if "invariant_us" in row]:
        mean = statistics.mean(ratios)
        yield (
            f"batch_invariant: takes {mean:.3f} x as long on average, {max(ratios):.2f} at most;"
            f" {INVARIANT_COST} {verdict(mean <= INVARIANT_COST)}"
        )


def summary(rows: list[Row]) -> list[str]:
    return [*_means(rows), *_slow_paths(rows), *_setup(rows), *_batch_invariance(rows)]
