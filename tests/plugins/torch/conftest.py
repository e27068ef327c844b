import importlib.util
from pathlib import Path

import pytest

from crosstie.core.registry import registry

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Nothing is compiled or reported yet, and random numbers are the same on each run."""
    import torch

    from crosstie.plugins.torch import errors

    torch.compiler.reset()
    errors.reported.clear()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def scaffold(monkeypatch):
    """The device of the backend that the first release's `new-backend` wrote."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "released/frozen/abacus/src")
    plugin = importlib.import_module("crosstie_abacus")
    registry().register(plugin)
    yield "abacus"
    registry().unregister(plugin)
