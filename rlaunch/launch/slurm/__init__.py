"""The `slurm` mode. Slurm places the job; on each node an agent starts that node's supervisors."""
