"""Files that are run by path, in interpreters that need not have rlaunch installed."""
