"""Keys or values that lie in the pages of a pool."""

from typing import NamedTuple

import crosstie as ct
from crosstie import Tensor
from crosstie.core.ops.sequence.paged_attention import in_order, quantised

_MOST_SEARCHED = 2**12
"""For up to so many pairs of a token and a page, one fused search is quicker than a gather between two maps."""


class Paged(NamedTuple):
    cells: Tensor
    """[pages, tokens in a page, key heads, size], f16 or else i8."""
    table: Tensor
    """[slots, pages of a context]: each slot's pages in order, and -1 for those that it does not have."""
    scales: Tensor | None = None
    """For i8 cells, the f16 scale of each block of a head."""
    window: int = 0
    """If it keeps only the latest tokens, how many of them a query can see."""

    def pages(self, slots: Tensor, span: int) -> Tensor:
        """Those that hold the first `span` tokens of each of the slots."""
        shown = self.table[:, : -(-span // self.cells.shape[1])]
        return shown if len(shown) == len(slots) == 1 else ct.gather(shown, slots)

    def rows(self, slots: Tensor, positions: Tensor, span: int) -> Tensor:
        """The cell of the pool for each of positions[sequences, tokens]. It is negative for padding."""
        page, pages = self.cells.shape[1], self.pages(slots, span)
        if positions.size * pages.shape[1] <= _MOST_SEARCHED:
            wanted, held, places = ct.broadcast_arrays(positions[..., None], pages[:, None], ct.arange(pages.shape[1]))
            return ct.max(ct.where(wanted // page == places, held * page + wanted % page, -1), axis=-1)
        held = ct.gather(self.table.reshape(-1), slots[:, None] * self.table.shape[1] + positions // page)
        return ct.where(positions >= 0, held * page + positions % page, -1)

    def write(self, rows: Tensor, new: Tensor) -> None:
        if self.scales is not None:
            new, scales = quantised(new, self.scales.shape[-1])
            ct.scatter(self.scales.reshape(-1, *self.scales.shape[2:]), rows, scales)
        ct.scatter(self.cells.reshape(-1, *self.cells.shape[2:]), rows, new)

    def read(self, slots: Tensor, span: int) -> Tensor:
        """A copy of at least the first `span` tokens of each of the slots, as [sequences, tokens, key heads, size]."""
        return in_order(self.cells, self.pages(slots, span), self.scales)
