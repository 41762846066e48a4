"""Telling the user about runs: their own commands at an end or a stall, and experiment trackers."""
