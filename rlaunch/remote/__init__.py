"""Other machines, reached through the user's own `ssh` and `rsync`."""
