"""The chat that `crosstie run` begins when it has no prompt."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator

from crosstie.plugins.cli.options import note
from crosstie.plugins.cli.replies import Replier
from crosstie.plugins.cli.values import UsageError
from crosstie.plugins.files import PromptError, Tokenizer
from crosstie.plugins.generation import ContextExceeded

Message = dict[str, str]

_ROOM_FOR_A_REPLY = 0.25
"""The share of the context that earlier turns must leave free."""
_QUOTES = '"""'
_HELP = """\
/clear   forgets the conversation
/exit    leaves, as Ctrl-D does
Ctrl-C   stops a reply
A line that ends with \\ goes on in the next. A message between two \"\"\" may have any lines.
Sampling: temperature {0.temperature:g}, top-k {0.top_k}, top-p {0.top_p:g}, min-p {0.min_p:g}"""


def chat(replier: Replier, tokenizer: Tokenizer, opening: list[Message]) -> None:
    """Each piped line is a turn. At a terminal, Ctrl-C ends only the reply, and a refused turn only itself."""
    if not tokenizer.has_chat_template:
        raise UsageError(f"{replier.engine.file.source} has no chat template, so it cannot chat; give it a prompt")
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        note("/help lists the commands, and Ctrl-D leaves.")
    turns: list[Message] = []
    for line in _messages() if at_terminal else _lines():
        if line == "/help" and at_terminal:
            note(_HELP.format(replier.sampling))
            continue
        if line == "/exit":
            return
        if line == "/clear":
            turns = []
            continue
        try:
            kept, prompt_ids = _fit(replier, tokenizer, opening, [*turns, {"role": "user", "content": line}])
            with _deferring_interrupts(replier.interrupted) if at_terminal else contextlib.nullcontext():
                turns = [*kept, {"role": "assistant", "content": replier.reply(prompt_ids).text}]
        except (ContextExceeded, PromptError) as error:
            if not at_terminal:
                raise
            note(f"error: {error}")


def _line(prompt: str = "") -> str:
    try:
        return input(prompt if sys.stdout.isatty() else "").removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise PromptError(f"standard input is not valid {error.encoding}: {error.reason}") from None


def _lines() -> Iterator[str]:
    with contextlib.suppress(EOFError):
        while True:
            yield from filter(None, [_line().strip()])


def _messages() -> Iterator[str]:
    """What is typed at a terminal."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` editing and history)
    with contextlib.suppress(EOFError):
        while True:
            text = _line("> ").strip()
            if text.startswith(_QUOTES):
                text = text.removeprefix(_QUOTES)
                while not text.rstrip().endswith(_QUOTES):
                    text += "\n" + _line(". ")
                text = text.rstrip().removesuffix(_QUOTES)
            else:
                while text.endswith("\\"):
                    text = text[:-1] + "\n" + _line(". ").rstrip()
            yield from filter(None, [text.strip("\n")])
    note("")


def _fit(
    replier: Replier, tokenizer: Tokenizer, opening: list[Message], turns: list[Message]
) -> tuple[list[Message], list[int]]:
    """The latest turns that leave room for a reply, and their tokens."""
    context = replier.engine.context
    room = min(int(context * _ROOM_FOR_A_REPLY), replier.max_tokens or context)
    for start in range(0, len(turns), 2):
        prompt_ids = tokenizer.encode_chat([*opening, *turns[start:]])
        if len(prompt_ids) + room <= context:
            break
    replier.engine.validate(prompt_ids)
    if start:
        note(f"The oldest {start} messages no longer fit the context of {context:,} tokens, and are forgotten.")
    return turns[start:], prompt_ids


@contextlib.contextmanager
def _deferring_interrupts(interrupted: threading.Event) -> Iterator[None]:
    """The first Ctrl-C sets the event, so that no step is cut in half. The second acts as usual."""

    def defer(number: int, frame: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, usual)

    usual = signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        interrupted.clear()
