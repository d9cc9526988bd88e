"""The benchmark scripts, on the CPU with tiny shapes, and the reference's own strictness."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cliffs
import plot
import tables
import targets
from nibble.testing.reference import Expected
from workers import Failure, run_isolated

BENCH = Path(__file__).parents[2] / "bench"
TINY = ["--device", "cpu", "--shapes", "64x256", "--rotate-mb", "0", "-m", "1", "32"]


def run_script(name, report, *arguments):
    command = [sys.executable, BENCH / name, *TINY, "--json", report, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(report.read_text())


def test_compare(tmp_path):
    suites = ["dense16", "dense8", "dense4", "moe", "input", "norm", "pairs", "setup"]
    arguments = ["--suite", *suites, "--weights", "mxfp4", "bf16", "--commit", "f" * 40]
    report = run_script("compare.py", tmp_path / "report.json", *arguments)
    assert (report["commit"], report["failures"]) == ("f" * 40, [])
    assert {row["suite"] for row in report["rows"]} == set(suites)
    assert all(row["us"] > 0 for row in report["rows"])
    first = report["rows"][0]
    assert (first["weights"], first["acts"], first["m"], first["n"]) == ("mxfp4", "bf16", 1, 64)
    assert first["peers"]["cublas_bf16"] > 0
    assert "humming" in first["left_out"]  # it has no CPU kernels
    norm = next(row for row in report["rows"] if (row["suite"], row["m"]) == ("norm", 32))
    assert norm["peers"].keys() == {"unfused", "copy"}


@pytest.mark.full
def test_the_cpu_suite(tmp_path):
    report = run_script("compare.py", tmp_path / "report.json", "--suite", "cpu", "--commit", "f")
    assert (len(report["rows"]), report["failures"]) == (6, [])
    assert all("ggml" in row["peers"] | row.get("left_out", {}) for row in report["rows"])


@pytest.mark.full
def test_the_dot_suite(tmp_path):
    arguments = "--suite", "dot", "--weights", "q4_k", "--commit", "f"
    report = run_script("compare.py", tmp_path / "report.json", *arguments)
    assert (len(report["rows"]), report["failures"]) == (2, [])
    assert all(row["us"] > 0 and row["planned_us"] > 0 for row in report["rows"])


@pytest.mark.full
def test_suites_whose_peer_is_nibble(tmp_path):
    suites = "--suite", "portable8", "gguf", "gguf_small", "--weights", "int8", "q6_k", "iq2_xs"
    report = run_script("compare.py", tmp_path / "report.json", *suites, "--commit", "f")
    found = [(row["weights"], *row["peers"]) for row in report["rows"] if row["m"] == 1]
    assert found == [("int8", "portable_bf16"), ("q6_k", "read"), ("iq2_xs", "q4_0")]
    assert report["rows"][0]["peer_kernels"]["portable_bf16"].startswith("cpu")


def test_sweep(tmp_path):
    report = run_script("sweep.py", tmp_path / "report.json", "--pairs", "int4:128.fp8:128")
    cases = [("fp8_g128", m, rank) for m in (1, 32) for rank in (cliffs.DEFAULT_RANK, 0)]
    assert [(row["acts"], row["m"], row["rank"]) for row in report["rows"]] == cases
    assert all(row["us"] > 0 for row in report["rows"])


@pytest.mark.full
def test_a_sweep_of_gated_experts(tmp_path):
    arguments = "--experts", "3", "--layout", "contiguous", "--gated"
    rows = run_script("sweep.py", tmp_path / "report.json", *arguments)["rows"]
    assert [(row["experts"], row["gated"], row["us"] > 0) for row in rows] == [(3, True, True)] * 4


def test_cliffs():
    layer = {"weights": "mxfp4", "acts": "bf16", "n": 8, "k": 32}
    times = [(1, -1, 12), (1, 0, 10), (1, 1, 15), (2, -1, 11), (2, 0, 11), (4, -1, 10)]
    rows = [layer | {"m": m, "rank": rank, "us": us} for m, rank, us in times]
    assert list(cliffs.summary(rows)) == [
        "worst choice: 1.200 x the best, mxfp4.bf16 8x32 m=1; MISSED",
        "mean of 3 choices: 1.067 x the best; MISSED",
        "largest fall as M grows: 1.200, mxfp4.bf16 8x32 m=1 to 4; MISSED",
    ]


def test_the_plot_takes_the_fastest_library_and_shows_losses():
    layer = {"suite": "dense16", "weights": "mxfp4", "acts": "bf16", "us": 4}
    rows = [
        layer | {"m": 1, "peers": {"humming": 8, "cublas_bf16": 20, "read": 1}},
        layer | {"m": 1, "peers": {"humming": 32}},
        layer | {"m": 512, "peers": {"humming": 5, "cublas_bf16": 1}},
        layer | {"m": 1, "suite": "block8", "weights": "fp8_g128x128", "peers": {"deepgemm": 6}},
        layer | {"m": 1, "suite": "w4a8", "weights": "int4_g128", "peers": {}},
    ]
    dense, block = plot.plot("GPU", rows).axes
    assert block.get_title() == "block FP8 x BF16\ndense"
    assert [list(dots.get_offsets()[0]) for dots in dense.collections] == [
        [1, 2],
        [1, 8],
        [512, 0.25],
    ]
    assert list(dense.lines[0].get_ydata()) == pytest.approx([4, 0.25])
    assert dense.get_ylim()[0] < 0.25 and dense.get_ylim()[1] > 8


def test_a_target_is_a_geometric_mean():
    row = {"suite": "dense16", "weights": "mxfp4", "m": 1, "us": 2}
    rows = [row | {"peers": peers} for peers in ({"humming": 2}, {"humming": 4.5}, {})]
    assert targets.summary(rows) == [
        "dense16 all m=1..1: 1.500 x humming over 2 of 3 rows; 1.30 met"
    ]


def test_tables_replace_only_what_lies_between_their_marks():
    layer = {"suite": "w4a8", "weights": "int4", "acts": "fp8", "layout": "dense", "n": 8, "k": 64}
    rows = [
        layer | {"m": m, "us": us, "peers": {"humming": 2 * us}} for m, us in ((1, 4), (256, 600))
    ]
    old = "<!-- table w4a8 -->\nold\n<!-- end -->\ntext\n<!-- table moe -->\nkept\n<!-- end -->\n"
    assert tables.updated(old, rows).splitlines() == [
        "<!-- table w4a8 -->",
        "| N x K | | M = 1 | 256 |",
        "|---|---|--:|--:|",
        "| 8 x 64 | **int4 x fp8** | 4.0 | 600 |",
        "| | Humming | 8.0 | 1200 |",
        *old.splitlines()[2:],
    ]
    assert "| `w4a8` | 256 | Humming | 2.00 |" in tables.means_table(rows)
    step = {"weights": "llama", "acts": "bf16", "m": 1, "us": 2000, "peers": {"vllm": 3000}}
    assert tables.serve_table([step])[2:] == ["| llama | bf16 | 1 | 2.00 | 3.00 | 1.50 |"]
    mixes = [("q4_0", 1, 8e4), ("q4_0", 512, 6e5), ("q8_0", 1, 2e4), ("q8_0", 512, 6e5)]
    steps = [
        {"weights": mix, "m": m, "us": 2e4 if m == 1 else 2e5, "peers": {"llama_cpp": peer}}
        for mix, m, peer in mixes
    ]
    assert tables.llama_table(steps)[2:] == [
        "| Q4_0 | 20.0 | 80.0 | 4.00 | 200 | 600 | 3.00 |",
        "| Q8_0 | 20.0 | 20.0 | 1.00 | 200 | 600 | 3.00 |",
        "| Geometric mean | | | **2.00** | | | **3.00** |",
    ]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_failing_job_does_not_stop_the_rest():
    jobs = {"crash": lambda: os._exit(3), "raise": lambda: 1 / 0}
    results = dict(run_isolated(lambda name: jobs.get(name, int)(), [*jobs, "fine"], seconds=600))
    assert results == {
        "crash": Failure("the process ended with status 3", fatal=True),
        "raise": Failure("ZeroDivisionError: division by zero"),
        "fine": 0,
    }


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_job_that_hangs_does_not_stop_the_rest():
    results = dict(run_isolated(lambda _: signal.pause(), "ab", seconds=0.1))
    assert results == dict.fromkeys("ab", Failure("timed out", fatal=True))


@pytest.mark.parametrize("wrong", [64.02, torch.nan])
def test_the_reference_finds_one_wrong_element(wrong):
    ones = torch.ones(8, 64, dtype=torch.float64)
    want, y = Expected.product(ones, ones, 2**-12), torch.full((8, 8), 64.01)
    want.check(y)
    y[2, 5] = wrong
    with pytest.raises(AssertionError, match=r"1 of 8x8 wrong.*rows 2 \(1\); cols 5 \(1\)"):
        want.check(y)
