"""Einstein's summation notation, as contractions of two arrays at a time."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from crosstie.core.arrays.products import contract, factors
from crosstie.core.arrays.reductions import sum
from crosstie.core.arrays.shapes import broadcast_to, diagonal, moveaxis, permute_dims
from crosstie.core.errors import TraceError, require
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.tensor import Operand, Tensor

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
Label = str | int
"""A letter, or a place among the axes that `...` stands for, counted back from their end."""


class _Term(NamedTuple):
    array: Tensor
    labels: list[Label]

    def in_order(self, labels: Sequence[Label]) -> Tensor:
        return permute_dims(self.array, [self.labels.index(label) for label in labels])

    def keeping(self, needed: set[Label]) -> "_Term":
        """Summed over its other labels."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return _Term(sum(self.array, axes), [label for label in self.labels if label in needed]) if axes else self


def _labels(text: str, rank: int | None, unnamed: int = 0) -> list[Label]:
    match = _TERM.fullmatch(text)
    if match is None:
        raise TraceError(f"einsum: {text!r} is not made of letters and one '...'")
    before, dots, after = match.groups()
    if rank is not None:
        unnamed = rank - len(before) - len(after)
        require(unnamed == 0 or (unnamed > 0 and bool(dots)), f"einsum: {text!r} does not fit an array of {rank} axes")
    return [*before, *range(-unnamed if dots else 0, 0), *after]


def _without_repeated_labels(array: Tensor, labels: list[Label]) -> _Term:
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            pair = [axis for axis, each in enumerate(labels) if each == label][:2]
            require(array.shape[pair[0]] == array.shape[pair[1]], f"einsum: the axes {label!r} of one array differ")
            array = diagonal(moveaxis(array, pair, (-2, -1)))
            labels = [*(each for axis, each in enumerate(labels) if axis not in pair), label]
    return _Term(array, labels)


def _lengths(terms: Sequence[_Term]) -> dict[Label, int]:
    lengths: dict[Label, int] = {}
    for array, labels in terms:
        for label, length in zip(labels, array.shape, strict=True):
            known = lengths.get(label, 1)
            name = label if isinstance(label, str) else "..."
            require(length == known or 1 in (length, known), f"einsum: {name!r} has lengths {known} and {length}")
            lengths[label] = known if length == 1 else length
    return lengths


def _result_labels(text: str | None, used: Sequence[Label]) -> list[Label]:
    unnamed = len({label for label in used if isinstance(label, int)})
    if text is None:
        text = "..." + "".join(sorted(each for each in used if isinstance(each, str) and used.count(each) == 1))
    labels = _labels(text, None, unnamed)
    require(len(set(labels)) == len(labels), f"einsum: the result {text!r} repeats a letter")
    require(set(labels) <= set(used), f"einsum: the result {text!r} has a letter that no operand has")
    return labels


def _joined(a: _Term, b: _Term, needed: set[Label]) -> _Term:
    a, b = a.keeping(needed | set(b.labels)), b.keeping(needed | set(a.labels))
    shared = [label for label in a.labels if label in b.labels]
    batch, depth = [each for each in shared if each in needed], [each for each in shared if each not in needed]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    product = contract(a.in_order(batch + rows + depth), b.in_order(batch + columns + depth), len(batch), len(depth))
    return _Term(product, batch + rows + columns)


@eager
def einsum(equation: str, *operands: Operand) -> Tensor:
    """Sums of products in Einstein's notation, as numpy's, in the type that `matmul` would give.

    Of three or more operands, the pair with the smallest product goes first.

    >>> print(ct.einsum("ij,j->i", [[1, 2], [3, 4]], [10, 1]))
    [12 34]
    """
    inputs, arrow, output = "".join(equation.split()).partition("->")
    texts, (arrays, dtype) = inputs.split(","), factors(*operands)
    require(len(texts) == len(arrays), f"einsum: {equation!r} takes {len(texts)} operands, not {len(arrays)}")
    labelled = [_labels(text, array.ndim) for text, array in zip(texts, arrays, strict=True)]
    result = _result_labels(output if arrow else None, [label for labels in labelled for label in labels])
    terms = list(map(_without_repeated_labels, arrays, labelled))
    lengths = _lengths(terms)
    terms = [_Term(broadcast_to(array, [lengths[label] for label in labels]), labels) for array, labels in terms]

    def needed_after(pair: tuple[int, int]) -> set[Label]:
        return {*result, *(label for at, term in enumerate(terms) if at not in pair for label in term.labels)}

    def size_of_product(pair: tuple[int, int]) -> int:
        return math.prod(
            lengths[each] for each in {*terms[pair[0]].labels, *terms[pair[1]].labels} & needed_after(pair)
        )

    while len(terms) > 1:
        pair = min(itertools.combinations(range(len(terms)), 2), key=size_of_product)
        product = _joined(terms[pair[0]], terms[pair[1]], needed_after(pair))
        terms = [*(term for at, term in enumerate(terms) if at not in pair), product]
    found = terms[0].keeping(set(result)).in_order(result).astype(dtype)
    return found.copy() if len(arrays) == 1 else found
