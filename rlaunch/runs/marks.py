"""Environment variables that mark a run's processes, so that they can be found wherever they move."""

# On every program, and so on all that it starts: the run's id and the process's name.
RUN_MARK = "RLAUNCH_RUN_ID"
PROCESS_MARK = "RLAUNCH_PROCESS"
# On the keeper, the tmux server and the supervisors: the run's directory.
KEEPER_MARK = "RLAUNCH_KEEPS"
