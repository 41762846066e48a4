"""Judging several runs: comparisons and sweeps."""
