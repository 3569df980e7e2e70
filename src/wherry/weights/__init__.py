"""Model files and the number formats inside them."""
