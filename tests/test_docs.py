"""The manual's links lead somewhere, and its reference says what the code does."""

import re
import runpy

import pytest
from harness import REPOSITORY

PAGES = [*REPOSITORY.glob("*.md"), *sorted((REPOSITORY / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ +(.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    found = re.findall(r'\]\(([^)\s]+)\)|src="([^"]+)"', re.sub(r"`[^`\n]*`", "", prose(page)))
    return [link for link in map("".join, found) if not re.match("https?:", link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_leads_to_every_page_and_every_picture_is_shown():
    from_readme = {link.partition("#")[0] for link in links(REPOSITORY / "README.md")}
    assert {f"docs/{page.name}" for page in PAGES if page.parent.name == "docs"} <= from_readme
    shown = {(page.parent / link).resolve() for page in PAGES for link in links(page)}
    assert set((REPOSITORY / "docs/images").iterdir()) <= shown


def test_the_reference_is_current_and_describes_every_key():
    maker = runpy.run_path(REPOSITORY / "docs/make_reference.py")
    assert maker["PAGE"].read_text() == maker["page"](), "run: python docs/make_reference.py"
    assert [key for key, _, meaning in maker["profile_keys"]() if not meaning or meaning.startswith("It is one")] == []
