"""`crosstie new-backend`."""

import re
import tempfile
from enum import StrEnum
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from crosstie.core.contract.device import CONTRACT_VERSION
from crosstie.core.errors import Error
from crosstie.core.registry import registry

_TEMPLATES = Path(__file__).with_name("templates")
MAX_NAME = 32


class Kind(StrEnum):
    NUMPY = "numpy"
    KERNELS = "kernels"
    GRAPH = "graph"


_LAYERS = {Kind.NUMPY: ("numpy",), Kind.KERNELS: ("kernels",), Kind.GRAPH: ("numpy", "graph")}
"""The folders of templates after the common one. A later folder's file replaces an earlier one's."""


def write_package(name: str, parent: Path, kind: Kind = Kind.NUMPY) -> Path:
    """Write the package into a new folder of this name: all of it, or nothing."""
    if len(name) > MAX_NAME or not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name):
        raise Error(
            f"{name!r} cannot name a backend: use up to {MAX_NAME} letters and digits, "
            "with a letter first and single - or _ between words"
        )
    folder, words = parent / name, re.split("[-_]", name.lower())
    if folder.is_symlink() or (folder.exists() and (not folder.is_dir() or any(folder.iterdir()))):
        raise Error(f"{folder} already exists; move it away, or choose another name")
    plugins = dict(registry().manager.list_name_plugin())
    if name.lower() in {*plugins, *registry().failures, *(backend.name.lower() for backend in registry().backends())}:
        raise Error(f"an installed backend or plugin is already called {name.lower()!r}; choose another name")
    names = {
        "name": name.lower(),
        "module": "_".join(["crosstie", *words]),
        "Class": "".join(map(str.capitalize, words)) + "Device",
        "contract": CONTRACT_VERSION,
        "dependencies": ', "pyopencl>=2025.1"' if kind is Kind.KERNELS else "",
    }
    with tempfile.TemporaryDirectory(dir=parent, prefix=".") as scratch:
        draft = Path(scratch, name)
        for layer in (_TEMPLATES / each for each in ("common", *_LAYERS[kind])):
            for source in layer.rglob("*.in"):
                target = draft / source.relative_to(layer).as_posix().replace("package/", f"src/{names['module']}/")
                target.parent.mkdir(parents=True, exist_ok=True)
                target.with_suffix("").write_text(Template(source.read_text("utf-8")).substitute(names), "utf-8")
        draft.replace(folder)
    return folder


def new_backend(
    name: Annotated[str, typer.Argument(help="The name that --device will take.")],
    kind: Annotated[
        Kind, typer.Option(help="Start from primitives in numpy, the kernel generator, or a graph compiler.")
    ] = Kind.NUMPY,
) -> None:
    """Write an installable backend, with its tests, into ./NAME."""
    folder = write_package(name, Path(), kind)
    print(
        f"Wrote {folder}/. In the environment that has crosstie:\n\n"
        f"  pip install -e './{folder}[test]'\n"
        f"  crosstie conform --device {name.lower()} --quick\n\n"
        f"{folder}/README.md says what to change first."
    )
