"""ONNX's standard backend interface. The module itself serves as the backend, as does its class."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, defs, helper
from onnx.backend import base

import crosstie as ct
from crosstie.plugins.onnx.errors import InvalidInput, Unsupported
from crosstie.plugins.onnx.importing import import_model
from crosstie.plugins.onnx.session import InferenceSession


class PreparedModel(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """The inputs are a dict, a list in the model's order, or one array. The outputs are also found by name."""
        if options:
            raise InvalidInput(f"a run takes no options, but was given {', '.join(options)}")
        if not isinstance(inputs, Mapping):
            names = [each.name for each in self.session.get_inputs()]
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) > len(names):
                raise InvalidInput(f"the model has {len(names)} inputs, not {len(given)}")
            inputs = dict(zip(names, given, strict=False))
        outputs = base.namedtupledict("Outputs", [each.name for each in self.session.get_outputs()])
        return tuple.__new__(outputs, self.session.run(None, inputs))


class Backend(base.Backend):
    """A device is any of crosstie's, such as "vulkan". ONNX's own names, "CPU" and "CUDA:1", are among them."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            ct.find_device(device)
        except ct.DeviceUnavailable:
            return False
        return True

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **options: Any) -> bool:
        try:
            import_model(model, None)
        except Unsupported:
            return False
        return True

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
        # ONNX's test runner passes its own tolerances along.
        options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
        return PreparedModel(InferenceSession(model, device, **options))

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        feed = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feed.items()
        ]
        graph = helper.make_graph(
            [node], node.op_type, declared, [ValueInfoProto(name=name) for name in node.output if name]
        )
        opset = helper.make_opsetid(node.domain, options.pop("opset_version", defs.onnx_opset_version()))
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device, **options).run(feed)


prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
supports_device, is_compatible = Backend.supports_device, Backend.is_compatible
