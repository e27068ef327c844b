"""What a node should give: operands to try, the oracle that runs it on the host, and how far a device may depart."""
