"""Every link in the manual leads somewhere, and its index lists every page."""

import re

import pytest

from support.shell import REPOSITORY

DOCS = REPOSITORY / "docs"
PAGES = sorted([*REPOSITORY.glob("*.md"), *DOCS.rglob("*.md")])


def prose_of(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.S | re.M)


def links_in(page):
    """Yields the file and the anchor of each link within the repository."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose_of(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links_lead_somewhere(page):
    broken = [
        (file.name, anchor)
        for file, anchor in links_in(page)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    listed = {file for file, _ in links_in(DOCS / "README.md")}
    assert set(DOCS.resolve().rglob("*.md")) - listed == {DOCS.resolve() / "README.md"}
