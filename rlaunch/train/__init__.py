"""The four training loops, and what they share."""
