"""Until its users have moved."""
