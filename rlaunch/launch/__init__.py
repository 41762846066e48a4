"""From a profile to running processes, and back to none."""
