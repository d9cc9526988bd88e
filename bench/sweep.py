"""Times legal plans one by one, beside the cost model's estimate of each."""

import argparse
import dataclasses
import itertools
import sys
from typing import Any, NamedTuple

import _checkout  # noqa: F401
import cliffs
import nibble
import timing
from cases import HEIGHTS, SHAPES, Layer, batch_of, common_arguments, data_of, describe_device, save
from nibble import Encoding
from workers import CORES, Failure, in_new_process, run_isolated

CONSTRAINTS = ("kernel", "block_m", "block_n", "block_k", "stages", "split_k", "cluster_n")


class Trial(NamedTuple):
    layer: Layer
    m: int
    rank: int
    plan: nibble.Plan
    options: nibble.Options


def pair(text: str) -> tuple[Encoding, Encoding]:
    """Such as "mxfp4.bf16", or "int4:128.fp8:128" with groups."""
    weights, acts = (part.partition(":") for part in text.split("."))
    return Encoding(weights[0], int(weights[2] or 0)), Encoding(acts[0], int(acts[2] or 0))


def parse_arguments() -> argparse.Namespace:
    parser = common_arguments(__doc__)
    add = parser.add_argument
    add("--pairs", nargs="+", type=pair, default=[pair("mxfp4.bf16")], help=pair.__doc__)
    add("--top", type=int, default=8, help="plans per case, best estimate first; 0 for all (8)")
    add("--layout", default="dense", help="with one expert")
    add("--cliffs", action="store_true", help="twelve real shapes, and M from 1 to 8192")
    add("--pdl", action="store_true")
    add("--show", type=int, help="print only this many of a case's fastest plans")
    for name in CONSTRAINTS:
        kind = str if name == "kernel" else int
        add(
            f"--{name.replace('_', '-')}", nargs="+", type=kind, help="only plans with one of these"
        )
    arguments = parser.parse_args()
    if arguments.cliffs:
        arguments.shapes = arguments.shapes or cliffs.FITTING_SHAPES + cliffs.OTHER_SHAPES
        arguments.m = arguments.m or cliffs.HEIGHTS
    return arguments


def list_trials(arguments: argparse.Namespace) -> list[Trial]:
    trials = []
    wanted = {name: values for name in CONSTRAINTS if (values := getattr(arguments, name))}
    options = nibble.Options(layout=arguments.layout, pdl=arguments.pdl)
    for (weights, acts), (n, k) in itertools.product(arguments.pairs, arguments.shapes or SHAPES):
        layer = Layer(arguments.device, weights, acts, n, k, arguments.rotate_mb << 20)
        data = data_of(dataclasses.replace(layer, rotation_bytes=0))
        for m in arguments.m or HEIGHTS:
            matching = [
                Trial(layer, m, rank, plan, options | plan.constraints | nibble.Options(max_m=m))
                for rank, plan in enumerate(data.plans(m, **options))
                if all(getattr(plan, name) in values for name, values in wanted.items())
            ]
            if arguments.cliffs:
                [op] = data.ops(**options)
                trials.append(Trial(layer, m, cliffs.DEFAULT_RANK, op.plan(m), options))
            trials += matching[: arguments.top or None]
    return trials


def compile_trial(trial: Trial) -> None:
    data_of(dataclasses.replace(trial.layer, rotation_bytes=0)).ops(**trial.options)


def measure(trial: Trial) -> float:
    timing.enter(trial.layer.device)
    data = data_of(trial.layer)
    work = batch_of(data, trial.m).work(data.ops(**trial.options))
    work.verify()
    return timing.interleaved({"us": timing.Replay(work, trial.layer.device)})["us"]


def print_case(results: list[tuple[Trial, float]], show: int | None) -> None:
    first, first_us = results[0]
    fastest = sorted(results, key=lambda result: result[1])
    print(
        f"{first.layer} m={first.m}: first choice takes {first_us / fastest[0][1]:.2f} x the best"
    )
    for trial, us in fastest[:show]:
        print(f"{us:9.2f} est {trial.plan.estimated_us:8.2f} #{trial.rank:<3} {trial.plan}")
    sys.stdout.flush()


def main() -> int:
    arguments = parse_arguments()
    seconds = arguments.timeout
    found = in_new_process(
        lambda: (describe_device(arguments.device), list_trials(arguments)), 10 * seconds
    )
    if isinstance(found, Failure):
        sys.exit(found.reason)
    device, trials = found
    print(f"{device['device']}: {len(trials)} plans, times in microseconds", flush=True)
    for _ in run_isolated(compile_trial, trials, seconds, CORES):
        pass  # a plan that does not compile is reported when its turn comes

    report: dict[str, Any] = {**device, "rows": []}
    outcomes = run_isolated(measure, trials, seconds)
    for (layer, m), case in itertools.groupby(outcomes, key=lambda outcome: outcome[0][:2]):
        results = []
        for trial, result in case:
            row: dict[str, Any] = {"weights": str(layer.weights), "acts": str(layer.acts), "m": m}
            row |= {"n": layer.n, "k": layer.k, "layout": arguments.layout, "pdl": arguments.pdl}
            row |= {"rank": trial.rank, **dataclasses.asdict(trial.plan)}
            if isinstance(result, Failure):
                print(f"FAILED {layer} m={m} {trial.plan}: {result.reason}", flush=True)
                report["rows"].append(row | {"failure": result.reason})
            else:
                results.append((trial, result))
                report["rows"].append(row | {"us": result})
        save(report, arguments.json)
        if results:
            print_case(results, arguments.show)
    for line in cliffs.summary(report["rows"]):
        print(line)
    return any("failure" in row for row in report["rows"])


if __name__ == "__main__":
    sys.exit(main())
