"""The run directory: all that is known about a run."""
