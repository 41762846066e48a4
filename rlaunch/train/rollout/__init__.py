"""Playing environments and recording the steps."""
