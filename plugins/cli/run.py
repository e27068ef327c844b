"""`crosstie run`."""

import os
import stat
import sys
from dataclasses import replace
from typing import Annotated, Any

from typer import Argument, Option

from crosstie.plugins.cli import onnx_models, values
from crosstie.plugins.cli.options import AsJson, ModelOptions, Trace, note, takes_a_model, timeline
from crosstie.plugins.cli.replies import Replier
from crosstie.plugins.files import Tokenizer
from crosstie.plugins.generation import Engine, Sampling, advised_sampling

_MAX_INPUT_BYTES = 2**24


@onnx_models.or_for_onnx(onnx_models.run)
@takes_a_model
def run(
    options: ModelOptions,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="- reads it from standard input. Without one, a chat begins.")
    ] = None,
    tokens: Annotated[int | None, Option("-n", "--tokens", metavar="N", min=1, help="The longest reply.")] = None,
    temp: Annotated[float | None, Option(metavar="T", help="The temperature. 0 takes the likeliest token.")] = None,
    top_k: Annotated[int | None, Option(metavar="K", help="Sample among the K likeliest tokens. 0 is all.")] = None,
    top_p: Annotated[
        float | None, Option(metavar="P", help="Sample among the likeliest tokens that add up to P.")
    ] = None,
    min_p: Annotated[
        float | None, Option(metavar="P", help="Drop tokens less than P times as likely as the best.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, without the chat template.")] = False,
    ids: Annotated[str | None, Option(metavar="1,2,3", help="The prompt as token ids.")] = None,
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End the reply before this text.")] = None,
    stdin: Annotated[bool, Option("--stdin", help="Put the text of standard input before the prompt.")] = False,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the end of the turn.")] = False,
    trace: Trace = None,
    as_json: AsJson = False,
) -> None:
    """Stream a model's reply to a prompt, or chat with it."""
    if ids is not None and prompt is not None:
        raise values.UsageError("give a prompt or --ids, not both")
    if system is not None and (raw or ids is not None):
        raise values.UsageError("--system needs the chat template, which --raw and --ids leave out")
    if raw and prompt is None and ids is None:
        raise values.UsageError("--raw needs a prompt to continue")
    if stdin and prompt in (None, "-"):
        raise values.UsageError(
            "--stdin joins standard input to a prompt; for standard input alone, give - as the prompt"
        )
    if not stdin and (prompt not in (None, "-") or ids is not None) and _input_is_redirected():
        note("Standard input is not read. --stdin puts its text before the prompt.")
    prompt_ids = None if ids is None else values.token_ids(ids)
    settings = {"temperature": temp, "top_k": top_k, "top_p": top_p, "min_p": min_p, "seed": seed}
    chosen: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    sampling = Sampling(**chosen)
    opening = [] if system is None else [{"role": "system", "content": system}]
    engine = options.load(needs_text=prompt_ids is None)
    if prompt is None and ids is None and sys.stdin.isatty():
        sampling = replace(advised_sampling(engine.file), **chosen)
    replier = Replier(engine, sampling, tokens, tuple(stop or ()), ignore_eos, as_json)
    if prompt is not None:
        text = _standard_input() if prompt == "-" else f"{_standard_input()}\n\n{prompt}" if stdin else prompt
        prompt_ids = _encode(engine, text, opening, raw)
    with timeline(trace):
        if prompt_ids is not None:
            replier.reply(prompt_ids)
        else:
            from crosstie.plugins.cli.chat import chat

            chat(replier, _tokenizer(engine), opening)


def _tokenizer(engine: Engine) -> Tokenizer:
    if engine.tokenizer is None:
        raise values.UsageError(
            f"{engine.file.source} has no tokenizer; give the prompt as token ids, with --ids 1,2,3"
        )
    return engine.tokenizer


def _encode(engine: Engine, prompt: str, opening: list[dict[str, str]], raw: bool) -> list[int]:
    tokenizer = _tokenizer(engine)
    if not raw and (opening or tokenizer.has_chat_template):
        return tokenizer.encode_chat([*opening, {"role": "user", "content": prompt}], engine.context)
    if not raw:
        note("The model has no chat template, so it continues the prompt as raw text.")
    return tokenizer.encode(prompt, engine.context)


def _input_is_redirected() -> bool:
    """From a pipe, or from a file that holds something. Nothing is read, so nothing is waited for."""
    try:
        status = os.fstat(sys.stdin.fileno())
    except (OSError, ValueError):
        return False
    return stat.S_ISFIFO(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_size > 0)


def _standard_input() -> str:
    data = sys.stdin.buffer.read(_MAX_INPUT_BYTES + 1)
    if len(data) > _MAX_INPUT_BYTES:
        raise values.UsageError(f"the prompt on standard input is longer than {_MAX_INPUT_BYTES >> 20} MiB")
    return data.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n").removesuffix("\n")
