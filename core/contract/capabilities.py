"""The one vocabulary of declarations, conformance cases, certificates and routing."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from crosstie.core.errors import DeviceError
from crosstie.core.graph import Node, Op, View
from crosstie.core.graph.dtypes import BASIC_TYPES, ELEMENT_TYPES, DType, f32
from crosstie.core.graph.expr import BASIC_FUNCTIONS, FUNCTIONS, Expr
from crosstie.core.graph.primitives import Fused, Matmul

DEVICE_FEATURES = (
    "strided_copy",
    "async_host_copy",
    "events",
    "pinned_memory",
    "peer_copy",
    "replay",
    "batch_invariance",
    "live_context",
)
ZEROED = "device:zeroed"
"""Disabled where `Buffer.zeroed` is not to be believed."""
REBIND = "device:rebind"
"""Disabled where `Executable.rebind` is not to be used."""
ONE_CALL = "device:one_call"
"""Disabled where `replay` is declared but untrue. Disabling `device:replay` goes further: nothing is launched twice."""
DEVICE_TAGS = (*(f"device:{name}" for name in DEVICE_FEATURES), ZEROED, REBIND, ONE_CALL)
FASTEST_COPY = "pitched"
"""The name of a copy kernel that stands for the fastest of the others offered, and so is unused if any is disabled."""
SPECIAL_VALUES = "values:special"
"""Marks a check on unusual values. No node has this tag, so it is never part of a class."""
VECTOR_BYTES = 16
SIZE_BANDS = ((0, "empty"), (2**10, "small"), (2**20, "medium"), (2**31 - 1, "large"))
LENGTHS = {"256": 2**8, "4K": 2**12, "64K": 2**16, "1M": 2**20, "16M": 2**24}
"""A node has a tag for each of these that it passes, so what is disabled at one length is so at all greater ones."""
RANKS = (2, 4, 6)
FIXED_TAGS = (
    *(f"{kind}:over_{name}" for kind in ("extent", "depth") for name in LENGTHS),
    *(f"rank:over_{rank}" for rank in RANKS),
    *(f"layout:{name}" for name in ("dense", "offset", "strided", "transposed", "reversed", "broadcast")),
    *(f"size:{name}" for name in ("empty", "small", "medium", "large", "huge", "ragged")),
    *("alignment:unaligned", "precision:full", "mode:invariant", "weights:view"),
)
"""The tags that `tags_of` gives besides those of ops, kernels, types, functions and rules."""


@dataclass(frozen=True)
class Capabilities:
    """What a device declares about itself as a whole. `Device.kernels` declares what it does per op."""

    strided_copy: bool = False
    """It runs `Copy` on views that are not contiguous."""
    async_host_copy: bool = False
    """`upload` and `download` can be queued when the host side is its own pinned memory."""
    events: bool = False
    pinned_memory: bool = False
    peer_copy: bool = False
    """`copy` takes a source on any device for which `is_peer` holds."""
    replay: bool = False
    """One launch of an executable is one call to the driver."""
    batch_invariance: bool = False
    """It honours `Node.invariant`."""
    live_context: bool = False
    """Attention over a cache costs what the positions ask for, whatever the length of the cache that it is shown."""
    alignment: int = 256
    """Every storage starts at a multiple of this inside its buffer."""
    max_allocation: int = 2**62
    dtypes: frozenset[DType] = frozenset(BASIC_TYPES)
    """The element types that it computes itself. It is never shown another."""
    functions: frozenset[str] = BASIC_FUNCTIONS
    """The names, among `expr.FUNCTIONS`, of the scalar functions that it has. It is never shown another."""
    matmul_dtypes: frozenset[DType] = frozenset({f32})
    """The types that its `Matmul` can give."""
    narrow_attention: bool = False
    """With 16-bit q, k and v, its `Attention` rounds only the softmax's weights, and can store that type too."""
    channels_last: frozenset[DType] = frozenset()
    """The types in which its convolutions run best when a place's channels are adjacent in memory."""

    def __post_init__(self) -> None:
        vocabularies: dict[str, Collection[object]] = {
            "dtypes": ELEMENT_TYPES,
            "functions": FUNCTIONS,
            "matmul_dtypes": [dtype for dtype in ELEMENT_TYPES if dtype.bits >= 32],
            "channels_last": ELEMENT_TYPES,
        }
        for name, known in vocabularies.items():
            object.__setattr__(self, name, frozenset(getattr(self, name)))
            if unknown := [each for each in getattr(self, name) if each not in known]:
                raise DeviceError(f"Capabilities.{name} cannot hold {unknown[0]!r}; it takes any of {list(known)}")

    @property
    def emulated_dtypes(self) -> frozenset[DType]:
        """The other types that it can compute, in the ones that it has. It can hold and move every type."""
        return frozenset(dtype for dtype in ELEMENT_TYPES if dtype.integer and dtype not in BASIC_TYPES) - self.dtypes

    def with_types(self, dtypes: Collection[DType]) -> "Capabilities":
        """For a device that has every scalar function, and all the primitives in each of these types."""
        products = frozenset(dtype for dtype in dtypes if dtype.bits >= 32)
        return replace(self, dtypes=frozenset(dtypes), functions=frozenset(FUNCTIONS), matmul_dtypes=products)

    def refusal(self, node: Node) -> "Refusal | None":
        """Why the node is outside what is declared, if it is."""
        if missing := dtypes_in(node) - self.dtypes:
            return Refusal(f"it does not declare {_listed(missing)}")
        if lacking := {name for formula in formulas_in(node) for name in formula.functions} - self.functions:
            return Refusal(f"it does not declare the function {_listed(lacking)}")
        products = {part.outputs[0].dtype for part in _parts(node) if isinstance(part.op, Matmul)}
        if not products <= self.matmul_dtypes:
            return Refusal(f"it does not declare matmul in {_listed(products - self.matmul_dtypes)}")
        return None

    def without(self, disabled: "tuple[Disabled, ...]") -> "Capabilities":
        """What is left once features, tagged `device:NAME`, are disabled."""
        off: dict[str, Any] = {
            name: False for name in DEVICE_FEATURES if any(entry.tags == {f"device:{name}"} for entry in disabled)
        }
        if any(entry.tags == {ONE_CALL} for entry in disabled):
            off["replay"] = False
        return replace(self, **off)


@dataclass(frozen=True)
class Refusal:
    """A no, with its reason."""

    reason: str


@dataclass(frozen=True)
class Disabled:
    """A class of work that a device must not be given: whatever has all of these tags."""

    tags: frozenset[str]
    reason: str


def _listed(items: Collection[object]) -> str:
    return " or ".join(sorted(map(str, items)))


def _parts(node: Node) -> tuple[Node, ...]:
    """The nodes whose ops and views a kernel for this one works from."""
    return (node, *node.body) if isinstance(node.op, Fused) else (node,)


def formulas_in(node: Node) -> Iterator[Expr]:
    """The scalar expressions among the parameters of a node's op."""
    for part in _parts(node):
        for value in vars(part.op).values():
            yield from (each for each in (value if isinstance(value, tuple) else (value,)) if isinstance(each, Expr))


def dtypes_in(node: Node) -> set[DType]:
    """The element types that a node reads, writes or computes in."""
    stored = {view.dtype for part in _parts(node) for view in part.views if not view.dtype.quantised}
    return stored.union(*(formula.dtypes for formula in formulas_in(node)))


def _layouts(view: View) -> set[str]:
    found = {"offset"} if view.offset and view.span[0] else set()
    if view.contiguous:
        return found
    strides = [stride for length, stride in zip(view.shape, view.strides, strict=True) if length > 1]
    moving = [abs(stride) for stride in strides if stride]
    if 0 in strides:
        found.add("broadcast")
        lengths = [1 if stride == 0 else length for length, stride in zip(view.shape, view.strides, strict=True)]
        if view._replace(shape=tuple(lengths)).contiguous:
            return found
    if min(strides) < 0:
        found.add("reversed")
    return found | {"strided" if moving == sorted(moving, reverse=True) else "transposed"}


def _magnitudes(node: Node) -> set[str]:
    """`extent` is the longest axis of any operand, and `depth` the length of the rows that the op works along."""
    extent = max((length for view in node.views for length in view.shape), default=1)
    by_rows = node.inputs and node.inputs[0].shape and node.op.name not in ("map", "copy", "gather", "scatter")
    measures = {"extent": extent, "depth": node.inputs[0].shape[-1] if by_rows else 1}
    rank = max(len(view.shape) for view in node.views)
    tags = {f"{kind}:over_{name}" for kind, n in measures.items() for name, limit in LENGTHS.items() if n > limit}
    return tags | {f"rank:over_{limit}" for limit in RANKS if rank > limit}


def op_tags() -> set[str]:
    """The tag of every op that has been defined so far, by crosstie or by a plugin."""
    kinds = Op.__subclasses__()
    for kind in kinds:
        kinds += kind.__subclasses__()
    return {f"op:{kind.name}" for kind in kinds if getattr(kind, "name", "")}


def tags_of(node: Node, kernel: str) -> frozenset[str]:
    """The classes that a node falls in when it runs as `kernel`. None of them is a literal shape."""
    tags = {f"op:{node.op.name}", f"kernel:{kernel}", *node.op.tags, *(f"rule:{rule}" for rule in node.rules)}
    for view in node.views:
        tags.add(f"dtype:{view.dtype}")
        tags.update(f"layout:{layout}" for layout in _layouts(view))
        if view.offset % VECTOR_BYTES:
            tags.add("alignment:unaligned")
        if view.shape and view.shape[-1] % 8:
            tags.add("size:ragged")
    if not any(tag.startswith("layout:") for tag in tags):
        tags.add("layout:dense")
    if all(view.dtype is f32 for view in node.views if view.dtype.compute is f32) and "dtype:f32" in tags:
        tags.add("precision:full")
    if not all(part.inputs[index].whole_constant for part in node.body or (node,) for index in part.op.weight_inputs):
        tags.add("weights:view")
    if node.invariant:
        tags.add("mode:invariant")
    extent = max(end - start for start, end in (view.span for view in node.views))
    tags.add("size:" + next((band for limit, band in SIZE_BANDS if extent <= limit), "huge"))
    return frozenset(tags | _magnitudes(node))
