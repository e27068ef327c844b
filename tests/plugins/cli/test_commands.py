import json
import socket

import numpy as np
import pytest

from crosstie.plugins.cli.values import byte_count
from crosstie.plugins.generation import load
from tests.support.checkpoints import write_folder
from tests.support.text_models import write_chat_model, write_gguf, write_tokenizer


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def engine(model):
    return load(model, "reference")


def test_devices_lists_every_backend_and_a_reason_for_each_absent_one(crosstie):
    listed = crosstie("devices", "--json").json
    assert {each["backend"] for each in listed} >= {"reference", "cpu", "cuda", "opencl", "vulkan", "openvino"}
    assert all(each["available"] != bool(each["reason"]) for each in listed)
    assert all(each["name"] in crosstie("devices").out for each in listed)


def test_run_streams_what_its_json_holds(crosstie, model, engine):
    expected = engine.generate(engine.tokenizer.encode_chat([user("hello")]), 6)
    record = crosstie("run", model, "hello", "-n", 6, "--json").json
    assert (record["prompt_ids"], record["ids"], record["text"]) == (expected.prompt_ids, expected.ids, expected.text)
    assert record["stats"]["tokens"] == 6
    assert crosstie("run", model, "hello", "-n", 6) == (0, expected.text + "\n", "")


def test_each_way_to_give_a_prompt(crosstie, model, engine):
    def prompt_ids(*arguments, **stdin):
        return crosstie("run", model, *arguments, "-n", 1, "--json", **stdin).json["prompt_ids"]

    tokenizer = engine.tokenizer
    assert prompt_ids("--ids", "[5, 6, 7]") == prompt_ids("--ids", "5,6,7") == [5, 6, 7]
    assert prompt_ids("-", "--raw", stdin=b"\xef\xbb\xbfa\r\nb\r\n") == tokenizer.encode("a\nb")
    assert prompt_ids("b", "--system", "a") == tokenizer.encode_chat([{"role": "system", "content": "a"}, user("b")])


def test_a_seed_repeats_and_parallel_sequences_take_the_next_seeds(crosstie, model):
    sampled = ("run", model, "hi", "-n", 5, "--temp", 1, "--top-k", 40, "--json")
    together = crosstie(*sampled, "--seed", 7, "--parallel", 2).json["sequences"]
    alone = [crosstie(*sampled, "--seed", seed).json["ids"] for seed in (7, 8)]
    assert [each["ids"] for each in together] == alone and alone[0] != alone[1]


def test_drafts_change_the_stats_and_not_the_text(crosstie, hybrid, model):
    plain = crosstie("run", hybrid, "hi", "-n", 6, "--json").json
    for drafting in (["--draft", 2], ["--draft", 2, "--draft-model", model]):
        drafted = crosstie("run", hybrid, "hi", "-n", 6, "--json", *drafting).json
        assert drafted["ids"] == plain["ids"]
        assert (len(drafted["stats"]["acceptance"]), plain["stats"]["acceptance"]) == (2, [])


def test_a_model_without_a_readable_tokenizer_runs_from_ids(crosstie, tmp_path, engine):
    expected = engine.generate([5, 6], 3, ignore_eos=True).ids
    folder = write_folder(tmp_path, "llama")
    assert list(map(int, crosstie("run", folder, "--ids", "5,6", "-n", 3).out.split())) == expected
    assert "--ids" in crosstie("run", folder, "hello").err
    (folder / "tokenizer.json").write_text("{}")
    assert crosstie("run", folder, "--ids", "5,6", "-n", 3, "--json").json["ids"] == expected


def test_a_model_without_a_template_continues_the_prompt(crosstie, tmp_path, engine):
    folder = write_tokenizer(write_folder(tmp_path, "llama"), chat_template=None)
    outcome = crosstie("run", folder, "hello", "-n", 1, "--json")
    assert outcome.json["prompt_ids"] == engine.tokenizer.encode("hello") and "no chat template" in outcome.err


def test_a_chat_remembers_until_it_is_cleared_or_full(crosstie, model, engine):
    def turns(lines, *options):
        outcome = crosstie("run", model, "-n", 4, "--json", *options, stdin=lines)
        return [json.loads(line) for line in outcome.out.splitlines()], outcome.err

    (first, second, third), _ = turns(b"hello\r\n\nwhy?\n/clear\nhello\n/exit\nunread\n")
    conversation = [user("hello"), {"role": "assistant", "content": first["text"]}, user("why?")]
    assert second["prompt_ids"] == engine.tokenizer.encode_chat(conversation)
    assert third["prompt_ids"] == first["prompt_ids"]
    (first, second), notes = turns(b"hello\nhello\n", "--ctx", 40)
    assert second["prompt_ids"] == first["prompt_ids"] and "forgotten" in notes


def test_bench_reports_rates_and_memory_and_writes_a_timeline(crosstie, model, tmp_path):
    short = ("bench", model, "-p", 8, "-n", 2, "-r", 1)
    record = crosstie(*short, "-d", 4, "--parallel", 2, "--json", "--trace", tmp_path / "trace.json").json
    assert record["pp"] > 0 and record["tg"] > 0 and record["peak_bytes"] > record["weight_bytes"]
    assert "linear" in {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert crosstie(*short, "-p", 0, "--json").json["pp"] is None
    assert "tg2: " in crosstie(*short).out


def test_plan_shows_what_is_disabled_by_hand_and_what_does_not_fit(crosstie, model):
    usual = crosstie("plan", model, "--json").json
    assert (usual["splits"], usual["host_waits"], usual["fallbacks"], usual["fits"]) == (1, 1, [], True)
    routed = crosstie("plan", model, "--json", "--disable", "op:rms_norm").json
    assert {each["op"] for each in routed["fallbacks"]} == {"rms_norm"} and routed["launches"] > usual["launches"]
    assert "disabled on the command line" in crosstie("plan", model, "--disable", "op:rms_norm").out
    assert crosstie("plan", model, "--json", "--budget", "1kB").json["fits"] is False
    assert "does not fit" in crosstie("plan", model, "--budget", "reference=1kB").out


def test_plan_follows_a_split_and_a_rule_switched_off(crosstie, model):
    split = crosstie("plan", model, "--json", "--device", "cpu,reference", "--split", "1,1", "--sync", "blocking").json
    assert split["layers"] == ["cpu:0", "reference:0"] and split["splits"] >= 2
    fused, unfused = (
        crosstie("plan", model, "--json", "--device", "cpu", *options).json["launches"]
        for options in ([], ["--no-rule", "merge_linears"])
    )
    assert fused < unfused


@pytest.mark.parametrize(
    ("text", "nbytes"), [("6GB", 6 * 10**9), ("6g", 6 * 10**9), (" 1.5 GiB", 3 * 2**29), ("512Mi", 2**29), ("77", 77)]
)
def test_sizes(text, nbytes):
    assert byte_count(text, "--budget") == nbytes


def assert_one_message(outcome, words):
    assert outcome.status not in (0, None) and outcome.out == ""
    assert words in outcome.err and outcome.err.lower().count("error: ") == 1 and "Traceback" not in outcome.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a" * 300], "context"),
        (["hi", "--device", "abacus"], "there is no device 'abacus'"),
        (["hi", "--device", "reference:7"], "reference has reference:0"),
        (["hi", "--budget", "100kB"], "has room for"),
        (["hi", "--budget", "lots"], "a size such as"),
        (["hi", "--budget", "1GB,1GB"], "not for a device in use"),
        (["hi", "--ctx", 2**30, "--budget", "1GB"], "smaller context"),
        (["hi", "--split", "1,1"], "one share for each device"),
        (["hi", "--split", "nan"], "shares of the layers"),
        (["hi", "--draft", "some"], "a number of tokens or auto"),
        (["hi", "--draft", 2], "--draft-model"),
        (["hi", "--temp", -1], "temperature"),
        (["hi", "--quant", "Q3"], "Q8_0 or Q4_0"),
        (["hi", "--no-rule", "fuse_nothing"], "there is no rule"),
        (["hi", "--disable", "speed"], "--disable does not know"),
        (["hi", "--disable", "op:no_such_op"], "--disable does not know"),
        (["hi", "--sync", "maybe"], "blocking"),
        (["hi", "--trace", "no/such/folder.json"], "no/such/folder.json"),
        (["hi", "--ids", "1"], "not both"),
        (["--ids", "1,x"], "token ids such as"),
        (["--ids", "1,320"], "320"),
        (["", "--raw"], "empty"),
        (["caf\udce9"], "not valid UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistaken_option_gives_one_message(crosstie, model, arguments, words):
    assert_one_message(crosstie("run", model, *arguments), words)


@pytest.mark.parametrize("command", ["run", "bench", "plan"])
def test_a_bad_model_gives_one_message(crosstie, tmp_path, command):
    whole = write_gguf(tmp_path / "other.gguf", {"general.architecture": "mamba"}, {"w": np.ones(64, np.float32)})
    (tmp_path / "cut.gguf").write_bytes(whole.read_bytes()[:-9])
    (tmp_path / "notes.txt").write_text("hello")
    sharded = write_chat_model(tmp_path / "sharded")
    (sharded / "model-00002-of-00002.safetensors").unlink()
    for path, words in {
        whole: "'mamba'",
        tmp_path / "cut.gguf": "cut.gguf is truncated",
        tmp_path / "notes.txt": "not a GGUF file",
        tmp_path / "absent.gguf": "does not exist",
        tmp_path: "name a file in it",
        sharded: "00002.safetensors is missing",
        sharded / "config.json": "give its folder",
    }.items():
        assert_one_message(crosstie(command, path), words)


def test_an_unknown_command_lists_the_known(crosstie):
    assert_one_message(crosstie("fly"), "bench")
    assert "serve" in crosstie("--help").out


def test_serve_reports_a_port_in_use(crosstie, model):
    pytest.importorskip("fastapi")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_message(crosstie("serve", model, "--port", taken.getsockname()[1]), "in use")
