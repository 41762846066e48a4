"""The `slurm` mode. Slurm places the job, and a node runner starts the supervisors on each node."""
