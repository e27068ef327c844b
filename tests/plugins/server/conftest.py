import contextlib
import socket
import subprocess
import sys
import threading
import time

import pytest

from crosstie.plugins.generation import load
from tests.support.text_models import write_chat_model


class Running:
    """A server on a thread and a loopback port of its own. Clearing `moving` holds its engine before the next step."""

    def __init__(self, engine, encoder=None, **settings):
        from crosstie.plugins.server.hosting import Server
        from crosstie.plugins.server.settings import Settings

        self.engine, self.moving, self.fault = engine, threading.Event(), None
        self.moving.set()
        engine.step = self._step
        listener = socket.create_server(("127.0.0.1", 0))
        self.address = listener.getsockname()
        self.server = Server(engine, Settings("tiny", **settings), encoder)
        self.thread = threading.Thread(target=self.server.run, args=([listener],))
        self.thread.start()

    def _step(self):
        self.moving.wait()
        if fault := self.fault:
            self.fault = None
            raise fault
        return type(self.engine).step(self.engine)

    def client(self, api_key="none"):
        import openai

        direct = openai.DefaultHttpxClient(trust_env=False)
        url = "http://{}:{}/v1".format(*self.address)
        return openai.OpenAI(base_url=url, api_key=api_key, max_retries=0, timeout=60, http_client=direct)

    def close(self):
        self.server.should_exit = True
        self.moving.set()
        self.thread.join()

    @staticmethod
    def eventually(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.005)


@contextlib.contextmanager
def _starter(folder):
    for name in ("fastapi", "uvicorn", "openai", "llguidance", "prometheus_client"):
        pytest.importorskip(name)
    with contextlib.ExitStack() as stack:

        def start(case="llama", engine=(), **settings):
            loaded = load(write_chat_model(folder / case, case), "reference", **{"parallel": 2, **dict(engine)})
            return stack.enter_context(contextlib.closing(Running(loaded, **settings)))

        yield start


@pytest.fixture
def start(tmp_path):
    with _starter(tmp_path) as start:
        yield start


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with _starter(tmp_path_factory.mktemp("served")) as start:
        yield start(max_body=10_000)


@pytest.fixture(scope="module")
def real():
    """SmolLM2 and MiniLM, as `crosstie serve` runs them. Gives the base URL."""
    for name in ("fastapi", "uvicorn", "openai", "llguidance", "prometheus_client", "onnx"):
        pytest.importorskip(name)
    models = ["HuggingFaceTB/SmolLM2-135M-Instruct", "--embeddings", "Xenova/all-MiniLM-L6-v2:onnx/model.onnx"]
    command = [sys.executable, "-m", "crosstie", "serve", *models, "--device", "cpu", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()
