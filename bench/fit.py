"""Fits the constants of src/plan/fitted_costs.inc to the kept timings, and rewrites them there."""

import argparse
import ctypes
import json
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import _checkout  # noqa: F401
import cliffs
import kept_timings
import nibble
from cases import GATE, HALVES
from nibble._binding.library import load
from nibble._binding.planning import options_struct
from suites import Row

Vector = NDArray[np.float64]

SOURCE = Path(__file__).parents[1] / "src/plan/fitted_costs.inc"
CONSTANT = re.compile(r"(?m)^COST\((\w+), (.+?)\)")

DOUBT = 0.015  # estimates this near each other are about as likely to be chosen
ERROR_WEIGHT, LEVEL_WEIGHT, MOVE_WEIGHT = 12.0, 2.0, 3e-5


def is_unseen(case: Row) -> bool:
    """Such a case judges the fit, and takes no part in it."""
    return (case["n"], case["k"]) in cliffs.UNSEEN_SHAPES


class Timings:
    """Times, estimates and constants are all logarithms here."""

    def __init__(self, cases: list[Row]) -> None:
        self.plans = [(case, plan) for case in cases for plan in case["us"]]
        self._sizes = np.array([len(case["us"]) for case in cases])
        self._starts = self._sizes.cumsum() - self._sizes
        self.times = np.log([case["us"][plan] for case, plan in self.plans])
        self.losses = self.times - self._over_case(np.minimum, self.times)
        nearness = np.exp(-self.losses / 0.2)
        self._weights = nearness / self._over_case(np.add, nearness)

        self._model = load("libestimates.so")
        self._kept = (ctypes.c_char * self._model.kept_plan_size() * len(self.plans))()
        for (case, plan), kept in zip(self.plans, self._kept, strict=True):
            self._keep(case, plan, kept)

    def _keep(self, case: Row, plan: str, kept: object) -> None:
        halves, activation = (HALVES, GATE) if case["gated"] else (None, None)
        n, k, experts = (case[name] for name in ("n", "k", "experts"))
        problem = nibble.Problem("sm90", case["weights"], case["acts"], n, k, experts, halves)
        options = nibble.Options(activation=activation, layout=case["layout"], pdl=case["pdl"])
        structs = problem.struct, options_struct(options | kept_timings.constraints_of(plan))
        if self._model.keep_plan(*map(ctypes.byref, structs), ctypes.c_int64(case["m"]), kept):
            raise ValueError(f"{plan} is no longer legal: sweep {problem} m={case['m']} again")

    def _over_case(self, operation: np.ufunc, values: Vector) -> Vector:
        return operation.reduceat(values, self._starts).repeat(self._sizes)

    def estimates(self, constants: Vector) -> Vector:
        values, times = np.exp(constants), np.empty(len(self.plans))
        self._model.estimate_all(values.ctypes, self._kept, len(times), times.ctypes)
        return np.log(times)

    def choices(self, constants: Vector) -> NDArray[np.intp]:
        """The index of each case's first plan."""
        cases = np.split(self.estimates(constants), self._starts[1:])
        return self._starts + [case.argmin() for case in cases]

    def gradient(self, constants: Vector, free: list[int]) -> Vector:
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
        gradient = np.zeros_like(constants)
        for i in free:
            nudged = self.estimates(constants + 1e-4 * np.eye(len(constants))[i])
            gradient[i] = slopes @ (nudged - estimates) * 1e4 / len(self._sizes)
        return gradient

    def summary(self, constants: Vector) -> str:
        ratios = np.exp(self.losses[self.choices(constants)])
        return f"{len(ratios)} choices: mean {ratios.mean():.3f}, worst {ratios.max():.3f}"


def constants_in(source: str) -> Vector:
    return np.log([float(value) for _, value in CONSTANT.findall(source)])


def with_constants(source: str, constants: Vector) -> str:
    values = iter(np.exp(constants))
    return CONSTANT.sub(lambda found: f"COST({found[1]}, {next(values):.3g})", source)


def fit(timings: Timings, start: Vector, steps: int, free: Iterable[int] = ()) -> Vector:
    """By Adam. A constant that the timings say nothing about stays where it was."""
    free = list(free) or list(range(len(start)))
    constants, mean, square = start.copy(), np.zeros_like(start), np.zeros_like(start)
    for step in range(steps):
        gradient = timings.gradient(constants, free) + 2 * MOVE_WEIGHT * (constants - start)
        mean += 0.1 * (gradient - mean)
        square += max(0.02, 1 / (step + 1)) * (gradient**2 - square)
        constants -= 0.05 * (1 - step / steps) * mean / (np.sqrt(square) + 1e-7)
    return constants


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sweeps", nargs="*", type=Path, help="from sweep.py --json, to add to the kept timings")
    add("--steps", type=int, default=300, help="of the fit; 0 only judges the constants (300)")
    add("--constants", default="", metavar="PATTERN", help="fits only those that it matches")
    arguments = parser.parse_args()
    for path in arguments.sweeps:
        kept_timings.add(kept_timings.cases_of_sweep(json.loads(path.read_text())["rows"]))
    cases, source = kept_timings.read(), SOURCE.read_text()
    seen = Timings([case for case in cases if not is_unseen(case)])
    unseen = Timings([case for case in cases if is_unseen(case)])
    before = constants_in(source)
    names = [name for name, _ in CONSTANT.findall(source)]
    free = [i for i, name in enumerate(names) if re.search(arguments.constants, name)]
    if not free:
        parser.error(f"no constant's name matches {arguments.constants}")
    source = with_constants(source, fit(seen, before, arguments.steps, free))
    for when, constants in ("before", before), ("after", constants_in(source)):
        print(f"{when}: {seen.summary(constants)}; unseen, {unseen.summary(constants)}")
    SOURCE.write_text(source)


if __name__ == "__main__":
    main()
