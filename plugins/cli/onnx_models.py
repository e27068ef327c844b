"""`crosstie plan`, `bench` and `run` for an ONNX model."""

from __future__ import annotations

import functools
import inspect
import json
import re
import statistics
import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from crosstie.plugins.cli import values
from crosstie.plugins.cli.options import ALSO_FOR_ONNX, ModelOptions, OnnxOptions, note, timeline

if TYPE_CHECKING:
    from crosstie.plugins.onnx import InferenceSession

_SHOWN_VALUES = 6
_ADDED_TO_NUMPY = 2


@dataclass(frozen=True)
class Loaded:
    options: ModelOptions
    session: InferenceSession
    feed: dict[str, Any]
    made_up: list[str]

    def note_made_up(self) -> None:
        if self.made_up:
            listed = ", ".join(f"{name} {list(self.feed[name].shape)}" for name in self.made_up)
            note(f"These inputs are made up: {listed}.")


def or_for_onnx(for_onnx: Callable[..., None]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Send an ONNX model to another function. An option that the chosen function does not take is refused."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        signature, extras = inspect.signature(command), inspect.signature(OnnxOptions, eval_str=True).parameters
        _, *own = inspect.signature(for_onnx).parameters
        added = [each for name, each in extras.items() if name != "output" or name in own]
        parameters = {each.name: each for each in (*signature.parameters.values(), *added)}

        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            onnx = values.is_onnx(given["model"])
            taken = (*ALSO_FOR_ONNX, *extras, *own) if onnx else signature.parameters
            for name, value in given.items():
                if name not in taken and value != parameters[name].default:
                    kind = "is for language models, not ONNX files" if onnx else "is only for ONNX files"
                    raise values.UsageError(
                        f"{'a prompt' if name == 'prompt' else '--' + name.replace('_', '-')} {kind}"
                    )
            if not onnx:
                return command(**{name: given[name] for name in signature.parameters})
            options = ModelOptions(**{field.name: given[field.name] for field in fields(ModelOptions)})
            return for_onnx(
                _load(options, given["input"] or [], given["axis"] or []), **{name: given[name] for name in own}
            )

        wrapper.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
        wrapper.__annotations__ = {name: each.annotation for name, each in parameters.items()}
        return wrapper

    return decorate


def open_session(options: ModelOptions) -> InferenceSession:
    from crosstie.plugins.onnx import InferenceSession, hub

    devices, settings = options.devices(), options.jit_options()
    values.require_known_ops(settings["disable"])
    return InferenceSession(hub.locate(options.model), devices, **settings)


def _load(options: ModelOptions, inputs: list[str], axes: list[str]) -> Loaded:
    values.require_extra("onnx", "an ONNX model")
    from crosstie.plugins.onnx import feeds

    lengths = {}
    for text in axes:
        if not (parts := re.fullmatch(r"(.+)=\s*(\d{1,9})", text.strip())):
            raise values.UsageError(f"--axis takes NAME=LENGTH, as in batch_size=8, not {text!r}")
        lengths[parts[1].strip()] = int(parts[2])
    session = open_session(options)
    given = feeds.read_feed(session, inputs)
    feed = feeds.completed(session, given, lengths)
    return Loaded(options, session, feed, [name for name in feed if name not in given])


def plan(model: Loaded, kernels: bool, as_json: bool) -> None:
    model.note_made_up()
    plans = model.session.plans(model.feed)
    if as_json:
        listed = [each.summary() | ({"steps": repr(each).splitlines()} if kernels else {}) for each in plans]
        print(json.dumps({"model": model.options.model, "programs": listed}))
        return
    programs = "1 program" if len(plans) == 1 else f"{len(plans)} programs, with the host between them"
    print(f"{model.options.model}: {programs}.")
    for each in plans:
        print(f"\n{each.explain()}" + (f"\n\n{each}" if kernels else ""))


def bench(model: Loaded, repeats: int, trace: Path | None, as_json: bool) -> None:
    def milliseconds() -> float:
        start = time.perf_counter()
        model.session.run(None, model.feed)
        return 1000 * (time.perf_counter() - start)

    model.note_made_up()
    first = milliseconds()
    with timeline(trace):
        times = [milliseconds() for _ in range(repeats)]
    mean, spread, devices = statistics.mean(times), statistics.pstdev(times), model.session.devices
    if as_json:
        shapes = {name: array.shape for name, array in model.feed.items()}
        record = {
            "model": model.options.model,
            "devices": [each.name for each in devices],
            "inputs": shapes,
            "repeats": repeats,
        }
        print(json.dumps(record | {"first_ms": first, "ms": mean, "ms_stddev": spread}))
        return
    print(f"{model.options.model} on {values.names(devices)}")
    print(f"{mean:,.2f} ± {spread:,.2f} ms a run, after a first run of {first:,.0f} ms")


def run(model: Loaded, output: Path | None, trace: Path | None, as_json: bool) -> None:
    if model.made_up:
        raise values.UsageError(f"the run lacks the inputs {model.made_up}; give them with --input NAME=FILE.npy")
    with timeline(trace):
        found = model.session.run(None, model.feed)
    results = dict(_arrays({each.name: value for each, value in zip(model.session.get_outputs(), found, strict=True)}))
    if output:
        # np.savez would take an output called "file" for its own parameter.
        with zipfile.ZipFile(output, "w") as archive:
            for name, array in results.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    # The format lacks bf16 and the narrower types, all of whose values f32 holds.
                    np.save(entry, array.astype(np.float32) if array.dtype.isbuiltin == _ADDED_TO_NUMPY else array)
    if as_json:
        print(json.dumps({name: array.tolist() for name, array in results.items()}))
        return
    for name, array in results.items():
        first = " ".join(f"{each:.6g}" for each in array.flat[:_SHOWN_VALUES].astype(float))
        print(f"{name}: {array.dtype}{list(array.shape)} {first}{' ...' if array.size > _SHOWN_VALUES else ''}")


def _arrays(outputs: dict[str, Any]) -> list[tuple[str, Any]]:
    """The arrays of a sequence are numbered, and an empty optional is left out."""
    found = []
    for name, value in outputs.items():
        parts = {f"{name}.{at}": each for at, each in enumerate(value)} if isinstance(value, list) else {name: value}
        found += [(label, array) for label, array in parts.items() if array is not None]
    return found
