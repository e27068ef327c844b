"""What a traced case works on. It makes operands, records ops on them, and returns their results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from crosstie.conformance.judging.data import Array, laid_out, poisoned, random_values, random_weights
from crosstie.core.contract.device import Device
from crosstie.core.graph import Bytes, Graph, Node, Role, Shape, Storage, View
from crosstie.core.graph.dtypes import DType, f32, i32, to_stored
from crosstie.core.jit import trees
from crosstie.core.tracing.constants import lazy_constant
from crosstie.core.tracing.tensor import Tensor
from crosstie.core.tracing.trace import Trace


@dataclass
class Bench:
    device: Device
    rng: np.random.Generator
    trace: Trace = field(default_factory=Trace)
    contents: dict[Storage, Bytes] = field(default_factory=dict)
    expected: list[tuple[View, Array, float]] = field(default_factory=list)
    special: bool = False
    """It tries unusual values, so a failure says nothing about layouts or sizes."""
    hostile: bool = False
    """The kernels also run on the further values that `judging.hostile` makes for the same operands."""
    by_nodes: bool = False
    """Only each node is judged. Otherwise a decomposition must also give the result of the ops that it replaced."""
    launches: int = 2
    rule: str = ""
    """The rewrite rule that must apply for the case to mean anything."""
    work: tuple[float, str] | None = None
    """To measure speed: what one launch does, in billions of the unit's bytes or operations, and the unit."""
    routed: Sequence[Node] = ()
    """Nodes that already have their kernels, to run in place of the trace."""

    def _place(self, view: View, raw: Array | None) -> Tensor:
        view.storage.home = self.device
        memory = self.contents[view.storage] = poisoned(view.storage.nbytes)
        if raw is not None:
            view.numpy(memory)[...] = raw
        return Tensor(view)

    def array(self, values: ArrayLike, dtype: DType = f32, layout: str = "dense") -> Tensor:
        """An operand on the device. The gaps that its layout leaves are poisoned."""
        stored = to_stored(np.asarray(values), dtype)
        return self._place(laid_out(stored.shape, dtype, layout), stored)

    def indices(self, values: ArrayLike, layout: str = "dense") -> Tensor:
        return self.array(values, i32, layout)

    def random(
        self, shape: Shape, dtype: DType = f32, layout: str = "dense", values: str = "normal", scale: float = 1
    ) -> Tensor:
        self.special |= values not in ("normal", "positive")
        drawn = random_values(self.rng, shape, dtype, values)
        return self.array(drawn if scale == 1 else drawn * scale, dtype, layout)

    def weights(self, shape: Shape, dtype: DType, layout: str = "constant", spread: float = 0.05) -> Tensor:
        """Weights that the device may repack, rows `sliced` from such weights, or an operand in a given layout."""
        if layout == "sliced":
            return self.weights((shape[0] + 3, *shape[1:]), dtype, spread=spread)[3:]
        raw = random_weights(self.rng, shape, dtype, spread)
        if layout == "constant":
            return lazy_constant(lambda: raw, shape, dtype)
        return self._place(laid_out(shape, dtype, layout), raw)

    def into(self, result: Tensor, layout: str) -> Tensor:
        """Have the last op write this result straight into a view of poisoned memory."""
        nodes = self.trace.nodes
        if layout == "dense" or not nodes:
            return result
        old = next(view for view in nodes[-1].outputs if view.storage is result.view.storage)
        target = self._place(laid_out(old.shape, old.dtype, layout), None)
        nodes[-1] = replace(nodes[-1], outputs=tuple(target.view if v is old else v for v in nodes[-1].outputs))
        return target

    def expect(self, result: Tensor, values: ArrayLike, within: float = 0.0) -> None:
        """State a result that is known without any oracle."""
        self.expected.append((result.view, np.broadcast_to(np.asarray(values, np.float64), result.shape), within))

    def record(self, function: Callable[..., Any], /, *args: Any, **parameters: Any) -> Graph:
        with self.trace.recording():
            returned = trees.flatten(function(self, *args, **parameters))[0]
        kept = {each.view.storage for each in returned if isinstance(each, Tensor)}
        kept |= {view.storage for view, _, _ in self.expected}
        outputs = {
            view.storage: View.dense(view.storage, (view.storage.nbytes // view.dtype.itemsize,), view.dtype)
            for node in self.trace.nodes
            for view in node.outputs
            if view.storage in kept and view.storage.role is Role.TEMPORARY
        }
        return Graph(tuple(self.trace.nodes), (), tuple(outputs.values()))
