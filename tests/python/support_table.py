"""Rewrites the table of pairs in docs/api.md from the library's support query."""

import re

from cli.program import ROOT, run_json

PAGE = ROOT / "docs" / "api.md"


def table():
    rows = {}
    targets = run_json("info")["targets"]
    for target, pairs in targets.items():
        for weights, acts in pairs.items():
            rows.setdefault((weights, tuple(acts)), []).append(target)
    merged = {}
    for (weights, acts), where in rows.items():
        where = "all" if len(where) == len(targets) else " ".join(where)
        merged.setdefault((" ".join(f"`{name}`" for name in acts), where), []).append(
            f"`{weights}`"
        )
    lines = [f"| {' '.join(names)} | {acts} | {where} |" for (acts, where), names in merged.items()]
    return "\n".join(["| Weights | Activations | Targets |", "|---|---|---|", *lines, ""])


def current_page():
    page, count = re.subn(r"\| Weights \| Activations \|.*\n(\|.*\n)+", table(), PAGE.read_text())
    assert count == 1
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page())
