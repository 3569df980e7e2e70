"""Everything between text and tokens."""
