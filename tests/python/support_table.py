"""Rewrites the table of pairs in docs/api.md from the library's support query."""

import re

from cli.program import ROOT, run_json

PAGE = ROOT / "docs" / "api.md"


def table():
    rows = {}
    first, *others = run_json("info")["targets"].values()
    assert all(pairs == first for pairs in others), "the table needs a column of targets"
    for weights, acts in first.items():
        rows.setdefault(" ".join(f"`{name}`" for name in acts), []).append(f"`{weights}`")
    lines = [f"| {' '.join(names)} | {acts} |" for acts, names in rows.items()]
    return "\n".join(["| Weights | Activations |", "|---|---|", *lines, ""])


def current_page():
    page, count = re.subn(r"\| Weights \| Activations \|.*\n(\|.*\n)+", table(), PAGE.read_text())
    assert count == 1
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page())
