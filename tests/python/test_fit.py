"""The script that fits the cost model, on made-up timings."""

import dataclasses

import pytest

import cliffs
import fit
import nibble

SOURCE = fit.SOURCE.read_text()
CONSTANTS = fit.constants_in(SOURCE)


def swept(m, n=4096, k=4096, acts="bf16", experts=1):
    """Each plan takes just as long as its estimate."""
    gated, layout = experts > 1, "contiguous" if experts > 1 else "dense"
    halves, activation = (fit.HALVES, fit.GATE) if gated else (None, None)
    problem = nibble.Problem("sm90", "mxfp4", acts, n, k, experts, halves)
    case = dict(
        zip(fit.PROBLEM, ("mxfp4", acts, n, k, experts, gated, layout, False, m), strict=True)
    )
    return [
        case | dataclasses.asdict(plan) | dict.fromkeys(("us", "screened_us"), plan.estimated_us)
        for plan in nibble.plans(problem, m, layout=layout, activation=activation)[:30]
    ]


def test_it_estimates_as_the_library_does():
    timings = fit.Timings([swept(1), swept(700, acts="mxfp8"), swept(4096, experts=32)])
    assert timings.estimates(CONSTANTS) == pytest.approx(timings.times)
    assert fit.constants_in(fit.with_constants(SOURCE, CONSTANTS)) == pytest.approx(CONSTANTS)


def test_it_learns_that_a_cluster_is_slow():
    cases = [swept(m) for m in (1024, 2048, 4096, 8192)]
    for row in (row for case in cases for row in case if row["cluster_n"] == 1):
        row["us"] = row["screened_us"] = 0.8 * row["us"]
    timings = fit.Timings(cases)
    assert timings.losses[timings.choices(CONSTANTS)].max() > 0.15
    assert timings.losses[timings.choices(fit.fit(timings, CONSTANTS, 60))].max() < 0.05


def test_it_never_sees_the_unseen_shapes():
    seen = swept(1)
    assert fit.usable_cases(swept(1, *cliffs.UNSEEN_SHAPES[0]) + seen) == [seen]
