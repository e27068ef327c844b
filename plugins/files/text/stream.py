"""Turns tokens into text as they arrive."""

import codecs
from collections.abc import Callable, Iterable


class TextStream:
    """Gives only whole characters, and holds back what may yet become a stop string.

    The text ends before the stop string that is completed first, so it does not depend on where tokens end.
    """

    def __init__(
        self, token_bytes: Callable[[int], bytes], stop: Iterable[str] = (), unshown: Iterable[str] = ()
    ) -> None:
        """`unshown` are spellings that count toward a stop string, but are no part of the text."""
        self._token_bytes, self._unshown = token_bytes, tuple(unshown)
        self._stops = [each for each in ([stop] if isinstance(stop, str) else stop) if each]
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        if self.stopped:
            return ""
        text = self._held + self._decoder.decode(self._token_bytes(token))
        found = [(text.find(stop) + len(stop), text.find(stop)) for stop in self._stops if stop in text]
        if found:
            self.stopped, self._held = True, ""
            return self._shown(text[: min(found)[1]])
        end = next((at for at in range(len(text)) if self._may_begin_a_stop(text[at:])), len(text))
        self._held = text[end:]
        return self._shown(text[:end])

    def flush(self) -> str:
        """What was held back. The bytes of a character that the last token left unfinished are dropped."""
        held, self._held = self._held, ""
        return self._shown(held)

    def _shown(self, text: str) -> str:
        for spelling in self._unshown:
            text = text.replace(spelling, "")
        return text

    def _may_begin_a_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)
