"""Shows what the server does: traces, metrics, plans and the page."""
