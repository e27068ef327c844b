"""Nodes of users' own graphs. The catalogue lists none: the check on first use makes them."""

from crosstie.conformance import attachments
from crosstie.conformance.bench import Bench
from crosstie.conformance.catalogue import case


@case("nodes of graphs", "Programs", ())
def node(bench: Bench, op: str = "", digest: str = "") -> None:
    attachments.get(digest).build(bench)
