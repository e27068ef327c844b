"""A graph as a list of ATen ops on buffers.

A buffer is a graph's input or an op's result. A tensor is a buffer with a chain of views, which is applied again
wherever the tensor is used, by crosstie or by PyTorch. So a write to a buffer shows in all of its views.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from crosstie.plugins.torch.sizes import Sizes, captured, evaluated, leaves
from crosstie.plugins.torch.table import Operator


class Layout(NamedTuple):
    """A tensor as eager PyTorch would make it. Its numbers may be formulas."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any
    dtype: Any
    device: Any

    @classmethod
    def of(cls, tensor: Any) -> "Layout":
        shape, strides = tuple(map(captured, tensor.shape)), tuple(map(captured, tensor.stride()))
        return cls(shape, strides, captured(tensor.storage_offset()), tensor.dtype, tensor.device)

    def at(self, sizes: Sizes) -> "Layout":
        if not sizes:
            return self
        shape, strides = (tuple(evaluated(each, sizes) for each in numbers) for numbers in self[:2])
        return Layout(shape, strides, evaluated(self.offset, sizes), self.dtype, self.device)

    @property
    def order(self) -> list[int]:
        """The axes, from the outermost in memory to the innermost."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    @property
    def dense(self) -> bool:
        """Whether its elements fill a stretch of memory, once each."""
        return _is_dense(self.shape, self.strides)


@lru_cache(1024)
def _is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    step = 1
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length > 1 and stride != step:
            return False
        step *= length
    return True


@dataclass(eq=False)
class Buffer:
    layout: Layout
    is_input: bool = False


@dataclass(eq=False)
class View:
    op: Any
    args: Sequence[Any]
    """Those after the tensor."""
    kwargs: dict[str, Any]
    layout: Layout
    operator: Operator | None


@dataclass(eq=False)
class Ref:
    """A tensor of the graph."""

    buffer: Buffer
    views: tuple[View, ...] = ()

    @property
    def layout(self) -> Layout:
        return self.views[-1].layout if self.views else self.buffer.layout


@dataclass(eq=False)
class Step:
    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: Sequence[Any]
    """A buffer for each tensor that it makes. Numbers that it gives are here too."""
    writes: Sequence[Buffer] = ()
    operator: Operator | None = None
    """What computes it. Without one, PyTorch does."""
    common_type: Any = None
    """The type to which its operands promote, if they do."""
    lacking: str = ""
    """What to report, if PyTorch does it only because crosstie cannot."""

    @cached_property
    def makes(self) -> list[Buffer]:
        return [each for each in self.results if isinstance(each, Buffer)]

    @cached_property
    def reads(self) -> list[Buffer]:
        return [each.buffer for each in leaves([self.args, self.kwargs]) if isinstance(each, Ref)]


@dataclass(eq=False)
class Recording:
    inputs: Sequence[Any]
    """A buffer for each tensor, and a formula for each number that varies."""
    steps: Sequence[Step]
    outputs: Sequence[Any]

    @cached_property
    def written_inputs(self) -> set[Buffer]:
        return {buffer for step in self.steps for buffer in step.writes if buffer.is_input}

    @cached_property
    def last_read(self) -> dict[Buffer, int]:
        """For each buffer, the last step that needs it. The caller comes after all steps."""
        kept = [*(each.buffer for each in self.outputs if isinstance(each, Ref)), *self.written_inputs]
        found = {buffer: at for at, step in enumerate(self.steps) for buffer in step.reads}
        return found | dict.fromkeys(kept, len(self.steps))
