"""Keeping a run's processes alive, and ending them all."""
