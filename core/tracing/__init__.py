"""Arrays, and the trace that records what a function does to them."""
