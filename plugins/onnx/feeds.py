"""Inputs for a model on the command line: read from files, or made up."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from crosstie.plugins.onnx.errors import InvalidInput
from crosstie.plugins.onnx.session import InferenceSession, NodeArg

Feed = dict[str, NDArray[Any]]
_BATCH, _LENGTH = 1, 64
"""The lengths of a first axis and of any other, where the model leaves them open."""


def read_feed(session: InferenceSession, arguments: Sequence[str]) -> Feed:
    """Each argument is NAME=FILE.npy, a .npz file of named arrays, or a .npy file that is named after its input."""
    feed: Feed = {}
    needed = [each.name for each in session.get_inputs()]
    for argument in arguments:
        name, _, file = ("", "", argument) if Path(argument).is_file() else argument.rpartition("=")
        try:
            loaded = np.load(file)
            only = name or (needed[0] if len(needed) == 1 else Path(file).stem)
            arrays = {only: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except (ValueError, EOFError, zipfile.BadZipFile):
            raise InvalidInput(f"{file} is not a .npy or .npz file of numbers, or is truncated") from None
        if name and list(arrays) != [name]:
            raise InvalidInput(f"{file} names its own arrays, {list(arrays)}; give it without {name}=")
        if twice := feed.keys() & arrays.keys():
            raise InvalidInput(f"the input {min(twice)!r} is given twice")
        feed |= arrays
    return feed


def completed(session: InferenceSession, feed: Feed, lengths: Mapping[str, int]) -> Feed:
    """With what it lacks made up: floats at random, and integers of 1, which suit both ids and masks."""
    inputs, rng = session.get_inputs(), np.random.default_rng(0)
    named = {axis for each in inputs for axis in each.shape if isinstance(axis, str)}
    if unknown := lengths.keys() - named:
        raise InvalidInput(f"the model has no axis called {min(unknown)!r}; its named axes are {sorted(named)}")
    given = (zip(each.shape, feed[each.name].shape, strict=False) for each in inputs if each.name in feed)
    known = {axis: length for axes in given for axis, length in axes if isinstance(axis, str)}
    if clash := [axis for axis in lengths if known.get(axis, lengths[axis]) != lengths[axis]]:
        raise InvalidInput(f"the axis {clash[0]!r} has length {known[clash[0]]} in the inputs that are given")
    known |= lengths
    return {each.name: _made_up(each, known, rng) for each in inputs if each.name not in feed} | feed


def _made_up(wanted: NodeArg, known: dict[str, int], rng: np.random.Generator) -> NDArray[Any]:
    if not wanted.type.startswith("tensor("):
        raise InvalidInput(f"cannot make up the input {wanted.name!r}, which is a {wanted.type}")
    shape = []
    for place, axis in enumerate(wanted.shape):
        usual = _LENGTH if place else _BATCH
        shape.append(axis if isinstance(axis, int) else known.setdefault(axis, usual) if axis else usual)
    dtype = helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(wanted.type[len("tensor(") : -1].upper()))
    return (rng.random(shape) if "float" in dtype.name else np.ones(shape)).astype(dtype)
