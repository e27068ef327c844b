import io
import json
import sys
from typing import NamedTuple

import pytest

from crosstie.plugins.cli.main import main
from tests.support.text_models import write_chat_model


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def crosstie(capsys, monkeypatch):
    """Runs a command line in this process. A command with a model gets the reference device unless it names one."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8") if isinstance(stdin, bytes) else stdin
        )
        device = ["--device", "reference"] * (arguments[0] in ("run", "bench", "plan", "serve"))
        try:
            main([arguments[0], *device, *map(str, arguments[1:])])
            status = 0
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("qwen35"), "qwen35")
