"""`InferenceSession`, with the calls of onnxruntime's."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TypeProto, ValueInfoProto, helper

import crosstie as ct
from crosstie.plugins.onnx import values
from crosstie.plugins.onnx.binding import IOBinding, OrtValue
from crosstie.plugins.onnx.errors import InvalidInput, OnnxError
from crosstie.plugins.onnx.graphs import Graph
from crosstie.plugins.onnx.importing import import_model
from crosstie.plugins.onnx.padding.running import PaddingRunner
from crosstie.plugins.onnx.providers import Providers, chosen_device, provider_of
from crosstie.plugins.onnx.reading import Source, read_model
from crosstie.plugins.onnx.running import Runner
from crosstie.plugins.onnx.settings import (
    RunOptions,
    SessionOptions,
    report_unused,
    unused_run_options,
    unused_session_options,
)
from crosstie.plugins.onnx.values import Value

_OUTPUT_CHOICES_KEPT = 16


@dataclass(frozen=True)
class NodeArg:
    """An input or output of a model."""

    name: str
    type: str
    """As `tensor(float)` or `seq(tensor(int64))`."""
    shape: list[int | str | None]
    """An axis whose length varies has its name, or None."""


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]
    graph_description: str = ""


def _type_text(declared: TypeProto) -> str:
    if declared.HasField("sequence_type"):
        return f"seq({_type_text(declared.sequence_type.elem_type)})"
    if declared.HasField("optional_type"):
        return f"optional({_type_text(declared.optional_type.elem_type)})"
    return f"tensor({values.type_name(declared.tensor_type.elem_type)})"


def _shape(declared: TypeProto) -> list[int | str | None]:
    axes = declared.tensor_type.shape.dim
    return [
        each.dim_value if each.HasField("dim_value") and each.dim_value >= 0 else each.dim_param or None
        for each in axes
    ]


def _described(infos: Sequence[ValueInfoProto]) -> list[NodeArg]:
    return [NodeArg(each.name, _type_text(each.type), _shape(each.type)) for each in infos]


def _as_array(value: Any, wanted: np.dtype[Any]) -> NDArray[Any]:
    """Python's numbers have no type of their own, so they take the wanted one if that is of their kind."""
    array = np.asarray(value)
    if not isinstance(value, list | tuple | int | float):
        return array
    integers = array.dtype.kind in "iu" and wanted.kind in "iu"
    fits = integers or not array.size or np.can_cast(array.dtype, wanted, "same_kind")
    return np.array(array.tolist(), wanted).reshape(array.shape) if fits else array


def _checked(name: str, value: Any, declared: TypeProto) -> Value:
    value = value.array if isinstance(value, OrtValue) else value
    if declared.HasField("optional_type"):
        return None if value is None else _checked(name, value, declared.optional_type.elem_type)
    if declared.HasField("sequence_type"):
        if not isinstance(value, list | tuple):
            raise InvalidInput(f"the input {name!r} is a sequence, so give a list, not a {type(value).__name__}")
        element = TypeProto()
        element.CopyFrom(declared.sequence_type.elem_type)
        element.tensor_type.ClearField("shape")
        return [_checked(name, each, element) for each in value]
    wanted = helper.tensor_dtype_to_np_dtype(declared.tensor_type.elem_type)
    try:
        array: Any = value if isinstance(value, ct.Tensor) else _as_array(value, wanted)
    except (ValueError, OverflowError) as error:
        raise InvalidInput(f"the input {name!r} is not an array of {wanted}: {error}") from None
    found = helper.tensor_dtype_to_np_dtype(values.code_of(array)) if isinstance(array, ct.Tensor) else array.dtype
    if found != wanted:
        raise InvalidInput(f"the input {name!r} must be of {wanted}, not {found}")
    shape = _shape(declared)
    fits = len(shape) == array.ndim and all(
        n == m for n, m in zip(shape, array.shape, strict=True) if isinstance(n, int)
    )
    if declared.tensor_type.HasField("shape") and not fits:
        raise InvalidInput(f"the input {name!r} must have the shape {shape}, not {list(array.shape)}")
    return array


def _only(what: str, given: Any, other: Any) -> Any:
    if other is not None:
        raise OnnxError(f"give the {what} once, not both {given!r} and {other!r}")
    return given


class InferenceSession:
    """An ONNX model, given as a path or as bytes, on a device: by default the best one present.

    With `strict`, work that would have to leave the device is an error. `providers` are onnxruntime's names for
    devices. With `padding`, one program serves several lengths of input. Other keywords are options of `ct.jit`.

    As in onnxruntime, the model may also be followed by `SessionOptions` and then by the providers.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        device: str | ct.Device | Sequence[str | ct.Device] | SessionOptions | None = None,
        strict: bool | Providers | None = False,
        *,
        providers: Providers | None = None,
        padding: bool = True,
        sess_options: SessionOptions | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(device, str | ct.Device | Sequence | None):
            device, sess_options = None, _only("SessionOptions", device, sess_options)
        if isinstance(strict, Sequence):
            strict, providers = False, _only("providers", strict, providers)
        unused = unused_session_options(sess_options)
        if providers or provider_options:
            _only("device or providers", providers or provider_options, device)
            device, tuning = chosen_device(providers or [], provider_options)
            unused |= tuning
        self._model, path = read_model(path_or_bytes)
        self._graph = import_model(self._model, path)
        self._giving = functools.lru_cache(_OUTPUT_CHOICES_KEPT)(self._graph.giving)
        self._declared = {each.name: each.type for each in self._model.graph.input}
        self._options, self._pads = {"strict": bool(strict), **options}, padding
        self._use(ct.find_devices(device or None))
        report_unused(unused)

    def _use(self, devices: tuple[ct.Device, ...]) -> None:
        ct.jit(device=devices, **self._options)  # A wrong option is refused now, and not at the first run.
        self.devices, self._runner = devices, Runner(devices, self._options)
        self._padding = PaddingRunner(self._runner) if self._pads else None

    def get_providers(self) -> list[str]:
        """Those of the devices in use."""
        return list(dict.fromkeys(map(provider_of, self.devices)))

    def set_providers(self, providers: Providers, provider_options: Sequence[Mapping[str, Any]] | None = None) -> None:
        device, unused = chosen_device(providers, provider_options)
        self._use((device,))
        report_unused(unused)

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a run needs."""
        return _described([each for each in self._model.graph.input if each.name not in self._graph.constants])

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return _described([each for each in self._model.graph.input if each.name in self._graph.constants])

    def get_outputs(self) -> list[NodeArg]:
        return _described(self._model.graph.output)

    def get_modelmeta(self) -> ModelMetadata:
        model, custom = self._model, {each.key: each.value for each in self._model.metadata_props}
        return ModelMetadata(
            model.producer_name,
            model.graph.name,
            model.domain,
            model.doc_string,
            model.model_version,
            custom,
            model.graph.doc_string,
        )

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs, or all of them, as numpy arrays. An input is numpy's array or crosstie's."""
        report_unused(unused_run_options(run_options))
        return [values.to_numpy(each) for each in self._results(output_names, input_feed)]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """The outputs are on the host."""
        report_unused(unused_run_options(run_options))
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values)))

    def io_binding(self) -> IOBinding:
        return IOBinding()

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        report_unused(unused_run_options(run_options))
        if not iobinding.places:
            raise InvalidInput(f"no output is bound; bind any of {list(self._graph.outputs)}")
        iobinding.deliver(self._results(list(iobinding.places), iobinding.inputs))

    def _results(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Value]:
        graph, feed = self._graph_for(output_names), self._checked_feed(input_feed)
        return (self._padding and self._padding.outputs(graph, feed)) or self._runner.run(graph, feed)

    def plans(self, input_feed: Mapping[str, Any]) -> list[ct.Plan]:
        """Run the model, and give the plan of each program that does any work, in order."""
        runner, plans = Runner(self.devices, self._options), dict[int, ct.Plan]()
        runner.watch = lambda plan: plans.update({id(plan): plan} if plan.graph.nodes else {})
        runner.run(self._graph_for(None), self._checked_feed(input_feed))
        return list(plans.values())

    def _graph_for(self, output_names: Sequence[str] | None) -> Graph:
        outputs = self._graph.outputs
        if isinstance(output_names, str) or not set(output_names or ()) <= set(outputs):
            raise InvalidInput(f"cannot give the outputs {output_names!r}; ask for a list of any of {list(outputs)}")
        return self._giving(tuple(output_names or outputs))

    def _checked_feed(self, feed: Mapping[str, Any]) -> dict[str, Value]:
        declared = self._declared
        if not isinstance(feed, Mapping):
            raise InvalidInput(f"give the inputs as a dict with the keys {list(declared)}, not a {type(feed).__name__}")
        if unknown := [name for name in feed if name not in declared]:
            raise InvalidInput(f"the model has no input {unknown[0]!r}; its inputs are {list(declared)}")
        given = {name: None for name, kind in declared.items() if kind.HasField("optional_type")}
        given |= {name: _checked(name, value, declared[name]) for name, value in feed.items()}
        if missing := [name for name in declared if name not in given and name not in self._graph.constants]:
            raise InvalidInput(f"the run lacks the inputs {missing}")
        return given
