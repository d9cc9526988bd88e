"""Host microseconds that an eager call takes beyond the library's own function.

On a GPU, it fails if a call is over the budget.
"""

import argparse
import contextlib
import functools
import json
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

import _checkout  # noqa: F401
import nibble
from nibble._binding.runs import Runnable
from nibble.testing.samples import Sampler

BUDGET_US = 15
CALLS = 20  # too few to fill a GPU's queue


def _round_us(call: Callable[[], object], device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - started) * 1e6 / CALLS


def _added_us(call: Callable[[], object], device: str, rounds: int) -> float:
    """From the quickest of many short rounds, which other processes disturb least."""
    bare: list[float] = []

    def time_the_function(_: object, function: Callable[..., int], *arguments: object) -> None:
        bare.extend(_round_us(lambda: function(*arguments), device) for _ in range(rounds))

    def timed_run(operation: Runnable) -> Callable[..., None]:
        return functools.partial(time_the_function, None, vars(operation)["_library_run"])

    with contextlib.ExitStack() as stack:
        stack.enter_context(
            mock.patch.object(Runnable, "_library_run", property(timed_run), create=True)
        )
        for module in ("quantizer", "norm"):
            stack.enter_context(mock.patch(f"nibble.{module}.launch", time_the_function))
        call()
    return min(_round_us(call, device) for _ in range(rounds)) - min(bare)


def cases(device: str) -> dict[str, Callable[[], object]]:
    sample = Sampler(device)
    options: dict[str, Any] = {"max_m": 1, "cpu_threads": 1}
    x, bias = sample.normal(1, 32).bfloat16(), sample.normal(16).bfloat16()
    linear = nibble.nn.Linear(nibble.pack(sample.weights("mxfp4", 16, 32)), bias, **options)
    op = nibble.prepare(nibble.pack(sample.weights("mxfp4", 16, 32), "mxfp8"), **options)
    quantizer = nibble.Quantizer("mxfp8", device, consumer=op)
    prepared = quantizer.prepared(x)
    moe = nibble.nn.MoE(
        nibble.pack([sample.weights("mxfp4", 64, 32)] * 2, halves="split"),
        nibble.pack([sample.weights("mxfp4", 32, 32)] * 2),
        1,
        gate_up_bias=sample.normal(2, 64),
        down_bias=sample.normal(2, 32),
        activation="swiglu",
        **options,
    )
    logits = sample.normal(1, 2)
    norm = nibble.Norm(32, device, dtype=torch.bfloat16, mixing="add", quantizer=quantizer)
    return {
        "Op": lambda: linear.op(x),
        "Op, prepared x": lambda: op(prepared, bias=bias),
        "MoE": lambda: moe.op(x, logits=logits),
        "Quantizer": lambda: quantizer(x),
        "Quantizer, prepared": lambda: quantizer.prepared(x),
        "Norm": lambda: norm(x, x),
        "nn.Linear": lambda: linear(x),
        "nn.MoE": lambda: moe(x, logits=logits),
    }


def measure(device: str, rounds: int = 300) -> dict[str, float]:
    return {name: round(_added_us(call, device, rounds), 1) for name, call in cases(device).items()}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args(arguments).device
    added = measure(device)
    print(json.dumps(added))
    over = [name for name, us in added.items() if us > BUDGET_US]
    if over and device != "cpu":
        sys.exit(f"over the budget of {BUDGET_US} microseconds: {', '.join(over)}")


if __name__ == "__main__":
    main(sys.argv[1:])
