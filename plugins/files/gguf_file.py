"""Opens a GGUF file, or all the parts of a split one."""

import re
from pathlib import Path

import crosstie as ct
from crosstie.core.graph import Constant
from crosstie.core.graph.dtypes import WEIGHT_TYPES, dtype_of
from crosstie.plugins.files.errors import ModelFileError
from crosstie.plugins.files.gguf_header import MAX_HEADER_BYTES, TensorEntry, parse_header
from crosstie.plugins.files.mapped import MappedFile
from crosstie.plugins.files.metadata import Metadata

_TYPE_NAMES = {
    **{0: "f32", 1: "f16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 10: "Q2_K", 11: "Q3_K"},
    **{12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 20: "IQ4_NL", 23: "IQ4_XS", 26: "i32", 30: "bf16", 39: "MXFP4"},
}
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
    tensors = {}
    for entry in header.tensors:
        dtype = _dtype(path, entry)
        if entry.name in tensors:
            raise ModelFileError(f"{path} is damaged: it has two tensors called {entry.name}")
        if not entry.shape or 0 in entry.shape or entry.shape[-1] % dtype.block or entry.offset % alignment:
            raise ModelFileError(
                f"{path} is damaged: tensor {entry.name} cannot be {dtype}{list(entry.shape)} at offset {entry.offset}"
            )
        tensors[entry.name] = file.tensor(entry.name, entry.shape, dtype, start + entry.offset)
    return metadata, tensors


def _dtype(path: Path, entry: TensorEntry) -> ct.DType:
    if entry.type_id in _TYPE_NAMES:
        return dtype_of(_TYPE_NAMES[entry.type_id])
    from gguf import GGMLQuantizationType

    name = {kind.value: kind.name for kind in GGMLQuantizationType}.get(entry.type_id, f"number {entry.type_id}")
    raise ModelFileError(
        f"{path}: tensor {entry.name} has the weight type {name}, which crosstie cannot decode; "
        f"use a file in {', '.join(dtype.name.upper() for dtype in WEIGHT_TYPES)}"
    )
