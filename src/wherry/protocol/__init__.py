"""The types that pass between the layers: requests, events, options and steps."""
