"""What this machine offers a run: interpreters, cores, GPUs and ports."""
