"""A terminal-first launcher for reinforcement-learning runs."""
