"""Several batches in one step. Their rows meet each weight together, and part only to use their own state."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.architectures.batch import Batch


@dataclass(frozen=True)
class Packed:
    """It stands in for a `Batch`, beside arrays [1, rows, ...] that have the rows of these end to end."""

    batches: Sequence[Batch]


def takes_packed(layer: object) -> bool:
    """Each class must say so itself, since a subclass may have been written for a `Batch` alone."""
    return bool(vars(type(layer)).get("takes_packed"))


def end_to_end(arrays: Sequence[Tensor]) -> Tensor:
    return ct.concat([each.reshape(1, -1, *each.shape[2:]) for each in arrays], axis=1)


def apart(batch: Batch | Packed, *arrays: Tensor) -> Iterator[tuple[Batch, Sequence[Tensor]]]:
    """Each batch, with its rows of the arrays as [sequences, tokens, ...]."""
    if not isinstance(batch, Packed):
        yield batch, arrays
        return
    start = 0
    for part in batch.batches:
        end = start + part.tokens.size
        yield part, [each[0, start:end].reshape(*part.tokens.shape, *each.shape[2:]) for each in arrays]
        start = end


def for_each(batch: Batch | Packed, function: Callable[..., Tensor], *arrays: Tensor) -> Tensor:
    """`function(a batch, *its rows of the arrays)`, with the results' rows in the order of the arrays'."""
    results = [function(part, *rows) for part, rows in apart(batch, *arrays)]
    return end_to_end(results) if isinstance(batch, Packed) else results[0]
