"""Small ONNX models for tests, written in ONNX's text form or as single nodes."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
from onnx import helper, numpy_helper  # noqa: E402

from crosstie.plugins.onnx import InferenceSession  # noqa: E402


def parsed(text, opset=18, functions="", **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> model {text} {functions}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def one_node(op, inputs, outputs=1, opset=18, fixed=(), **attributes):
    """The model and its feed. An input that is None is left out, and those at the places in `fixed` are weights."""
    domain, _, name = op.rpartition(".")
    named = {f"in{at}": np.asarray(each) for at, each in enumerate(inputs) if each is not None}
    results = [
        f"out{at}" if wanted else ""
        for at, wanted in enumerate([True] * outputs if isinstance(outputs, int) else outputs)
    ]
    given = [f"in{at}" if each is not None else "" for at, each in enumerate(inputs)]
    weights = [numpy_helper.from_array(named.pop(f"in{at}"), f"in{at}") for at in fixed]
    declared = [
        helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for key, x in named.items()
    ]
    node = helper.make_node(name, given, results, domain=domain, **attributes)
    graph = helper.make_graph(
        [node], op, declared, [onnx.ValueInfoProto(name=each) for each in results if each], weights
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), named


def both(model, feed, device="reference"):
    """Each of our outputs beside onnxruntime's."""
    peer = pytest.importorskip("onnxruntime")
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    options = peer.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    ours = InferenceSession(source, device, strict=True).run(None, feed)
    return list(zip(ours, peer.InferenceSession(source, options).run(None, feed), strict=True))


def distance(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    return np.linalg.norm(found.astype(np.float64) - expected) / max(np.linalg.norm(expected.astype(np.float64)), 1e-30)
