"""Profiles: their schema, and loading them from what people type."""
