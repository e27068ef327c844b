"""MkDocs hooks. The site has the repository's layout, so that one link works in both, and an API reference besides."""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
SOURCES = ("README.md", "CONTRIBUTING.md", "LICENSE", "docs/*.md", "docs/*.png", "docs/*.svg", "docs/*.css")
EXAMPLES = ("examples/**/*.md", "examples/**/*.py", "examples/**/*.kernel")
MODULES = (
    "crosstie",
    "crosstie.array_api",
    "crosstie.plugins.generation",
    "crosstie.plugins.files",
    "crosstie.plugins.onnx",
    "crosstie.plugins.torch",
    "crosstie.backends",
    "crosstie.backends.ops",
    "crosstie.backends.generator",
)
LISTED_IN = {"crosstie": "crosstie.core.public"}
"""Where a module's `__all__` is, if it is not in the module."""


class PlainDocstrings(griffe.Extension):
    """Docstrings are plain text with code in backticks, so `x[*batch, n]` is no markup, and `>>>` starts an example."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = "\n\n".join(map(_as_markdown, obj.docstring.value.split("\n\n")))


def _as_markdown(paragraph):
    if paragraph.startswith(">>>"):
        return f"```pycon\n{paragraph}\n```"
    if paragraph.startswith("    "):
        return paragraph
    return re.sub(r"(`[^`]*`)|([*\[\]])", lambda found: found[1] or "\\" + found[2], paragraph)


def on_config(config):
    (section,) = (entry["API reference"] for entry in config.nav if "API reference" in entry)
    section[:] = [{name: f"reference/{name}.md"} for name in MODULES]


def on_files(files, config):
    themes = [file for file in files if file.src_dir != config.docs_dir]
    paths = (path.relative_to(ROOT).as_posix() for pattern in (*SOURCES, *EXAMPLES) for path in ROOT.glob(pattern))
    pages = [File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths]
    reference = [
        File.generated(config, f"reference/{name}.md", content=f"# {name}\n\n::: {LISTED_IN.get(name, name)}\n")
        for name in MODULES
    ]
    return Files([*themes, *pages, *reference])


def on_page_markdown(markdown, **_):
    """A site has no page for a folder, so a link to a folder of examples leads to the list of them."""
    return re.sub(r"\]\(((?:\.\./)?examples)(?:/[\w-]+)?\)", r"](\1/README.md)", markdown)
