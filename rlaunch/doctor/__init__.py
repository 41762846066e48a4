"""Checks of the machine and of a run, each giving a finding and its fix."""
