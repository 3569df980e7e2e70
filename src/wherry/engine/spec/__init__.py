"""Speculative decoding: the proposers of draft tokens, and how many a step verifies."""
