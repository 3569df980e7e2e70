"""The one way to ask a model for something, which HTTP and the library share."""
