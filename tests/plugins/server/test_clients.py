"""What real clients send is taken, and what they ask for is done."""

import http.server
import json
import logging
import socket
import threading

import pytest

from tests.plugins.server.test_server import HELLO, ask, chat, openai, text_of

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

COLOUR = {
    "type": "object",
    "properties": {"c": {"enum": ["red", "blue"]}},
    "required": ["c"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": COLOUR}} for name in ("paint", "mix")]


@pytest.fixture(scope="module")
def client(served):
    return served.client()


def test_what_front_ends_add_changes_nothing_and_an_unknown_field_is_logged_once(client, caplog):
    extras = {
        "top_k": -1,
        "repetition_penalty": 1.0,
        "repeat_penalty": 1.0,
        "chat_id": "c",
        "keep_alive": "5m",
        "hue": 1,
    }
    with caplog.at_level(logging.INFO, "crosstie.plugins.server"):
        for _ in range(2):
            found = chat(client, [HELLO[0] | {"id": "m"}], store=True, reasoning_effort="low", extra_body=extras)
            assert text_of(found) == text_of(chat(client))
    assert caplog.text.count("'hue' is unknown") == 1
    assert caplog.text.count("POST /v1/chat/completions 200") >= 3 and "8 completion tokens" in caplog.text
    assert chat(client, [*HELLO, {"role": "assistant", "content": None}, *HELLO]).usage.completion_tokens == 8
    assert chat(client, max_tokens=-1, logit_bias={"2": 100}).choices[0].finish_reason == "stop"
    assert len({text_of(chat(client, seed=-1, temperature=2)) for _ in range(3)}) > 1


@pytest.mark.parametrize("stream", [False, True])
def test_several_choices_have_consecutive_seeds(client, stream):
    alone, texts = [text_of(chat(client, temperature=1.5, seed=seed)) for seed in (5, 6, 7)], [""] * 3
    reply = chat(client, temperature=1.5, seed=5, n=3, stream=stream)
    for choice in (each for chunk in (reply if stream else [reply]) for each in chunk.choices):
        texts[choice.index] += (choice.delta if stream else choice.message).content or ""
    assert texts == alone and (stream or reply.usage.completion_tokens == 24)


def test_logprobs_whole_streamed_and_of_a_completion(client):
    whole = chat(client, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    chunks = (chunk.choices[0].logprobs for chunk in chat(client, logprobs=True, top_logprobs=3, stream=True))
    assert [entry for chunk in chunks if chunk for entry in chunk.content] == whole and len(whole) == 8
    assert all(len(each.top_logprobs) == 3 and each.top_logprobs[0].logprob == each.logprob < 0 for each in whole)
    listed = (
        client.completions.create(model="any", prompt="hello", max_tokens=3, temperature=0, logprobs=1)
        .choices[0]
        .logprobs
    )
    assert listed.top_logprobs == [dict([pair]) for pair in zip(listed.tokens, listed.token_logprobs, strict=True)]


def test_a_stop_string_may_spell_a_control_token(client):
    always_a_turn = {"logit_bias": {"1": 100}}
    stopped, other = (chat(client, stop=stop, **always_a_turn) for stop in ("<|im_start|>", "<|im_start|>user"))
    assert (text_of(stopped), stopped.choices[0].finish_reason, stopped.usage.completion_tokens) == ("", "stop", 1)
    assert (text_of(other), other.choices[0].finish_reason) == ("", "length")


def test_tokenize_and_a_continued_message(served, client):
    def tokens(**fields):
        return json.loads(ask(served, "POST", "/tokenize", fields)[1])["tokens"]

    encode, messages = served.engine.tokenizer.encode, [*HELLO, {"role": "assistant", "content": "the "}]
    prompt = encode("<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\nthe ")
    assert tokens(content="hello the") == tokens(prompt="hello the") == encode("hello the")
    assert tokens(messages=messages, continue_final_message=True) == prompt
    expected = client.completions.create(model="any", prompt=prompt, max_tokens=8, temperature=0).choices[0].text
    assert text_of(chat(client, messages, extra_body={"continue_final_message": True})) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_model_of_random_weights_is_held_to_a_schema_and_to_a_tool_choice(start, stream):
    client = start(engine={"ctx": 1500}).client()

    def reply(**options):
        options |= {"model": "any", "messages": HELLO, "max_tokens": 100}
        if not stream:
            return client.chat.completions.create(**options).choices[0]
        with client.chat.completions.stream(**options) as events:
            return events.get_final_completion().choices[0]

    found = reply(response_format={"type": "json_schema", "json_schema": {"name": "c", "schema": COLOUR}})
    assert json.loads(found.message.content)["c"] in ("red", "blue") and found.finish_reason == "stop"
    found = reply(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "mix"}})
    (call,) = found.message.tool_calls
    assert (call.function.name, found.finish_reason) == ("mix", "tool_calls") and not found.message.content
    assert json.loads(call.function.arguments)["c"] in ("red", "blue")
    with pytest.raises(openai.BadRequestError, match="cannot be enforced.*uniqueItems"):
        reply(response_format={"type": "json_schema", "json_schema": {"name": "c", "schema": {"uniqueItems": True}}})


def test_a_flood_of_messages_is_refused_by_its_count(start):
    status, body = ask(start(), "POST", "/v1/chat/completions", '{"messages":[' + ",".join(["{}"] * 340_000) + "]}")
    assert status == 400 and "340,000 items" in body


def test_half_sent_requests_are_ended(start, monkeypatch):
    def half_sent(server, text):
        connection = socket.create_connection(server.address, timeout=60)
        connection.sendall(text)
        return connection

    def ended(connection):
        try:
            return connection.recv(4096)
        except ConnectionResetError:
            return b""

    head, server = b"POST /v1/completions HTTP/1.1\r\nHost: here\r\n", start(request_seconds=0.2)
    with half_sent(server, head + b"Content-Length: 9\r\n\r\n{") as in_body, half_sent(server, head) as in_head:
        assert ended(in_body).startswith(b"HTTP/1.1 408") and ended(in_head) == b""
    monkeypatch.setattr("crosstie.plugins.server.hosting.MAX_SLOW_SENDERS", 2)
    server = start(request_seconds=1000)
    connections = [half_sent(server, head + b"Content-Length: 9\r\n\r\n{") for _ in range(5)]
    assert chat(server.client()).usage.completion_tokens == 8
    server.eventually(lambda: sum(each.cycle.more_body for each in list(server.server.server_state.connections)) == 2)
    for connection in connections:
        connection.close()


STREAM = """async url => {
    const body = {messages: [{role: "user", content: "hello"}], max_tokens: 8, temperature: 0, stream: true};
    const headers = {"Content-Type": "application/json", "Authorization": "Bearer key"};
    try {
        const response = await fetch(url, {method: "POST", headers, body: JSON.stringify(body)});
        let text = "";
        for await (const piece of response.body.pipeThrough(new TextDecoderStream())) text += piece;
        return text;
    } catch (error) { return "blocked"; }
}"""


@pytest.mark.slow
def test_only_a_page_of_an_allowed_origin_streams_a_reply(start, browser, tmp_path):
    def handler(*args):
        return http.server.SimpleHTTPRequestHandler(*args, directory=tmp_path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever).start()
        try:
            port = site.server_address[1]
            server, page = start(allow_origins=(f"http://localhost:{port}",), api_key="key"), browser.new_page()
            url, replies = "http://{}:{}/v1/chat/completions".format(*server.address), []
            for host in ("localhost", "127.0.0.1"):
                page.goto(f"http://{host}:{port}/")
                replies.append(page.evaluate(STREAM, url))
        finally:
            site.shutdown()
    deltas = [
        json.loads(line[6:])["choices"][0]["delta"] for line in replies[0].split("\n") if line.startswith("data: {")
    ]
    assert "".join(each.get("content", "") for each in deltas) == text_of(chat(server.client("key")))
    assert replies[1] == "blocked"


def test_an_allowed_origin_is_answered_without_a_key(start):
    server = start(allow_origins=("https://chat.example",))
    statuses = [
        ask(server, "GET", "/v1/models", None, {"Origin": f"https://{each}.example"})[0] for each in ("chat", "evil")
    ]
    assert statuses == [200, 403]
