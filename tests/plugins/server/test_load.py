import signal

import pytest

from benchmarks.server import load_test, serving
from tests.support.text_models import write_chat_model


@pytest.mark.slow
@pytest.mark.parametrize(("case", "options"), [("llama", []), ("qwen35", ["--draft", "2"])])
def test_many_clients_get_their_solo_replies_and_leave_nothing_behind(tmp_path, case, options):
    pytest.importorskip("fastapi")
    pytest.importorskip("uvicorn")
    with serving(write_chat_model(tmp_path, case), ["--device", "cpu", *options]) as (process, address):
        result = load_test(process, address, clients=32, requests=150, tokens=32)
    assert (result["completed"], result["disconnected"]) == (120, 30)
    assert result["cancelled_by_server"] > 0
    assert (result["different"], result["slots_taken"]) == (0, 0)
    assert result["resident_bytes"][-1] - result["resident_bytes"][1] < 8e6
    assert process.returncode == 128 + signal.SIGINT
