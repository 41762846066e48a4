"""Where a run's processes are started: in tmux, detached, or on Slurm."""
