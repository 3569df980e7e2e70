"""A model as a static list of coarse ops, and what can be worked out from that list."""
