"""Reads a model's reply as it streams: thinking, text and tool calls, in any format."""
