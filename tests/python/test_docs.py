"""The manual against the product."""

import re

from program import ROOT

import support_table

PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


def test_the_support_table_is_current():
    assert support_table.PAGE.read_text() == support_table.current_page(), "run support_table.py"


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in anchors, f"{page.name}: {path}#{anchor}"
