"""The H100's timings that the cost model is fitted to, so that a refit needs no GPU.

The file has a line of JSON for each case: the problem, and `us`, which maps each plan's
constraints, in the order of sweep.CONSTRAINTS, to its time.
"""

import itertools
import json
import statistics
from pathlib import Path
from typing import cast

from nibble import Options
from suites import Row
from sweep import CONSTRAINTS

FILE = Path(__file__).parent / "timings/h100.jsonl"
PROBLEM = ("weights", "acts", "n", "k", "experts", "gated", "layout", "pdl", "only", "m")


def problem_of(row: Row) -> tuple[object, ...]:
    return tuple(row[name] for name in PROBLEM)


def constraints_of(plan: str) -> Options:
    kernel, *sizes = plan.split()
    return cast(Options, dict(zip(CONSTRAINTS, [kernel, *map(int, sizes)], strict=True)))


def _case_of(rows: list[Row]) -> Row:
    """Without a graph's start-up, which shows in the plans that were also timed in full."""
    start_up = statistics.mean(row["screened_us"] - row["us"] for row in rows if "us" in row)
    times = {
        " ".join(str(row[name]) for name in CONSTRAINTS): row["screened_us"] - start_up
        for row in rows
    }
    rounded = {plan: float(f"{time:.4g}") for plan, time in times.items()}
    return {name: rows[0][name] for name in PROBLEM} | {"us": rounded}


def cases_of_sweep(rows: list[Row]) -> list[Row]:
    screened = (row for row in rows if "screened_us" in row)
    return [_case_of(list(case)) for _, case in itertools.groupby(screened, problem_of)]


def read(path: Path = FILE) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def add(cases: list[Row], path: Path = FILE) -> None:
    """A case replaces any earlier one of its problem."""
    latest = {problem_of(case): case for case in read(path) + cases}
    lines = (json.dumps(latest[problem], separators=(",", ":")) for problem in sorted(latest))
    path.write_text("".join(line + "\n" for line in lines))
