"""A device that runs the oracles."""

from collections.abc import Callable, Sequence

import numpy as np

from crosstie.backends import (
    Capabilities,
    DeviceInfo,
    HostMemory,
    KernelDevice,
    Node,
    Partition,
    Refusal,
    host_memory_bytes,
)
from crosstie.backends.dtypes import ELEMENT_TYPES, to_stored
from crosstie.backends.ops import Copy, Embed, Gather, Scatter
from crosstie.backends.reference.oracles import numbers, oracle_of


class ReferenceDevice(HostMemory, KernelDevice):
    capabilities = Capabilities(strided_copy=True, live_context=True).with_types(ELEMENT_TYPES)

    def __init__(self, backend: str = "reference", index: int = 0) -> None:
        info = DeviceInfo("numpy, in float64", host_memory_bytes(), driver=f"numpy {np.__version__}")
        super().__init__(backend, index, info)

    def kernels(self, node: Node) -> Sequence[str] | Refusal:
        if node.rules:
            return Refusal("it runs each op as written, so that it can judge fused ones")
        if not oracle_of(node.op) and not isinstance(node.op, Copy | Gather | Scatter | Embed):
            return Refusal(f"it has no oracle for {node.op.name}")
        return ["oracle"]

    def bind(self, node: Node, partition: Partition) -> Callable[[], None]:
        inputs, outputs = ([partition.numpy(view) for view in views] for views in (node.inputs, node.outputs))
        source, target = (node.inputs or node.outputs)[0].dtype, node.outputs[0].dtype
        oracle = oracle_of(node.op)

        def run() -> None:
            # Ops that only move data work on the raw form, which keeps every bit and reads no more than it must.
            if isinstance(node.op, Copy):
                outputs[0][...] = inputs[0]
            elif isinstance(node.op, Gather | Embed):
                rows = inputs[0][np.clip(inputs[1], 0, len(inputs[0]) - 1)]
                outputs[0][...] = rows if isinstance(node.op, Gather) else numbers(rows, source)
            elif isinstance(node.op, Scatter):
                inside = (inputs[1] >= 0) & (inputs[1] < len(outputs[0]))
                rows = inputs[0][inside]
                outputs[0][inputs[1][inside]] = rows if source is target else to_stored(numbers(rows, source), target)
            elif oracle:
                values = [numbers(raw, view.dtype) for raw, view in zip(inputs, node.inputs, strict=True)]
                with np.errstate(all="ignore"):
                    results = oracle(*values)
                results = results if isinstance(results, tuple) else (results,)
                for output, view, result in zip(outputs, node.outputs, results, strict=True):
                    output[...] = to_stored(result, view.dtype)

        return run
