"""A loop that is not unrolled. No device sees it: the planner plans its body, and the runtime repeats that."""

from dataclasses import dataclass

from crosstie.core.graph.nodes import Node, Op, Storage


@dataclass(frozen=True, eq=False, repr=False)
class Loop(Op):
    """(*storages) -> those of them that the body writes, each as a view of all its bytes."""

    name = "loop"
    count: int
    nodes: tuple[Node, ...]
    """The body."""
    parameters: tuple[Storage, ...]
    """For each input, the storage that the body knows it as."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __repr__(self) -> str:
        return f"Loop({self.count} times {len(self.nodes)} nodes)"

    @property
    def keeps_output(self) -> bool:
        return True
