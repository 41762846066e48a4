"""The user's code as it was when a run began: a record of it, and a frozen copy to run from."""
