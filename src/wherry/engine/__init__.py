"""Schedules, caches and samples tokens. It knows no text and no device."""
