import dataclasses
import inspect
import json
import pkgutil
from pathlib import Path

import pytest

from tests.released.surface import flags, parameters

RELEASED = json.loads((Path(__file__).parent / "frozen/surface.json").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def broken_call(old, new):
    """How a call that fitted the old parameters may fail on the new ones. Empty when none can."""
    kinds = {kind for _, kind, _ in new}
    by_place = [each for each in new if each[1] in POSITIONAL]
    by_name = {each[0]: each for each in new if each[1] in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")}
    kept = []
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in kinds:
                return f"it no longer takes *{name}"
            continue
        at_place = by_place[place] if place < len(by_place) else None
        now = at_place if kind == "POSITIONAL_ONLY" or name == "self" else by_name.get(name)
        if now is None or (kind in POSITIONAL and now is not at_place):
            return f"{name} is gone, or has moved"
        if default != "required" and now[2] == "required":
            return f"{name} is now required"
        # None and a new object are ways to say that the function decides.
        if not {default, now[2]} & {"required", "optional", "None"} and default != now[2]:
            return f"the default of {name} was {default}"
        kept.append(now)
    added = [each[0] for each in new if each not in kept and each[2] == "required" and not each[1].startswith("VAR_")]
    return f"{added[0]} is new and required" if added else ""


def fault(path, old):
    try:
        value = pkgutil.resolve_name(path)
    except ImportError as error:
        return str(error)
    except AttributeError as error:
        owner, _, name = path.rpartition(".")
        kind = pkgutil.resolve_name(owner) if ":" in owner and not fault(owner, None) else None
        fields = dataclasses.fields(kind) if inspect.isclass(kind) and dataclasses.is_dataclass(kind) else ()
        return "" if name in {field.name for field in fields} else str(error)
    if old and path.endswith("__") and not path.endswith(("__call__", "__array__", "__dlpack__")):
        # Python passes an operator's operands by place.
        old = [[name, "POSITIONAL_ONLY" if kind in POSITIONAL else kind, default] for name, kind, default in old]
    return "" if old is None else broken_call(old, parameters(value) or [])


def test_every_released_name_is_there_and_takes_the_calls_that_it_took():
    assert len(RELEASED["names"]) > 500
    assert not {path: found for path, old in RELEASED["names"].items() if (found := fault(path, old))}


@pytest.mark.parametrize(
    "changed, breaks",
    [
        (lambda x, axis=0, keepdims=False, *, more=None: 0, False),
        (lambda x, dim=0, *, keepdims=False: 0, True),
        (lambda x, *, axis=0, keepdims=False: 0, True),
        (lambda x, /, axis=0, *, keepdims=False: 0, True),
        (lambda x, axis=1, *, keepdims=False: 0, True),
        (lambda x, axis, *, keepdims=False: 0, True),
        (lambda x, axis=0, *, keepdims=False, more: 0, True),
    ],
)
def test_a_change_that_breaks_a_call_is_noticed(changed, breaks):
    assert bool(broken_call(parameters(lambda x, axis=0, *, keepdims=False: 0), parameters(changed))) is breaks


@pytest.mark.slow
@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags(command):
    assert not set(RELEASED["flags"][command]) - set(flags(command))
