"""The boundary with backends: what a device offers and declares, and what it was seen to do."""
