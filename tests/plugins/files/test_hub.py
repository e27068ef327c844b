"""Hub ids, against a stand-in for the hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from crosstie.plugins.files import ModelFileError, hub
from tests.support.text_models import write_chat_model, write_gguf

COMMIT = "c" * 40
GGUFS = ["m-Q8_0.gguf", "m-F16.gguf", "m-BF16.gguf", "big/m-Q4_0-00001-of-00002.gguf", "big/m-Q4_0-00002-of-00002.gguf"]


@pytest.mark.parametrize("source", ["models/a.gguf", "./a/b", "../b", "/a/b", "a/b/c", "name", "~/a", "a/b:"])
def test_a_mistyped_path_is_not_sent_to_the_hub(source):
    assert not hub.is_hub_id(source)


def test_only_the_files_of_one_model_are_chosen():
    folder = ["config.json", "model.safetensors", "tokenizer.json"]
    others = ["README.md", "onnx/config.json", "consolidated.safetensors", "pytorch_model.bin", "modeling.py"]
    assert hub._choose("a/b", folder + others + GGUFS, "") == folder
    assert hub._choose("a/b", folder + GGUFS, "f16") == ["m-F16.gguf"]
    assert hub._choose("a/b", GGUFS, "Q4_0") == GGUFS[3:]
    assert hub._choose("a/b", ["m.gguf", "mmproj-F16.gguf"], "") == ["m.gguf"]
    with pytest.raises(ModelFileError, match="m-BF16, m-F16, m-Q8_0"):
        hub._choose("a/b", GGUFS, "")
    with pytest.raises(ModelFileError, match="does not hold safetensors"):
        hub._choose("a/b", others, "")


def test_companions_are_passed_over_and_no_weights_are_chosen_twice():
    names = ["M-Q4_0.gguf", "mtp-M-Q4_0.gguf", "mtp-M-Q8_0.gguf", "imatrix.gguf", "MTP/M-Q4_0.gguf"]
    assert hub._choose("a/b", names, "") == hub._choose("a/b", names, "Q4_0") == names[:1]
    assert hub._choose("a/b", names, "mtp-M-Q4_0") == names[1:2]
    with pytest.raises(ModelFileError, match="does not name one"):
        hub._choose("a/b", names, "Q8_0")
    assert hub._choose("a/b", [*GGUFS, "M-MTP-Q4_K_M.gguf"], "") == ["M-MTP-Q4_K_M.gguf"]
    assert hub._choose("a/b", [*GGUFS, "big/m-Q4_0.gguf"], "Q4_0") == ["big/m-Q4_0.gguf"]
    folder = ["config.json", "model.safetensors"]
    assert hub._choose("a/b", [*folder, "model-00001-of-00001.safetensors", "model.fp16.safetensors"], "") == folder


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        path, files = self.path.partition("?")[0], self.server.files
        listing = [
            {"type": "file", "path": name, "size": len(data), "oid": digest(data)} for name, data in files.items()
        ]
        if "owner/tiny" not in path:
            status, body = 404, b"{}"
        elif "/tree/" in path:
            status, body = 200, json.dumps(listing).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            status, body = 200, json.dumps({"id": "owner/tiny", "sha": COMMIT, "siblings": siblings}).encode()
        else:
            status, body = 200, files[path.rpartition("/")[2]]
            if wanted := self.headers["Range"]:
                first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                status, body = 206, body[first : last + 1]
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": f'"{digest(body)}"', "X-Repo-Commit": COMMIT}
        for name, value in (headers | ({"X-Error-Code": "RepoNotFound"} if status == 404 else {})).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.mark.slow
def test_a_model_is_fetched_once_and_then_works_offline(tmp_path):
    def run(source, cache="first"):
        environment = {name: value for name, value in os.environ.items() if not name.upper().startswith("HF_")}
        environment |= {"HF_ENDPOINT": "http://{}:{}".format(*server.server_address), "HF_HOME": str(tmp_path / "hf")}
        environment |= {
            "CROSSTIE_CACHE": str(tmp_path / cache),
            "NO_PROXY": "127.0.0.1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        command = [sys.executable, "-m", "crosstie", "run", source, "hi", "-n", "3", "--device", "reference"]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in write_chat_model(tmp_path / "model").iterdir()}
        server.requests = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert "neither a path nor a model on the hub" in run("owner/absent").stderr
            first = run("owner/tiny")
            assert first.returncode == 0 and first.stdout.strip(), first.stderr
            server.requests.clear()
            assert (run("owner/tiny").stdout, server.requests) == (first.stdout, [])
            keys = {"general.architecture": "mamba", "padding": "x" * 1_500_000}
            server.files = {"m.gguf": write_gguf(tmp_path / "m.gguf", keys).read_bytes()}
            assert "is 'mamba', but crosstie knows only" in run("owner/tiny:m").stderr
            assert not list((tmp_path / "hf").rglob("*.gguf"))
        finally:
            server.shutdown()
    assert run("owner/tiny", cache="second").stdout == first.stdout
    assert "cannot be fetched from the hub" in run("owner/other").stderr
