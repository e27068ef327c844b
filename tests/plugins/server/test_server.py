import contextlib
import http.client
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import crosstie as ct
from crosstie.plugins.generation import load
from tests.support.text_models import write_chat_model

openai = pytest.importorskip("openai")

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # What the client says of /v1/completions.

HELLO = [{"role": "user", "content": "hello"}]
ENDLESS = {"prompt": "hello", "max_tokens": 200, "ignore_eos": True}


def chat(client, messages=HELLO, **options):
    return client.chat.completions.create(
        model="any", messages=messages, **{"max_tokens": 8, "temperature": 0} | options
    )


def text_of(reply):
    return reply.choices[0].message.content


def send(server, method, path, body=None, headers=()):
    connection = http.client.HTTPConnection(*server.address, timeout=60)
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, dict(headers))
    return connection


def ask(server, *request):
    with contextlib.closing(send(server, *request)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def metric(server, name):
    return float(re.search(rf"^crosstie_{re.escape(name)} (.*)$", ask(server, "GET", "/metrics")[1], re.MULTILINE)[1])


@pytest.fixture(scope="module")
def client(served):
    return served.client()


@pytest.fixture(scope="module")
def solo(tmp_path_factory):
    return load(write_chat_model(tmp_path_factory.mktemp("solo")), "reference")


def test_a_chat_reply_is_the_engines_whole_or_streamed(client, solo):
    expected = solo.generate(solo.tokenizer.encode_chat(HELLO), 8)
    reply = chat(client)
    type(reply).model_validate(reply.to_dict())
    assert (text_of(reply), reply.choices[0].finish_reason, reply.model) == (expected.text, "length", "tiny")
    counts = len(expected.prompt_ids), 8, len(expected.prompt_ids) + 8
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == counts
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage) == ([], reply.usage)


def test_a_completion_takes_text_or_ids_and_stops_before_a_stop_string(client, solo):
    ids = solo.tokenizer.encode("hello the")
    expected = solo.generate(ids, 16).text
    for prompt in ("hello the", ["hello the"], ids):
        assert client.completions.create(model="any", prompt=prompt, temperature=0).choices[0].text == expected
    stop = expected[4:6]
    chunks = list(client.completions.create(model="any", prompt=ids, temperature=0, stop=stop, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected[: expected.index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_a_seed_repeats_a_sampled_reply_even_among_others(client):
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda seed: text_of(chat(client, temperature=1.5, seed=seed)), [1, -2, 1, -2]))
    assert texts[0] == texts[2] == text_of(chat(client, temperature=1.5, seed=1)) != texts[1] == texts[3]


def test_other_spellings_and_values_that_ask_for_nothing_are_accepted(client):
    parts = [{"role": "user", "content": [{"type": "text", "text": "hel"}, {"type": "text", "text": "lo"}]}]
    neutral = {"n": 1, "presence_penalty": 0.0, "logprobs": False, "tools": [], "user": "u", "stop": None}
    assert text_of(chat(client, parts, max_tokens=None, max_completion_tokens=8, **neutral)) == text_of(chat(client))


def test_models_health_and_metrics(served, client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id]
    assert ask(served, "GET", "/health") == (200, '{"status":"ok"}')
    names = ("generated_tokens_total", 'requests_total{outcome="length"}', "first_token_seconds_count")
    before = [metric(served, name) for name in names]
    chat(client)
    assert [metric(served, name) - count for name, count in zip(names, before, strict=True)] == [8, 1, 1]


@pytest.mark.parametrize(
    ("options", "status", "code", "param"),
    [
        ({"n": 100}, 400, "invalid_value", "n"),
        ({"logit_bias": {"99999": 1}}, 400, "invalid_value", "logit_bias"),
        ({"top_logprobs": 2}, 400, "invalid_value", "top_logprobs"),
        ({"tool_choice": "required"}, 400, "invalid_value", "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, 400, "missing_required_parameter", "response_format"),
        ({"messages": [{"role": "user"}]}, 400, "missing_required_parameter", "messages"),
        ({"extra_body": {"mirostat": 2}}, 400, "unsupported_parameter", "mirostat"),
        ({"temperature": -1}, 400, "invalid_value", "temperature"),
        ({"max_tokens": "8"}, 400, "invalid_value", "max_tokens"),
        ({"messages": []}, 400, "invalid_value", "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "unsupported_value", "messages"),
        ({"messages": [{"role": "user", "content": "a" * 300}]}, 400, "context_length_exceeded", "messages"),
        ({"messages": [{"role": "user", "content": "a" * 20_000}]}, 413, "body_too_large", None),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_has_openais_shape(client, options, stream, status, code, param):
    with pytest.raises(openai.APIStatusError) as caught:
        chat(client, stream=stream, **options)
    error = caught.value
    assert (error.status_code, error.type, error.code, error.param) == (status, "invalid_request_error", code, param)
    assert error.body["message"]


@pytest.mark.parametrize(
    ("request_", "status", "code"),
    [
        (("POST", "/v1/completions", b"{"), 400, "invalid_json"),
        (("POST", "/v1/completions", b"[" * 5000), 400, "invalid_json"),
        (("POST", "/v1/completions", b'{"prompt": "\\ud800"}'), 400, "invalid_json"),
        (("POST", "/v1/completions", b'{"prompt": "a", "top_p": NaN}'), 400, "invalid_value"),
        (("POST", "/v1/completions", {}), 400, "missing_required_parameter"),
        (("POST", "/v1/completions", {"prompt": ""}), 400, "invalid_value"),
        (("POST", "/v1/completions", {"prompt": [10**30]}), 400, "invalid_value"),
        (("POST", "/v1/completions", {"prompt": ["a", "b"]}), 400, "unsupported_value"),
        (("POST", "/v1/completions", {"prompt": "a", "echo": True}), 400, "unsupported_parameter"),
        (("POST", "/v1/completions", [b" " * 6000] * 2), 413, "body_too_large"),
        (("POST", "/v1/completions", None, {"Content-Length": str(10**12)}), 413, "body_too_large"),
        (("POST", "/v1/completions", {"prompt": "a"}, {"Origin": "null"}), 403, "foreign_origin"),
        (("GET", "/v1/embeddings"), 404, "unknown_url"),
        (("GET", "/v1/completions"), 405, "invalid_request"),
    ],
)
def test_a_bad_request_gets_an_error_body(served, request_, status, code):
    answered, body = ask(served, *request_)
    assert (answered, json.loads(body)["error"]["code"]) == (status, code)


def test_a_key_guards_all_but_health(start):
    server = start(api_key="right")
    assert chat(server.client("right")).usage.completion_tokens == 8
    with pytest.raises(openai.AuthenticationError):
        chat(server.client("wrong"))
    assert [ask(server, "GET", path)[0] for path in ("/v1/models", "/metrics", "/health")] == [401, 401, 200]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_at_once_and_disconnects_free_it(start, stream):
    server = start(queue=1)
    server.moving.clear()
    leaving = [send(server, "POST", "/v1/completions", ENDLESS | {"stream": stream}) for _ in range(3)]
    server.eventually(lambda: ask(server, "POST", "/v1/completions", {"prompt": ""})[0] == 429)
    with pytest.raises(openai.RateLimitError, match="queue is full"):
        chat(server.client())
    for connection in leaving:
        connection.close()
    server.eventually(lambda: metric(server, 'requests_total{outcome="cancelled"}') == 3)
    server.moving.set()
    assert chat(server.client()).usage.completion_tokens == 8
    assert (server.engine.running, server.engine.waiting) == (0, 0)
    assert server.engine.stats.tokens < 20


@pytest.mark.parametrize(("case", "draft"), [("llama", 0), ("qwen35", 2)])
def test_a_conversation_reuses_its_prefix_and_keeps_its_text(start, case, draft):
    client = start(case, {"chunk": 16, "draft": draft}).client()
    turns = [{"role": "system", "content": "Answer in few words."}, *HELLO]
    first = chat(client, turns)
    turns += [first.choices[0].message, {"role": "user", "content": "why?"}]
    second, fresh = chat(client, turns), chat(start(case, {"chunk": 16}).client(), turns)
    reused = [reply.usage.prompt_tokens_details.cached_tokens for reply in (first, second, fresh)]
    assert reused == [0, first.usage.prompt_tokens // 16 * 16, 0]
    assert text_of(second) == text_of(fresh)


def test_a_failed_step_costs_its_requests_and_a_lost_device_the_servers_health(start):
    server = start()
    client = server.client()
    expected = text_of(chat(client))
    server.fault = ct.DeviceError("a kernel failed")
    with pytest.raises(openai.APIError, match="a kernel failed"):
        list(chat(client, stream=True))
    assert text_of(chat(client)) == expected
    server.fault = ct.DeviceLost("the card is gone")
    with pytest.raises(openai.InternalServerError, match="the card is gone"):
        chat(client)
    assert ask(server, "GET", "/health")[0] == 503


def test_shutting_down_ends_open_replies_with_an_error_and_waits_for_no_client(start, capfd):
    server = start()
    server.moving.clear()
    stalled = send(server, "POST", "/v1/completions", None, {"Content-Length": "50"})
    stream = chat(server.client(), stream=True)
    server.server.should_exit = True
    with pytest.raises(openai.APIError, match="shutting down"):
        list(stream)
    server.moving.set()
    with pytest.raises(ConnectionError):
        stalled.getresponse()
    server.close()
    assert capfd.readouterr().err == ""
