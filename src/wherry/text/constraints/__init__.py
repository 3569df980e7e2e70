"""Holds a reply to a schema, a grammar or well-formed tool calls, through llguidance."""
