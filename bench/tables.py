"""Rewrites the tables of a page from compare.py's reports.

A table lies between the lines `<!-- table NAME -->` and `<!-- end -->`. NAME is a suite's, or
`means`. One that the reports have no rows for stays as it is. `means` lists only the
suites in the reports, so give it all of them.
"""

import argparse
import json
import re
import statistics
from pathlib import Path

import _checkout  # noqa: F401
from suites import Row
from targets import TARGETS

TABLE = re.compile(r"(?s)(<!-- table (\w+) -->\n).*?(<!-- end -->)")

# The times beside `us`, and then the peers'.
LABELS = {
    "pdl_us": "with PDL",
    "invariant_us": "batch-invariant",
    "prepared_us": "from prepared form",
    "from_16_bit_us": "from BF16",
    "skewed_us": "with skewed routing",
    "bf16_us": "with BF16 activations",
    "avx2_us": "at the `avx2` level",
    "humming": "Humming",
    "humming_token": "Humming per token",
    "deepgemm": "DeepGEMM",
    "marlin": "Marlin",
    "portable_bf16": "int8 x bf16",
    "q4_0": "q4_0 x q8_1",
    "cublas_bf16": "cuBLAS BF16",
    "cublas_fp8": "cuBLAS FP8",
    "unfused": "unfused",
    "read": "plain read",
    "copy": "plain copy",
    "limit": "limit",
    "ggml": "ggml",
}


def _line(*cells: object) -> str:
    return "|" + "".join(f" {cell} |" if cell != "" else " |" for cell in cells)


def _rounded(time: float) -> str:
    return f"{time:.1f}" if time < 99.95 else f"{time:.0f}"


def _time(row: Row | None, key: str) -> str:
    time = row and (row | row["peers"]).get(key)
    return _rounded(time) if time else ""


def suite_table(rows: list[Row]) -> list[str]:
    heights = sorted({row["m"] for row in rows})
    layers: dict[tuple[str, str], dict[int, Row]] = {}
    for row in rows:
        layout = f", {row['layout']}" if row["layout"] != "dense" else ""
        shape = f"{row['n']} x {row['k']}" if row["n"] else str(row["k"])
        layers.setdefault((shape, f"{row['weights']} x {row['acts']}{layout}"), {})[row["m"]] = row
    lines = [
        _line("N x K", "", f"M = {heights[0]}", *heights[1:]),
        "|---|---|" + "--:|" * len(heights),
    ]
    for (shape, pair), by_height in layers.items():
        for key, label in ({"us": f"**{pair}**"} | LABELS).items():
            times = [_time(by_height.get(m), key) for m in heights]
            if any(times):
                lines.append(_line(shape if key == "us" else "", label, *times))
    return lines


def means_table(rows: list[Row]) -> list[str]:
    lines = [_line("Suite", "M", "Peer", "Peer / Nibble"), "|---|---|---|--:|"]
    for target in TARGETS:
        if ratios := target.ratios_in(rows):
            name = f"`{target.suite}` {target.weights or target.acts or ''}".strip()
            heights = ", ".join(map(str, sorted({row["m"] for row in target.rows_in(rows)})))
            mean = statistics.geometric_mean(ratios)
            lines.append(_line(name, heights, LABELS[target.peer], f"{mean:.2f}"))
    return lines


def serve_table(rows: list[Row]) -> list[str]:
    lines = [
        _line("Model", "Activations", "M", "Nibble, ms", "vLLM, ms", "vLLM / Nibble"),
        "|---|---|--:|--:|--:|--:|",
    ]
    for row in rows:
        own, peer = row["us"] / 1000, row["peers"]["vllm"] / 1000
        figures = (f"{figure:.2f}" for figure in (own, peer, peer / own))
        lines.append(_line(row["weights"], row["acts"], row["m"], *figures))
    return lines


def llama_table(rows: list[Row]) -> list[str]:
    """Each mix has a row for generation and one for a prompt."""
    heights = sorted({row["m"] for row in rows})
    steps = ["A generated token" if m == 1 else f"A prompt of {m}" for m in heights]
    lines = [
        _line("Mix", *(cell for step in steps for cell in (step, "llama.cpp alone", "Ratio"))),
        "|---|" + "--:|" * 3 * len(heights),
    ]
    cells: dict[str, list[str]] = {}
    means: list[str] = []
    for m in heights:
        ratios = []
        for row in (row for row in rows if row["m"] == m):
            own, peer = row["us"] / 1000, row["peers"]["llama_cpp"] / 1000
            ratios.append(peer / own)
            figures = _rounded(own), _rounded(peer), f"{peer / own:.2f}"
            cells.setdefault(row["weights"].upper(), []).extend(figures)
        means += "", "", f"**{statistics.geometric_mean(ratios):.2f}**"
    return lines + [_line(name, *own) for name, own in (cells | {"Geometric mean": means}).items()]


def updated(page: str, rows: list[Row]) -> str:
    def table(found: re.Match[str]) -> str:
        start, name, end = found.groups()
        own = [row for row in rows if name in ("means", row["suite"])]
        if not own:
            return found[0]
        writers = {"means": means_table, "serve": serve_table, "llama": llama_table}
        write = writers.get(name, suite_table)
        return start + "\n".join([*write(own), end])

    return TABLE.sub(table, page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path, help="such as docs/performance.md")
    parser.add_argument("reports", nargs="+", type=Path, help="from compare.py --json")
    arguments = parser.parse_args()
    rows = [row for path in arguments.reports for row in json.loads(path.read_bytes())["rows"]]
    arguments.page.write_text(updated(arguments.page.read_text("utf-8"), rows), "utf-8")


if __name__ == "__main__":
    main()
