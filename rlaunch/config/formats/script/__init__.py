"""A shell script as a profile. The script is followed through its parse tree, and nothing in it is ever run."""
