"""A device that OpenVINO lists. Its buffers are host memory, which the compiled models read in place."""

import atexit
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from crosstie import DeviceError, DeviceLost, OutOfMemory
from crosstie.backends import (
    PLAIN,
    Buffer,
    Capabilities,
    Constant,
    DeviceInfo,
    Executable,
    GraphDevice,
    HostMemory,
    Node,
    Partition,
    Refusal,
    expr,
    formulas_in,
    host_memory_bytes,
)
from crosstie.backends.dtypes import BASIC_TYPES, i8
from crosstie.backends.openvino import pooling, products, scalars, weights
from crosstie.backends.openvino.executable import Model
from crosstie.backends.openvino.library import ov
from crosstie.backends.openvino.lowering import LOWERINGS
from crosstie.backends.ops import L2Norm, LayerNorm, Linear, MapReduce, OverCache, RmsNorm, Softmax

_LONGEST_ROW = 2**16
_EXIT_SECONDS, _POLL_SECONDS = 30, 3


class OpenVinoDevice(HostMemory, GraphDevice):
    survives_fork = False

    def __init__(self, core: Any, target: str, index: int) -> None:
        self._core, self.target, self._lost = core, target, ""
        self._inside, self._exiting = threading.RLock(), False
        atexit.register(self._keep_threads_out)
        description = f"{core.get_property(target, 'FULL_DEVICE_NAME').strip()} (OpenVINO {target})"
        # An array is held by the host, and again by the device while a model uses it.
        memory, own = host_memory_bytes(), f"{target.partition('.')[0]}_DEVICE_TOTAL_MEM_SIZE"
        if own in core.get_property(target, "SUPPORTED_PROPERTIES"):
            memory = min(memory, int(core.get_property(target, own)))
        super().__init__("openvino", index, DeviceInfo(description, memory, f"OpenVINO {ov.get_version()}"))
        self._weight_layout = weights.BY_CHANNEL if target.startswith("NPU") else weights.COMPRESSED
        # The compiler for NPUs takes only static shapes.
        live_context = not target.startswith("NPU")
        # It accepts 64-bit types, but computes them in 32 bits.
        functions = expr.BASIC_FUNCTIONS | {"tan", "atan", "erf"}
        dtypes = frozenset({*BASIC_TYPES, i8})
        self.capabilities = Capabilities(
            strided_copy=True, replay=True, live_context=live_context, dtypes=dtypes, functions=functions
        )

    def _keep_threads_out(self) -> None:
        """A daemon thread that returns from OpenVINO while Python is shutting down aborts the process."""
        self._exiting = self._inside.acquire(timeout=_EXIT_SECONDS)

    def settings(self) -> dict[str, Any]:
        """OpenVINO's own defaults depend on the processor, and may be as low as bf16."""
        has_f32 = "FP32" in self._core.get_property(self.target, "OPTIMIZATION_CAPABILITIES")
        precision = {"INFERENCE_PRECISION_HINT": "f32" if has_f32 else "f16"}
        if self.target.startswith("GPU"):
            # It then narrows nothing itself. In the model, only products against narrow weights are f16.
            precision = {"EXECUTION_MODE_HINT": "ACCURACY"}
        wanted: dict[str, Any] = {
            **precision,
            "KV_CACHE_PRECISION": "f16",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": weights.ACTIVATION_GROUP,
            "PERFORMANCE_HINT": "LATENCY",
            "ENABLE_CPU_PINNING": False,
            "TBB_PARTITIONER": "STATIC",  # a decode step is many small ops, too short to gain from work stealing
            "CPU_DENORMALS_OPTIMIZATION": False,
        }
        if threads := os.environ.get("CROSSTIE_THREADS", "").strip():
            if not threads.isdecimal() or not int(threads):
                raise DeviceError(f"CROSSTIE_THREADS must be a positive whole number, not {threads!r}")
            wanted["INFERENCE_NUM_THREADS"] = int(threads)
        supported = self._core.get_property(self.target, "SUPPORTED_PROPERTIES")
        settings = {name: value for name, value in wanted.items() if name in supported}
        # Its compiler of fused kernels has been tested only on x86.
        untested = self.target == "CPU" and self._core.get_property("CPU", "DEVICE_ARCHITECTURE") != "intel64"
        return settings | {"SNIPPETS_MODE": "DISABLE"} if untested else settings

    def kernels(self, node: Node) -> Sequence[str] | Refusal:
        if type(node.op) not in LOWERINGS and not isinstance(node.op, OverCache):
            return Refusal(f"OpenVINO has no {node.op.name} op")
        if isinstance(node.op, OverCache) and node.inputs[1].dtype.integer:
            return Refusal("it attends over caches of floats")
        if any(view.dtype.quantised and not view.whole_constant for view in node.inputs):
            return Refusal("OpenVINO keeps weights compressed only when they are whole constants")
        if (
            isinstance(node.op, RmsNorm | L2Norm | LayerNorm | Softmax | Linear)
            and node.inputs[0].shape[-1] > _LONGEST_ROW
        ):
            return Refusal("OpenVINO's own kernel would lose digits in the sum of so long a row")
        if node.rules and not all(view.size for view in node.inputs):
            return Refusal("it does not fuse work on empty operands")
        if isinstance(node.op, MapReduce) and not pooling.windows_of(node):
            return Refusal("OpenVINO fuses reductions by itself, so it takes only max pooling as one")
        if refusal := products.refusal(node):
            return refusal
        for name in filter(None, map(scalars.missing_function, formulas_in(node))):
            return Refusal(f"OpenVINO has no {name} on this type")
        return ["compressed" if any(view.dtype.quantised for view in node.inputs) else "graph"]

    def layout(self, node: Node, index: int) -> str:
        return self._weight_layout if node.inputs[index].dtype.quantised else PLAIN

    def prepare(self, constant: Constant, layout: str) -> Buffer:
        if layout != self._weight_layout:
            return super().prepare(constant, layout)
        buffer = self.allocate(max(weights.compressed_bytes(constant, layout), 1))
        weights.compress(constant, layout, buffer)
        return buffer

    def compile(self, partition: Partition) -> Executable:
        def compiler(model: Any) -> Any:
            return self._core.compile_model(model, self.target, self.settings())

        with self.reporting("compile"):
            return _Guarded(self, Model(partition, compiler, self.capabilities.live_context, self.target == "CPU"))

    @contextmanager
    def reporting(self, action: str) -> Iterator[None]:
        """Raise OpenVINO's errors as ours. It has one type for them all, so only the text tells them apart."""
        if self._lost:
            raise DeviceLost(self._lost)
        while not self._inside.acquire(timeout=_POLL_SECONDS):
            # Another exit handler may be waiting for this thread.
            if self._exiting:
                raise DeviceError(f"{self.name} cannot {action} a model in another thread while Python exits")
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            cause = " ".join(line for line in str(error).splitlines() if not line.startswith("Exception from"))
            message = f"{self.name} could not {action} a model: {cause.strip()}"
            if isinstance(error, MemoryError) or "bad_alloc" in cause or "Failed to allocate" in cause:
                raise OutOfMemory(message) from error
            if "DEVICE_LOST" in cause:
                self._lost = message
                raise DeviceLost(message) from error
            raise DeviceError(message) from error
        finally:
            self._inside.release()


class _Guarded(Executable):
    def __init__(self, device: OpenVinoDevice, model: Model) -> None:
        self.device, self.model = device, model

    def launch(self) -> None:
        with self.device.reporting("run"):
            self.model.launch()


def find_devices() -> list[OpenVinoDevice]:
    core = ov.Core()
    return [OpenVinoDevice(core, target, index) for index, target in enumerate(core.available_devices)]
