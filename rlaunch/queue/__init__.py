"""Runs that wait for room on the machine, and sweeps of many runs."""
