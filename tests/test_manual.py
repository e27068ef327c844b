"""The manual's links lead somewhere, and the examples that a newcomer meets first run."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def anchors(page):
    found = tokens(page)
    titles = (found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def blocks(page, language):
    return [token.content for token in tokens(ROOT / page) if token.type == "fence" and token.info == language]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_link_has_its_file_and_heading(page):
    links = (
        child.attrs.get("href") or child.attrs.get("src") for each in tokens(page) for child in each.children or ()
    )
    for link in (link for link in links if link and "://" not in link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_plan_that_is_walked_through_is_the_one_that_is_made(capsys):
    def without_serials(text):
        return re.sub(r"\bt\d+", "t", text)

    exec(*blocks("docs/README.md", "python"), {})
    assert without_serials(capsys.readouterr().out) == without_serials(*blocks("docs/README.md", "text"))


def test_the_readmes_array_program_runs(capsys):
    exec(blocks("README.md", "python")[0], {})
    assert "[[0.25 0.25 0.25 0.25]" in capsys.readouterr().out


@pytest.mark.slow
def test_the_readmes_pytorch_module_runs(capsys):
    pytest.importorskip("torch")
    exec(blocks("README.md", "python")[1], {})
    assert capsys.readouterr().out.startswith("tensor([[")
