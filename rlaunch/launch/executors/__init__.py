"""Where a run's processes are started. Each `--mode` is one executor, and one line in this table."""

from rlaunch.common.errors import UserError, suggest
from rlaunch.common.references import import_object
from rlaunch.launch.executors.base import Executor

EXECUTORS = {
    "tmux": "rlaunch.launch.executors.tmux:TmuxExecutor",
    "nohup": "rlaunch.launch.executors.local:LocalExecutor",
    "child": "rlaunch.launch.executors.local:ChildExecutor",
    "slurm": "rlaunch.launch.executors.slurm.executor:SlurmExecutor",
}
DEFAULT_MODE = "tmux"


def executor_for(mode: str) -> Executor:
    if mode not in EXECUTORS:
        raise UserError(f"--mode: this rlaunch has no mode '{mode}'. {suggest(mode, EXECUTORS)}")
    return import_object(EXECUTORS[mode])()


def choose_mode(asked: str | None, notices: list[str]) -> str:
    mode = (asked or DEFAULT_MODE).lower()
    if obstacle := executor_for(mode).obstacle():
        notices.append(f"{obstacle}, so the run uses nohup mode.")
        return "nohup"
    return mode
