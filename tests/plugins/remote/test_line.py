import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from crosstie.plugins.remote.device import _Line


def test_threads_that_ask_at_once_each_get_their_own_answer(monkeypatch):
    def get(calls):
        time.sleep(0.001)
        return [number for _, number in calls]

    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(get=get))
    line = _Line(SimpleNamespace(run=SimpleNamespace(remote=list)), "a worker")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda number: line.ask("echo", number), range(40))) == list(range(40))
