"""Describes the public names of the crosstie that is imported.

With the first release on the path, `python tests/released/surface.py` prints `frozen/surface.json`.
"""

import dataclasses
import inspect
import json
import os
import pkgutil
import re
import subprocess
import sys

EXPORTING = [
    "crosstie",
    "crosstie.backends",
    "crosstie.backends:ops",
    "crosstie.backends.simulated",
    "crosstie.plugins.files",
    "crosstie.plugins.generation",
    "crosstie.plugins.remote",
]
"""Everything in their `__all__` is public."""
DOCUMENTED = {
    "crosstie.backends": "expr.FUNCTIONS expr.Expr expr.apply expr.arg expr.cast expr.const expr.evaluate",
    "crosstie.backends.reference.device": "ReferenceDevice",
    "crosstie.conformance.certify": "certify Options",
    "crosstie.conformance.pytest_plugin": "suite",
    "crosstie.core.graph": "Node Op",
    "crosstie.core.ops": "Map Softmax",
    "crosstie.core.registry": "registry",
    "crosstie.core.rules": "Replace rule",
    "crosstie.core.tensor": "emit",
    "crosstie.plugins.architectures": "Architecture",
    "crosstie.plugins.architectures.attention": "head_size read_attention",
    "crosstie.plugins.architectures.feed_forward": "read_dense",
    "crosstie.plugins.architectures.model": "Block",
    "crosstie.plugins.architectures.rope": "read_rope",
    "crosstie.plugins.architectures.tiny": "write_tiny",
    "crosstie.plugins.architectures.weights": "Weights decoder",
    "crosstie.plugins.cli.options": "takes_a_model",
}
"""The other names that the release's docs and examples use."""
HANDED_OUT = {"Engine", "Jitted", "Pending", "Plan", "Request", "Storage"}
"""Only crosstie makes these, so their constructors and undocumented fields are its own."""
COMMANDS = ["bench", "conform", "devices", "matrix", "new-backend", "plan", "run", "serve"]


def parameters(function):
    """Each as its name, its kind, and its default: "required", a plain value's repr, or "optional"."""

    def default(value):
        plain = value is None or isinstance(value, bool | int | float | str)
        return "required" if value is inspect.Parameter.empty else repr(value) if plain else "optional"

    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[each.name, each.kind.name, default(each.default)] for each in found]


def members(kind):
    """Its public methods, operators, properties and fields, with those of its bases in crosstie."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("crosstie")]
    names = {name for base in own for name, value in vars(base).items() if name[0] != "_" or _is_operator(name, value)}
    if dataclasses.is_dataclass(kind):
        fields = {field.name for field in dataclasses.fields(kind)}
        return names - fields if kind.__name__ in HANDED_OUT else names | fields
    return names


def _is_operator(name, value):
    machinery = re.search("init|new|state|attr|reduce|repr|getnewargs|subclasshook|replace|__del__", name)
    return name.startswith("__") and inspect.isfunction(value) and not machinery


def describe():
    paths = [f"{module}:{name}" for module, names in DOCUMENTED.items() for name in names.split()]
    for module in EXPORTING:
        paths += [f"{module}{'.' if ':' in module else ':'}{name}" for name in pkgutil.resolve_name(module).__all__]
    surface = {}
    for path in sorted(paths):
        value = pkgutil.resolve_name(path)
        own = getattr(value, "__module__", "").startswith("crosstie")
        made_by_users = inspect.isclass(value) and value.__name__ not in HANDED_OUT
        surface[path] = parameters(value) if own and (inspect.isfunction(value) or made_by_users) else None
        for name in sorted(members(value)) if own and inspect.isclass(value) else ():
            member = getattr(value, name, None)
            surface[f"{path}.{name}"] = parameters(member) if inspect.isroutine(member) else None
    return surface


def flags(command):
    environment = os.environ | {"COLUMNS": "200", "NO_COLOR": "1", "TERM": "dumb"}
    text = subprocess.check_output([sys.executable, "-m", "crosstie", command, "--help"], text=True, env=environment)
    # An option starts its line, and two spaces part it from its description.
    options = re.findall(r"^  (-.*?)(?:  |$)", text, re.M)
    return sorted({flag for option in options for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", option)})


if __name__ == "__main__":
    record = {"version": 1, "names": describe(), "flags": {command: flags(command) for command in COMMANDS}}
    print(re.sub(r'(?<=[{ ])("crosstie[.:]|"flags")', r"\n\1", json.dumps(record)).replace(" \n", "\n"))
