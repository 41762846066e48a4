"""The learning curves of users' own scripts."""
