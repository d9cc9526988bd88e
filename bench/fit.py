"""Fits the constants of src/plan/cost.c to sweeps of an H100, and rewrites them there."""

import argparse
import ctypes
import itertools
import json
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import _checkout  # noqa: F401
import cliffs
import nibble
from cases import GATE, HALVES
from nibble._binding.library import load
from nibble._binding.planning import options_struct
from suites import Row
from sweep import CONSTRAINTS

Vector = NDArray[np.float64]

SOURCE = Path(__file__).parents[1] / "src/plan/fitted_costs.inc"
CONSTANT = re.compile(r"(?m)^COST\((\w+), (.+?)\)")
PROBLEM = ("weights", "acts", "n", "k", "experts", "gated", "layout", "pdl", "m")

DOUBT = 0.015  # estimates this near each other are about as likely to be chosen
ERROR_WEIGHT, LEVEL_WEIGHT, MOVE_WEIGHT = 12.0, 2.0, 3e-5


def usable_cases(rows: list[Row]) -> list[list[Row]]:
    """The screened plans of each case, but for the shapes that must stay unseen."""
    usable = (
        row
        for row in rows
        if "screened_us" in row and (row["n"], row["k"]) not in cliffs.UNSEEN_SHAPES
    )
    by_case = itertools.groupby(usable, lambda row: [row[name] for name in PROBLEM])
    return [list(case) for _, case in by_case]


def times_of(case: list[Row]) -> Vector:
    """Without a graph's start-up, which shows in the plans that were also timed in full."""
    start_up = np.mean([row["screened_us"] - row["us"] for row in case if "us" in row])
    return np.array([row["screened_us"] for row in case]) - start_up


class Timings:
    """Times, estimates and constants are all logarithms here."""

    def __init__(self, cases: list[list[Row]]) -> None:
        self.rows = [row for case in cases for row in case]
        self._sizes = np.array([len(case) for case in cases])
        self._starts = self._sizes.cumsum() - self._sizes
        self.times = np.log(np.concatenate([times_of(case) for case in cases]))
        self.losses = self.times - self._over_case(np.minimum, self.times)
        nearness = np.exp(-self.losses / 0.2)
        self._weights = nearness / self._over_case(np.add, nearness)

        self._model = load("libestimates.so")
        self._kept = (ctypes.c_char * self._model.kept_plan_size() * len(self.rows))()
        for row, kept in zip(self.rows, self._kept, strict=True):
            self._keep(row, kept)

    def _keep(self, row: Row, kept: object) -> None:
        halves, activation = (HALVES, GATE) if row["gated"] else (None, None)
        problem = nibble.Problem("sm90", *(row[name] for name in PROBLEM[:5]), halves)
        options = {name: row[name] for name in ("layout", "pdl", "range", *CONSTRAINTS)}
        structs = problem.struct, options_struct(nibble.Options(activation=activation, **options))
        if self._model.keep_plan(*map(ctypes.byref, structs), ctypes.c_int64(row["m"]), kept):
            raise ValueError(f"this plan is not legal in today's library: {row}")

    def _over_case(self, operation: np.ufunc, values: Vector) -> Vector:
        return operation.reduceat(values, self._starts).repeat(self._sizes)

    def estimates(self, constants: Vector) -> Vector:
        values, times = np.exp(constants), np.empty(len(self.rows))
        self._model.estimate_all(values.ctypes, self._kept, len(times), times.ctypes)
        return np.log(times)

    def choices(self, constants: Vector) -> NDArray[np.intp]:
        """The row of each case's first plan."""
        cases = np.split(self.estimates(constants), self._starts[1:])
        return self._starts + [case.argmin() for case in cases]

    def gradient(self, constants: Vector) -> Vector:
        """Of the likely choice's loss, in which large losses count for more, and of the errors.

        An error that a case's plans share changes no choice, and so counts for little.
        """
        estimates = self.estimates(constants)
        odds = np.exp((self._over_case(np.minimum, estimates) - estimates) / DOUBT)
        chances = odds / self._over_case(np.add, odds)
        penalties = self.losses * (1 + np.minimum(self.losses, 0.2) / 0.02)
        slopes = chances * (self._over_case(np.add, chances * penalties) - penalties) / DOUBT
        errors = estimates - self.times
        level = self._over_case(np.add, self._weights * errors)
        slopes += 2 * self._weights * (ERROR_WEIGHT * (errors - level) + LEVEL_WEIGHT * level)
        nudged = (self.estimates(constants + nudge) for nudge in 1e-4 * np.eye(len(constants)))
        return np.array([slopes @ (each - estimates) for each in nudged]) * 1e4 / len(self._sizes)

    def summary(self, constants: Vector) -> str:
        ratios = np.exp(self.losses[self.choices(constants)])
        return f"{len(ratios)} choices: mean {ratios.mean():.3f}, worst {ratios.max():.3f}"


def constants_in(source: str) -> Vector:
    return np.log([float(value) for _, value in CONSTANT.findall(source)])


def with_constants(source: str, constants: Vector) -> str:
    values = iter(np.exp(constants))
    return CONSTANT.sub(lambda found: f"COST({found[1]}, {next(values):.3g})", source)


def fit(timings: Timings, start: Vector, steps: int) -> Vector:
    """By Adam. A constant that the timings say nothing about stays where it was."""
    constants, mean, square = start.copy(), np.zeros_like(start), np.zeros_like(start)
    for step in range(steps):
        gradient = timings.gradient(constants) + 2 * MOVE_WEIGHT * (constants - start)
        mean += 0.1 * (gradient - mean)
        square += max(0.02, 1 / (step + 1)) * (gradient**2 - square)
        constants -= 0.05 * (1 - step / steps) * mean / (np.sqrt(square) + 1e-7)
    return constants


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="+", type=Path, help="from sweep.py --json")
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    rows = [row for path in arguments.sweeps for row in json.loads(path.read_text())["rows"]]
    timings, source = Timings(usable_cases(rows)), SOURCE.read_text()
    print("before,", timings.summary(constants_in(source)), flush=True)
    source = with_constants(source, fit(timings, constants_in(source), arguments.steps))
    print("after,", timings.summary(constants_in(source)))
    SOURCE.write_text(source)


if __name__ == "__main__":
    main()
