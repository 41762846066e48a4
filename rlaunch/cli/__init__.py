"""The commands: parse, call one function, print. Each imports what it needs when it runs, to start fast."""
