"""Reads the small text files of a model folder."""

import json
from pathlib import Path
from typing import Any

from crosstie.plugins.files.errors import ModelFileError
from crosstie.plugins.files.mapped import MappedFile

MAX_TEXT_BYTES = 2**27


def read_text(path: Path) -> str:
    file = MappedFile(path)
    if file.size > MAX_TEXT_BYTES:
        raise ModelFileError(f"{path} has {file.size:,} bytes, and the limit is {MAX_TEXT_BYTES:,}")
    try:
        return str(file.map(0, file.size), "utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ModelFileError(f"{path} is not UTF-8 text: {error.reason} at byte {error.start:,}") from None


def read_object(path: Path) -> dict[str, Any]:
    """A JSON object, which is empty when the file is absent."""
    if not path.exists():
        return {}
    try:
        values = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelFileError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ModelFileError(f"{path} must hold a JSON object")
    return values
