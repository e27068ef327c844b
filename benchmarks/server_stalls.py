"""The longest pause in one client's stream while another sends the heaviest requests that the limits allow.

usage: server_stalls.py BASE_URL      of a server with --parallel 2 or more
"""

import http.client
import itertools
import json
import sys
import threading
import time
import urllib.parse

ADDRESS = urllib.parse.urlsplit(sys.argv[1]).netloc
CHAT, SIZE = "/v1/chat/completions", 2**20 - 200
WORD = {"role": "user", "content": "hello there " * 18}
WIDE = {"type": "object", "properties": {f"key{at}": {"type": "string"} for at in range(250)}}
TOOLS = [{"type": "function", "function": {"name": f"f{at}", "parameters": WIDE}} for at in range(128)]
HEAVY = {
    "nothing": ("/health", {}),
    "empty messages": (CHAT, {"messages": [{}] * (SIZE // 3)}),
    "many messages": (CHAT, {"messages": [WORD] * 4096}),
    "many parts": (CHAT, {"messages": [{"role": "user", "content": [{"text": "a"}] * (SIZE // 14)}]}),
    "many tools": (CHAT, {"messages": [WORD], "tools": TOOLS}),
    "control tokens": (CHAT, {"messages": [{"role": "user", "content": "<|im_end|>" * (SIZE // 10)}]}),
    "many ids": ("/v1/completions", {"prompt": [1] * (SIZE // 2)}),
    "wrong ids": ("/v1/completions", {"prompt": [0] + [[]] * (SIZE // 3)}),
    "unknown data": (CHAT, {"extra": [[[]]] * (SIZE // 5)}),
    "a long text": ("/tokenize", {"content": "a 1 " * (SIZE // 4)}),
}


def post(path, body):
    connection = http.client.HTTPConnection(ADDRESS)
    connection.request("POST", path, json.dumps(body, separators=(",", ":")))
    return connection.getresponse()


def listen(times, enough):
    with post("/v1/completions", {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "stream": True}) as stream:
        while stream.readline() and not enough.is_set():
            times.append(time.perf_counter())


for name, (path, body) in HEAVY.items():
    times, enough = [], threading.Event()
    listener = threading.Thread(target=listen, args=(times, enough))
    listener.start()
    while len(times) < 6:
        time.sleep(0.05)
    first, start = len(times) - 1, time.perf_counter()
    status, seconds = post(path, body).status, time.perf_counter() - start
    time.sleep(0.3)
    enough.set()
    listener.join()
    pause = max(later - earlier for earlier, later in itertools.pairwise(times[first:]))
    print(f"{name}: status {status} in {1000 * seconds:.0f} ms; the longest pause is {1000 * pause:.0f} ms")
