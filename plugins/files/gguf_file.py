"""Opens a GGUF file, or all the parts of a split one."""

import itertools
import re
from pathlib import Path

from crosstie.core.graph import Constant, dense_nbytes
from crosstie.plugins.files.errors import ModelFileError
from crosstie.plugins.files.gguf_header import MAX_HEADER_BYTES, parse_header
from crosstie.plugins.files.mapped import MappedFile
from crosstie.plugins.files.metadata import Metadata
from crosstie.plugins.files.weight_types import stored_type

_DEFAULT_ALIGNMENT = 32
_PART_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf")


def read_gguf(path: Path) -> tuple[Metadata, dict[str, Constant], list[Path]]:
    """The metadata, the tensors and their files. Any part of a split file stands for the whole."""
    metadata, tensors = _read_part(path)
    parts = [path]
    count = metadata.integer("split.count", 1, maximum=99_999)
    if count > 1:
        parts = _part_paths(path, count)
        metadata, tensors = _read_parts(parts)
    return Metadata(str(path), metadata, metadata.text("general.architecture")), tensors, parts


def _part_paths(path: Path, count: int) -> list[Path]:
    named = _PART_NAME.fullmatch(path.name)
    if not named:
        raise ModelFileError(f"{path} is one of {count} parts; name them like model-00001-of-{count:05}.gguf")
    return [path.with_name(f"{named[1]}-{index + 1:05}-of-{count:05}.gguf") for index in range(count)]


def _read_parts(parts: list[Path]) -> tuple[Metadata, dict[str, Constant]]:
    headers, tensors = [], {}
    for index, part in enumerate(parts):
        if not part.exists():
            raise ModelFileError(f"{part} is missing; put all {len(parts)} parts of the model in one folder")
        metadata, more = _read_part(part)
        if metadata.integer("split.no") != index:
            raise metadata.error("split.no", f"must be {index} in a file of this name")
        headers.append(metadata)
        tensors.update(more)
    expected = headers[0].integer("split.tensors.count")
    if len(tensors) != expected:
        raise ModelFileError(
            f"{parts[0]} and its other parts hold {len(tensors)} tensors, not {expected}; download them again"
        )
    return headers[0], tensors


def _read_part(path: Path) -> tuple[Metadata, dict[str, Constant]]:
    file = MappedFile(path)
    header = parse_header(file.map(0, min(file.size, MAX_HEADER_BYTES)), str(path))
    metadata = Metadata(str(path), header.values)
    alignment = metadata.integer("general.alignment", _DEFAULT_ALIGNMENT, minimum=1)
    start = header.nbytes + -header.nbytes % alignment
    tensors: dict[str, Constant] = {}
    for entry in header.tensors:
        dtype = stored_type(str(path), entry)
        aligned = entry.offset % alignment == 0 and (start + entry.offset) % dtype.stored_as.itemsize == 0
        if entry.name in tensors:
            raise ModelFileError(f"{path} is damaged: it has two tensors called {entry.name}")
        if not entry.shape or 0 in entry.shape or entry.shape[-1] % dtype.block or not aligned:
            raise ModelFileError(
                f"{path} is damaged: tensor {entry.name} cannot be {dtype}{list(entry.shape)} at offset {entry.offset}"
            )
        tensors[entry.name] = file.tensor(entry.name, entry.shape, dtype, start + entry.offset)
    for first, second in itertools.pairwise(sorted(header.tensors, key=lambda entry: entry.offset)):
        if first.offset + dense_nbytes(first.shape, tensors[first.name].dtype) > second.offset:
            raise ModelFileError(f"{path} is damaged: tensors {first.name} and {second.name} overlap")
    return metadata, tensors
