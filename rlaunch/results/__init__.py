"""Comparisons of runs, with their statistics, tables and plots."""
