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


def found_in(pattern, *folders):
    texts = (path.read_text("utf-8") for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return {found for text in texts for found in re.findall(pattern, text)}


def test_one_page_lists_the_environment_variables():
    product, tests = (ROOT / "docs/environment.md").read_text("utf-8").split("## For the project's tests")
    of_product, of_tests = (set(re.findall(r"`([A-Z][A-Z_]+)`", part)) for part in (product, tests))
    source, ours = ("core", "backends", "plugins", "conformance"), r"\bCROSSTIE_[A-Z_]+"
    lines = found_in(r"(?m)(?:\benviron\b|getenv|envvar|environment\[|environment =|_VARIABLES =).*$", *source)
    lines |= found_in(r"_WORKER_DEFAULTS = \{[^}]*", *source)
    others = {name for line in lines for name in re.findall(r'"([A-Z][A-Z_]+)"', line)}
    assert of_product - {"CUDA_VISIBLE_DEVICES"} == found_in(ours, *source) | others
    assert of_tests == found_in(ours, "tests") - of_product


@pytest.mark.parametrize("page", ["arrays.md", "compiling.md", "splitting.md"])
def test_the_examples_for_array_programs_run(page, capsys):
    examples = blocks(f"docs/{page}", "python")
    for example in examples:
        exec(example, {})
    assert examples and len(capsys.readouterr().out.splitlines()) >= "".join(examples).count("print(")


def test_the_plan_that_is_walked_through_is_the_one_that_is_made(capsys):
    def without_serials(text):
        return re.sub(r"\bt\d+", "t", text)

    exec(*blocks("docs/README.md", "python"), {})
    assert without_serials(capsys.readouterr().out) == without_serials(*blocks("docs/README.md", "text"))


def test_the_readmes_array_program_runs(capsys):
    exec(blocks("README.md", "python")[0], {})
    assert "[[0.25 0.25 0.25 0.25]" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/pytorch.md"])
def test_the_pytorch_module_runs(page, capsys):
    pytest.importorskip("torch")
    exec(blocks(page, "python")[-1], {})
    assert capsys.readouterr().out.startswith("tensor([[")


@pytest.mark.slow
def test_the_onnx_model_runs(capsys):
    pytest.importorskip("onnx")
    exec(*blocks("docs/onnx.md", "python"), {})
    assert capsys.readouterr().out == "['last_hidden_state'] (1, 3, 384)\n"
