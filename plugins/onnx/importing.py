"""Turns ONNX's graphs and functions into steps, and lists everything in them that is not supported."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto, defs, helper

from crosstie.plugins.onnx import operators, table, values  # noqa: F401  (operators fills the table)
from crosstie.plugins.onnx.errors import InvalidModel, Unsupported, supported
from crosstie.plugins.onnx.external_data import ExternalData
from crosstie.plugins.onnx.graphs import Graph, Step
from crosstie.plugins.onnx.idioms import with_idioms
from crosstie.plugins.onnx.reading import read_tensor
from crosstie.plugins.onnx.values import Value

OLDEST_OPSET = 7
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_CONSTANT_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}
_FOR_ONE_PROCESSOR = ". onnxruntime writes nchwc ops for one kind of processor; have it save at ORT_ENABLE_EXTENDED"
_BODIES_KEPT = 32
"""For one node whose function depends on its inputs' types."""


def import_model(model: ModelProto, path: Path | None) -> Graph:
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    importer = _Importer(ExternalData(path), functions, _opsets(model))
    if (opset := importer.opsets.get("", 0)) > defs.onnx_opset_version():
        raise Unsupported(f"the model has opset {opset}; the installed onnx package knows {defs.onnx_opset_version()}")
    for each in (*model.graph.input, *model.graph.output):
        if lacking := _lacking_type(each.type):
            importer.lacking[f"{lacking} (of {each.name!r})"] += 1
    return importer.checked(importer.graph(model.graph, ()))


def _opsets(proto: ModelProto | FunctionProto) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in proto.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _has_changed(op: str, opset: int) -> bool:
    return not defs.has(op, opset) or defs.get_schema(op, OLDEST_OPSET).since_version > opset


def _lacking_type(declared: TypeProto) -> str:
    kind = declared.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return _lacking_type(getattr(declared, kind).elem_type)
    if kind not in (None, "tensor_type"):
        return f"the type {kind.removesuffix('_type')}"
    code = declared.tensor_type.elem_type
    return f"the type {values.type_name(code)}" if code and not values.has_dtype(code) else ""


@dataclass(frozen=True)
class _Importer:
    external: ExternalData
    functions: Mapping[tuple[str, str, str], FunctionProto]
    opsets: Mapping[str, int]
    lacking: Counter[str] = field(default_factory=Counter)
    passed: Mapping[str, AttributeProto] = field(default_factory=dict)
    """The attributes of the call whose function is being read."""
    callers: tuple[FunctionProto, ...] = ()

    def checked(self, graph: Graph) -> Graph:
        if self.lacking:
            listed = [f"{what} in {count} nodes" if count > 1 else what for what, count in sorted(self.lacking.items())]
            remedy = _FOR_ONE_PROCESSOR if any(".nchwc." in each for each in listed) else ""
            raise Unsupported(f"the model needs what is not supported: {'; '.join(listed)}{remedy}")
        return graph

    def graph(self, proto: GraphProto, around: Collection[str]) -> Graph:
        tensors = {each.name: each for each in proto.initializer}
        constants = {name: self._tensor(each) for name, each in tensors.items()}
        constants |= {each.values.name: self._tensor(each) for each in proto.sparse_initializer}
        inputs, outputs = ([each.name for each in side] for side in (proto.input, proto.output))
        graph = self._steps(proto.node, inputs, outputs, constants, around)
        return replace(graph, declared=tuple(each.type for each in proto.output))

    def _tensor(self, proto: Any) -> Value:
        try:
            return read_tensor(proto, self.external)
        except Unsupported:
            self.lacking[f"the type {values.type_name(getattr(proto, 'values', proto).data_type)}"] = 1
            return None

    def _steps(
        self,
        nodes: Sequence[NodeProto],
        inputs: Sequence[str],
        outputs: Sequence[str],
        constants: dict[str, Value],
        around: Collection[str],
    ) -> Graph:
        own, steps = {*inputs, *constants}, []
        visible = {*around, *own}
        for node in _in_order(nodes):
            if node.op_type == "Constant" and not _domain(node.domain):
                constants[node.output[0]] = self._constant(node)
            else:
                steps.append(_with_a_number(self._step(node, visible), constants, inputs))
                if unknown := [name for name in steps[-1].reads if name not in visible]:
                    raise InvalidModel(f"{steps[-1].title} reads {unknown[0]!r}, which nothing before it makes")
            own.update(node.output)
            visible.update(node.output)
        if unknown := [name for name in outputs if name not in visible and not self.callers]:
            raise InvalidModel(f"nothing makes the output {unknown[0]!r}")
        read = dict.fromkeys((*(name for step in steps for name in step.reads), *outputs))
        captured = tuple(name for name in read if name not in own and name in around)
        return with_idioms(Graph(tuple(inputs), (), tuple(steps), constants, captured).giving(outputs))

    def _constant(self, node: NodeProto) -> Value:
        for name, value in self._attributes(node, ()).items():
            if name in ("value", "sparse_value", *_CONSTANT_TYPES):
                return np.array(value, _CONSTANT_TYPES[name]) if name in _CONSTANT_TYPES else value
        self.lacking["the type string"] = 1
        return None

    def _protos(self, node: NodeProto) -> dict[str, AttributeProto]:
        found = {
            each.name: self.passed.get(each.ref_attr_name) if each.ref_attr_name else each for each in node.attribute
        }
        return {name: each for name, each in found.items() if each is not None}

    def _attributes(self, node: NodeProto, visible: Collection[str]) -> dict[str, Any]:
        def converted(value: Any) -> Any:
            if isinstance(value, list):
                return [converted(each) for each in value]
            if isinstance(value, bytes):
                return value.decode(errors="replace")
            if isinstance(value, GraphProto):
                return self.graph(value, visible)
            return self._tensor(value) if hasattr(value, "dims") else value

        return {name: converted(helper.get_attribute_value(each)) for name, each in self._protos(node).items()}

    def _step(self, node: NodeProto, visible: Collection[str]) -> Step:
        domain = _domain(node.domain)
        op = f"{domain}.{node.op_type}" if domain else node.op_type
        step = Step(f"{op} node {node.name or ' '.join(node.output[:1])!r}", tuple(node.input), tuple(node.output))
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            body = self._function(function, self._protos(node))
            return replace(step, body=lambda inputs: body)
        opset = self.opsets.get(domain, 0)
        if not domain and opset < OLDEST_OPSET and _has_changed(node.op_type, opset):
            self.lacking[f"{op} as it was before opset {OLDEST_OPSET}"] += 1
            return step
        operator, defined = table.find(domain, node.op_type, opset), self._definition(node, opset)
        if operator is None:
            self.lacking.update([] if defined else [op])
            return replace(step, body=defined)
        attributes = self._attributes(node, visible)
        refused = operator.refusals(attributes)
        if operator.takes(len(node.input)) is None:
            refused.append("so many inputs")
        for code in (attributes[name] for name in _TYPE_ATTRIBUTES if attributes.get(name)):
            refused += [] if values.has_dtype(code) else [f"the type {values.type_name(code)}"]
        if refused:
            self.lacking.update([] if defined else [f"{op} with {' and '.join(refused)}"])
            return replace(step, body=defined)
        if missing := operator.missing(node.input, attributes):
            raise InvalidModel(f"{step.title} lacks {' and '.join(missing)}")
        captured = tuple(name for each in attributes.values() if isinstance(each, Graph) for name in each.captured)
        return replace(step, op=op, operator=operator, attributes=attributes, body=defined, captured=captured)

    def _function(self, function: FunctionProto, passed: Mapping[str, AttributeProto]) -> Graph:
        if any(function is caller for caller in self.callers):
            raise InvalidModel(f"the function {function.name!r} calls itself")
        inner = replace(
            self,
            opsets={**self.opsets, **_opsets(function)},
            passed={**{each.name: each for each in function.attribute_proto}, **passed},
            callers=(*self.callers, function),
        )
        return inner._steps(function.node, function.input, function.output, {}, ())

    def _definition(self, node: NodeProto, opset: int) -> Callable[[Sequence[Value]], Graph] | None:
        """The function body that ONNX defines for a standard op, which may depend on the types of its inputs."""
        if not defs.has(node.op_type, opset, _domain(node.domain)):
            return None
        schema: Any = defs.get_schema(node.op_type, opset, _domain(node.domain))
        if not (schema.has_function or schema.has_context_dependent_function):
            return None
        given = self._protos(node)

        @functools.lru_cache(_BODIES_KEPT)
        def body(types: tuple[bytes, ...]) -> Graph:
            plain = schema.function_opset_versions
            versions = plain or schema.context_dependent_function_opset_versions
            version = max((each for each in versions if each <= opset), default=min(versions))
            if plain:
                data = schema.get_function_with_opset_version(version)
            else:
                call = NodeProto(op_type=node.op_type, input=node.input, output=node.output, attribute=given.values())
                data = schema.get_context_dependent_function_with_opset_version(
                    version, call.SerializeToString(), types
                )
            supported(data, "this form of the op")
            defaults = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
            importer = replace(self, lacking=Counter())
            graph = importer._function(FunctionProto.FromString(data), defaults | given)
            wanted = zip(graph.outputs, node.output, strict=False)
            return importer.checked(graph.giving([inner if outer else "" for inner, outer in wanted]))

        return lambda inputs: body(tuple(_type_of(each).SerializeToString() for each in inputs))


def _with_a_number(step: Step, constants: Mapping[str, Value], overridable: Collection[str]) -> Step:
    if not (step.operator and step.operator.takes_numbers and len(set(step.inputs)) == 2):
        return step
    name = step.inputs[1]
    value = None if name in overridable else constants.get(name)
    is_number = isinstance(value, np.ndarray) and value.ndim == 0 and value.dtype.kind == "f"
    return replace(step, numbers={name: float(constants[name])}) if is_number else step


def _type_of(value: Value) -> TypeProto:
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type_of(value[0] if value else None))
    return TypeProto() if value is None else helper.make_tensor_type_proto(values.code_of(value), value.shape)


def _in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """ONNX asks for nodes in order, but converters append some, and onnxruntime takes those files."""
    unmade, ordered, waiting = {name for node in nodes for name in node.output if name}, [], list(nodes)
    while waiting:
        later: list[NodeProto] = []
        for node in waiting:
            if unmade.isdisjoint(node.input) and not (later and any(each.HasField("g") for each in node.attribute)):
                ordered.append(node)
                unmade.difference_update(node.output)
            else:
                later.append(node)
        if len(later) == len(waiting):
            raise InvalidModel(f"the node {later[0].name or later[0].op_type!r} depends on its own result")
        waiting = later
    return ordered
