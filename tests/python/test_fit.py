"""The script that fits the cost model, and the timings that it keeps."""

import dataclasses

import numpy as np
import pytest

import cliffs
import fit
import kept_timings
import nibble

SOURCE = fit.SOURCE.read_text()
CONSTANTS = fit.constants_in(SOURCE)


def swept(m, n=4096, k=4096, acts="bf16", experts=1):
    """Each plan takes just as long as its estimate."""
    gated, layout = experts > 1, "contiguous" if experts > 1 else "dense"
    halves, activation = (fit.HALVES, fit.GATE) if gated else (None, None)
    problem = nibble.Problem("sm90", "mxfp4", acts, n, k, experts, halves)
    values = "mxfp4", acts, n, k, experts, gated, layout, False, "", m
    case = dict(zip(kept_timings.PROBLEM, values, strict=True))
    return [
        case | dataclasses.asdict(plan) | dict.fromkeys(("us", "screened_us"), plan.estimated_us)
        for plan in nibble.plans(problem, m, layout=layout, activation=activation)[:30]
    ]


def timings_of(rows):
    return fit.Timings(kept_timings.cases_of_sweep(rows))


def test_it_estimates_as_the_library_does():
    timings = timings_of(swept(1) + swept(700, acts="mxfp8") + swept(4096, experts=32))
    assert timings.estimates(CONSTANTS) == pytest.approx(timings.times, abs=5e-4)  # four digits
    assert fit.constants_in(fit.with_constants(SOURCE, CONSTANTS)) == pytest.approx(CONSTANTS)


def test_it_learns_that_a_cluster_is_slow():
    rows = [row for m in (1024, 2048, 4096, 8192) for row in swept(m)]
    for row in (row for row in rows if row["cluster_n"] == 1):
        row["us"] = row["screened_us"] = 0.8 * row["us"]
    timings = timings_of(rows)
    assert timings.losses[timings.choices(CONSTANTS)].max() > 0.15
    assert timings.losses[timings.choices(fit.fit(timings, CONSTANTS, 60))].max() < 0.05


def test_a_new_sweep_replaces_only_its_own_cases(tmp_path):
    path = tmp_path / "kept.jsonl"
    path.touch()
    kept_timings.add(kept_timings.cases_of_sweep(swept(1) + swept(64)), path)
    kept_timings.add(kept_timings.cases_of_sweep(swept(64)[:3]), path)
    assert [(case["m"], len(case["us"])) for case in kept_timings.read(path)] == [(1, 30), (64, 3)]


def test_the_planner_chooses_well_on_shapes_that_it_was_not_fitted_to():
    timings = fit.Timings([case for case in kept_timings.read() if fit.is_unseen(case)])
    assert np.exp(timings.losses[timings.choices(CONSTANTS)]).mean() <= cliffs.MEAN_LOSS
