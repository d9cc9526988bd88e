"""Plots time against M from compare.py's JSON: one panel for each shape of the dense16 suite."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

Row = dict[str, Any]
PEERS = {"humming": ("Humming", "#e69f00"), "cublas_bf16": ("cuBLAS BF16", "#009e73")}
WEIGHT_BYTES = 17 / 32  # of MXFP4, with its scales


def roofline_us(row: Row, report: dict[str, Any]) -> float:
    m, n, k = row["m"], row["n"], row["k"]
    moved = n * k * WEIGHT_BYTES + 2 * m * (n + k)
    return float(1e6 * max(moved / report["bytes_per_second"], 2 * m * n * k / report["flops"]))


def draw(axes: Axes, rows: list[Row], report: dict[str, Any]) -> None:
    heights = [row["m"] for row in rows]
    axes.loglog(
        heights, [row["us"] for row in rows], "o-", color="#0072b2", label="Nibble", zorder=3
    )
    for peer, (label, colour) in PEERS.items():
        if points := [(row["m"], row["peers"][peer]) for row in rows if peer in row["peers"]]:
            axes.loglog(*zip(*points, strict=True), ".-", color=colour, label=label)
    if "flops" in report:
        curve = [rows[0] | {"m": heights[-1] ** (i / 64)} for i in range(65)]
        times = [roofline_us(row, report) for row in curve]
        axes.loglog([row["m"] for row in curve], times, "--", color="grey", label="Roofline")
    axes.set(title=f"N x K = {rows[0]['n']} x {rows[0]['k']}", xlabel="M")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)


def plot(report: dict[str, Any]) -> Figure:
    shapes: dict[tuple[int, int], list[Row]] = {}
    for row in sorted(report["rows"], key=lambda row: row["m"]):
        if (row["suite"], row["weights"]) == ("dense16", "mxfp4"):
            shapes.setdefault((row["n"], row["k"]), []).append(row)
    if not shapes:
        sys.exit("the report has no mxfp4 rows of the dense16 suite")
    figure = Figure(figsize=(3.8 * len(shapes), 3.6), layout="constrained")
    panels = figure.subplots(ncols=len(shapes), squeeze=False)[0]
    for axes, rows in zip(panels, shapes.values(), strict=True):
        draw(axes, rows, report)
    panels[0].set_ylabel("microseconds (lower is better)")
    panels[0].legend()
    figure.suptitle(f"MXFP4 x BF16 on {report['device']}")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="from compare.py --json")
    parser.add_argument("image", type=Path, help="such as docs/speed.svg")
    arguments = parser.parse_args()
    plot(json.loads(arguments.report.read_bytes())).savefig(arguments.image)


if __name__ == "__main__":
    main()
