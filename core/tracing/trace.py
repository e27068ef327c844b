"""The trace: the record of what a function does to its arrays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from crosstie.core.contract.device import Device
from crosstie.core.errors import TraceError
from crosstie.core.graph import Node, Op, View


@dataclass
class Trace:
    invariant: bool = False
    device: Device | None = None
    nodes: list[Node] = field(default_factory=list)

    def add(self, op: Op, inputs: Sequence[View], outputs: Sequence[View]) -> None:
        if any(0 not in view.shape for view in outputs):
            self.nodes.append(Node(op, tuple(inputs), tuple(outputs), self.invariant, self.device))

    @contextmanager
    def recording(self) -> Iterator[Trace]:
        token = _trace.set(self)
        try:
            yield self
        finally:
            _trace.reset(token)


_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


def tracing() -> bool:
    return _trace.get() is not None


def current_trace() -> Trace:
    trace = _trace.get()
    if trace is None:
        raise TraceError("this works only inside a function given to ct.jit")
    return trace
