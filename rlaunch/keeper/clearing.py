from rlaunch.runs.rundir import RunDir

# Beyond a program's own stop_timeout, for its supervisor to clear up after it.
MARGIN_SECONDS = 15.0


def longest_stop(run: RunDir) -> float:
    specs = (run.spec(name).read() for name in run.records())
    return max((spec.stop_timeout for spec in specs if spec), default=10)
