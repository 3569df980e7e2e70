"""Which models are loaded, in which processes, and for how long."""
