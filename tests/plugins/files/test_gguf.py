import gc
import os
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from hypothesis import given, settings
from hypothesis import strategies as st

import crosstie as ct
from crosstie.core.graph.dtypes import QUANTISED_TYPES
from crosstie.plugins.files import ModelFileError, open_model
from crosstie.plugins.files.gguf_header import parse_header
from crosstie.plugins.files.weight_types import CONVERTED_TYPES
from tests.support.text_models import write_gguf

TENSORS = {f"t{index}": np.arange(64, dtype=np.float32).reshape(2, 32) + index for index in range(5)}
KEYS = {"llama.block_count": 3, "names": ["a", "篇"], "scores": [0.5, 2.0], "on": True}


def stored(tensor):
    return tensor.view.storage.constant.load()


@pytest.fixture(scope="module")
def valid(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("gguf") / "valid.gguf", KEYS, TENSORS).read_bytes()


scalars = [st.integers(-(2**31), 2**31 - 1), st.floats(width=32, allow_nan=False), st.booleans(), st.text()]
any_keys = st.dictionaries(
    st.text(min_size=1).map("k.".__add__), st.one_of(*scalars, *(st.lists(each, min_size=1) for each in scalars))
)


@given(keys=any_keys, shapes=st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=4), max_size=3))
@settings(max_examples=25)
def test_what_the_gguf_package_writes_is_read_back(tmp_path_factory, keys, shapes):
    tensors = {f"t{at}": np.random.default_rng(at).random(shape).astype("f2") for at, shape in enumerate(shapes)}
    file = open_model(write_gguf(tmp_path_factory.getbasetemp() / "any.gguf", keys, tensors))
    assert {key: file.metadata[key] for key in keys} == {
        key: tuple(value) if isinstance(value, list) else value for key, value in keys.items()
    }
    assert file.tensors.keys() == tensors.keys()
    for name, values in tensors.items():
        np.testing.assert_array_equal(stored(file.tensors[name]), values, strict=True)


@given(data=st.data())
@settings(max_examples=200)
def test_any_damage_gives_a_model_or_an_error_that_names_the_file(tmp_path_factory, valid, data):
    damaged, path = bytearray(valid), tmp_path_factory.getbasetemp() / "damaged.gguf"
    patches = st.tuples(st.integers(0, parse_header(valid, "").nbytes), st.binary(min_size=1, max_size=8))
    for at, patch in data.draw(st.lists(patches, min_size=1, max_size=3)):
        damaged[at : at + len(patch)] = patch
    path.write_bytes(damaged)
    try:
        file = open_model(path)
    except ModelFileError as error:
        assert str(path) in str(error)
    else:
        assert all(stored(tensor).nbytes == tensor.nbytes for tensor in file.tensors.values())


def test_a_file_cut_anywhere_is_refused_on_opening(valid, tmp_path):
    path = tmp_path / "cut.gguf"
    for length in [*range(0, len(valid), 7), len(valid) - 1]:
        path.write_bytes(valid[:length])
        with pytest.raises(ModelFileError, match=r"cut\.gguf is (truncated|not a GGUF file)"):
            open_model(path)


def header(tensors, keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest


NAME = struct.pack("<Q", 1) + b"k"
TWO_TENSORS = NAME + struct.pack("<IQIQQ", 1, 16, 0, 0, 1) + b"j" + struct.pack("<IQIQ", 1, 16, 0, 32)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"<!DOCTYPE html>" * 4, "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "little-endian"),
        (header(2**60, 0), "claims 1,152,921,504,606,846,976 tensors"),
        (header(0, 2**60), "keys"),
        (header(0, 1, struct.pack("<Q", 2**63)), "ends inside its header"),
        (header(0, 1, NAME + struct.pack("<IIQ", 9, 4, 2**40)), "more values"),
        (header(0, 1, NAME + struct.pack("<IIQ", 9, 9, 1)), "unsupported type 9"),
        (header(1, 0, NAME + struct.pack("<I", 2**31)), "axes"),
        (header(1, 0, NAME + struct.pack("<IQQIQ", 2, 2**62, 2**62, 0, 0)), "truncated"),
        (header(1, 0, NAME + struct.pack("<IQIQ", 1, 33, 2, 0)), "cannot be Q4_0"),
        (header(1, 0, NAME + struct.pack("<IQIQ", 1, 256, Kind.Q8_K, 0)), "weight type Q8_K"),
        (header(1, 0, NAME + struct.pack("<IQIQ", 1, 8, 0, 4)), "at offset 4"),
        (header(2, 0, TWO_TENSORS + bytes(256)), "tensors k and j overlap"),
        (header(1, 0, NAME + struct.pack("<IQIQ", 1, 256, 999, 0)), "weight type number 999"),
        (header(0, 0), "general.architecture is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_explained(tmp_path, data, message):
    (tmp_path / "bad.gguf").write_bytes(data)
    with pytest.raises(ModelFileError, match=message):
        open_model(tmp_path / "bad.gguf")


def test_every_weight_type_has_ggufs_number_and_size(tmp_path):
    blocks = {each.name: (np.ones((3, 2 * each.itemsize), np.uint8), Kind[each.name]) for each in QUANTISED_TYPES}
    file = open_model(write_gguf(tmp_path / "types.gguf", {}, blocks))
    for dtype in QUANTISED_TYPES:
        assert gguf.GGML_QUANT_SIZES[Kind[dtype.name]] == (dtype.block, dtype.itemsize)
        assert (file.tensors[dtype.name].dtype, file.tensors[dtype.name].shape) == (dtype, (3, 2 * dtype.block))


def test_any_part_opens_a_split_file_and_a_missing_part_is_named(tmp_path):
    write_gguf(tmp_path / "split.gguf", KEYS, TENSORS, split_max_tensors=2)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    for part in parts:
        file = open_model(part)
        assert file.metadata.integer("block_count") == 3
        assert all(np.array_equal(stored(file.tensors[name]), values) for name, values in TENSORS.items())
    parts[1].unlink()
    with pytest.raises(ModelFileError, match=r"split-00002-of-00003\.gguf is missing"):
        open_model(parts[0])


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="the system does not list a process's mappings")
def test_a_weight_that_a_device_has_copied_is_no_longer_mapped(tmp_path):
    path = write_gguf(tmp_path / "mapped.gguf", {}, TENSORS)
    weight = open_model(path).tensors["t1"]
    held = stored(weight)
    assert str(path) in Path("/proc/self/maps").read_text()
    del held
    run = ct.jit(lambda x: ct.linear(x, weight), "reference")
    np.testing.assert_allclose(np.asarray(run(np.ones((1, 32), np.float32)))[0], TENSORS["t1"].sum(axis=1))
    gc.collect()
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_a_model_survives_its_file_being_replaced(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", {}, TENSORS)
    file = open_model(path)
    write_gguf(tmp_path / "new.gguf", {}, {}).replace(path)
    np.testing.assert_array_equal(stored(file.tensors["t4"]), TENSORS["t4"])


def test_a_file_that_is_overwritten_after_opening_is_an_error(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", {}, TENSORS)
    os.utime(path, (0, 0))
    file = open_model(path)
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(ModelFileError, match="written to since it was opened"):
        stored(file.tensors["t4"])


@pytest.mark.parametrize("name", CONVERTED_TYPES)
def test_a_converted_type_is_within_a_step_of_the_gguf_packages_values(tmp_path, name):
    block, itemsize = gguf.GGML_QUANT_SIZES[Kind[name]]
    blocks = np.random.default_rng(0).integers(0, 256, (600, itemsize), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, Kind[name])).max(axis=1)
    blocks = blocks[(largest > 0.05) & (largest < 1e4)][:12].reshape(2, 3, 2 * itemsize)
    weight = open_model(write_gguf(tmp_path / "model.gguf", {}, {"w": (blocks, Kind[name])})).tensors["w"]
    assert (weight.dtype.name, weight.shape) == ("Q8_0", (2, 3, 2 * block))
    found = gguf.dequantize(stored(weight), Kind.Q8_0).reshape(-1, 32)
    expected = gguf.dequantize(blocks, Kind[name]).reshape(-1, 32)
    assert (np.abs(found - expected) <= np.abs(expected).max(axis=1, keepdims=True) / 200).all()
