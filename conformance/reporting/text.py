"""Makes drivers' words safe to show."""

import re


def printable(text: str) -> str:
    """The text without the characters that would steer a terminal or break XML."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", " ", text)
