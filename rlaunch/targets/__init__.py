"""The places that run a sweep's runs, and other machines, reached through the user's own `ssh` and `rsync`."""
