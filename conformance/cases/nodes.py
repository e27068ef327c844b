"""Nodes of users' own graphs. The catalogue lists none: the check on first use makes them."""

from crosstie.conformance.errors import Declined
from crosstie.conformance.harness import attachments
from crosstie.conformance.harness.catalogue import case
from crosstie.conformance.harness.traced import Bench
from crosstie.core.errors import TraceError


@case("nodes of graphs", "Programs", ())
def node(bench: Bench, op: str = "", digest: str = "") -> None:
    try:
        attachments.get(digest).build(bench)
    except (ValueError, IndexError, TraceError) as error:
        # The user's program must not stop because the check cannot make up operands for it.
        raise Declined(f"no operands could be made for it: {error}") from None
