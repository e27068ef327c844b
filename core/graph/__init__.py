"""The one vocabulary: types, scalar expressions, views, nodes and the eight primitives."""

from crosstie.core.graph.nodes import (
    PLAIN,
    Bytes,
    Constant,
    Graph,
    Node,
    Op,
    Role,
    Shape,
    Storage,
    View,
    dense_nbytes,
    dense_strides,
    merge_axes,
)

__all__ = [
    "PLAIN",
    "Bytes",
    "Constant",
    "Graph",
    "Node",
    "Op",
    "Role",
    "Shape",
    "Storage",
    "View",
    "dense_nbytes",
    "dense_strides",
    "merge_axes",
]
