"""What is true of a run now: its records, checked against the processes that are really alive."""

from msgspec import Struct

from rlaunch.common.errors import RunError
from rlaunch.runs.identity import is_alive
from rlaunch.runs.jobs import JobState, recent_state
from rlaunch.runs.records import END_STATES, Heartbeat, Job, Manifest, Member, ProcessRecord, Progress
from rlaunch.runs.rundir import RunDir

ACTIVITIES = ("environment", "inference", "learning", "waiting")
GAME_METRICS = ("test_return", "exploring_return", "success", "rooms", "cells", "map_share", "distance")


class ProcessStatus(Struct):
    name: str
    state: str
    pid: int | None
    restarts: int
    exit_code: int | None
    log: str
    optional: bool
    cause: str | None = None
    error: str | None = None
    error_time: float | None = None
    device: str | None = None
    node: str | None = None


class RunStatus(Struct):
    name: str
    state: str
    dir: str
    step: int
    steps_per_second: float
    episodes: int
    mean_return: float | None
    tensorboard: str | None
    processes: list[ProcessStatus]
    profile: str
    mode: str
    seed: int
    steps: int | None
    seconds: float
    seconds_left: float | None
    time_split: dict[str, float] | None
    reason: str | None
    error: str | None
    tmux_socket: str | None
    metrics: dict[str, float]
    job: str | None
    tunnel: str | None

    @property
    def has_ended(self) -> bool:
        return self.state in END_STATES


def _is_tended(run: RunDir, manifest: Manifest) -> bool:
    if run.is_copy():
        return False
    if job := run.job.read():
        return not recent_state(job).has_ended
    keeper = run.keeper.read()
    if keeper is None:
        return run.outcome.read() is None and manifest.launches[-1].launcher.is_alive()
    return keeper.identity.is_alive() or any(r.supervisor.is_alive() for r in run.records().values())


def is_live(run: RunDir) -> bool:
    """Whether rlaunch is starting, running or stopping the run."""
    try:
        return _is_tended(run, run.manifest())
    except RunError:
        keeper = run.keeper.read()
        return keeper is not None and keeper.identity.is_alive()


def _local_state(record: ProcessRecord, live: bool, failed: bool) -> tuple[str, int | None]:
    pid = record.program.pid if record.program and is_alive(record.program) else None
    if record.state in END_STATES or record.supervisor.is_alive():
        return record.state, pid
    return "running" if pid else "restarting" if live else "failed" if failed else "stopped", pid


def _remote_state(record: ProcessRecord, job: JobState) -> tuple[str, int | None]:
    """A pid on another machine cannot be checked. While its job runs, a record is kept true there."""
    if record.state in END_STATES or not job.is_running:
        return record.state if record.state in END_STATES else "stopped" if job.has_ended else "waiting", None
    return record.state, record.program.pid if record.program and record.state != "restarting" else None


def _process_status(
    run: RunDir, member: Member, heartbeat: Heartbeat | None, live: bool, failed: bool, job: JobState | None
) -> ProcessStatus:
    state, log = "waiting" if live else "stopped", str(run.log(member.name))
    status = ProcessStatus(member.name, state, None, 0, None, log, member.optional)
    if record := run.record(member.name).read():
        status.state, status.pid = _remote_state(record, job) if job else _local_state(record, live, failed)
        status.restarts, status.exit_code, status.node = record.restarts, record.exit_code, record.node
        status.cause, status.error, status.error_time = record.cause, record.error, record.error_time
    status.device = heartbeat.device if heartbeat else None
    return status


def _without_its_job(run: RunDir, job: Job, state: JobState) -> tuple[str, str]:
    """The state and reason of a run whose job does not run, and that has no outcome."""
    keeper, subject = run.keeper.read(), f"its Slurm job {job.id}"
    if not state.has_ended:
        return "starting", f"{subject} is {state.name.lower()}" + (f" ({state.reason})" if state.reason else "")
    how = "has gone" if state.name == "GONE" else f"ended as {state.name}"
    if state.name == "CANCELLED" or (keeper and keeper.interrupted):
        return "stopped", f"{subject} {how}"
    hint = f"See {run.keeper_log}" if keeper else "The run's folder and Python must be on a shared file system"
    return "failed", f"{subject} {how}. {hint}"


def _tunnel(manifest: Manifest, job: Job) -> str:
    port, user = manifest.ports["tb"], job.login.partition("@")[0]
    return f"ssh -N -L {port}:127.0.0.1:{port} -J {job.login} {user}@{manifest.nodes[0].name}"


def _time_split(heartbeats: list[Heartbeat]) -> dict[str, float] | None:
    seconds = {name: sum(beat.seconds.get(name, 0) for beat in heartbeats) for name in ACTIVITIES}
    total = sum(seconds.values())
    return {name: round(spent / total, 3) for name, spent in seconds.items()} if total else None


def read_status(run: RunDir) -> RunStatus:
    manifest = run.manifest()
    live = _is_tended(run, manifest)
    outcome, keeper = run.outcome.read(), run.keeper.read()
    beats = {member.name: run.heartbeat(member.name).read() for member in manifest.members}
    job = run.job.read()
    job_state = recent_state(job) if job else None
    if job_state and job_state.is_running and keeper and keeper.interrupted:  # the records are of its last start
        job_state = JobState("REQUEUEING")
    processes = [_process_status(run, m, beats[m.name], live, outcome is None, job_state) for m in manifest.members]
    is_copy = not live and run.is_copy()
    for process in processes if is_copy else ():
        process.pid, process.state = None, process.state if process.state in END_STATES else "stopped"
    reason = error = None
    state: str
    if not live and outcome:
        state, reason, error = outcome.state, outcome.reason, outcome.error
    elif is_copy:
        state, reason = "stopped", f"it is a copy of {manifest.launches[-1].dir}"
    elif job and job_state and not job_state.is_running:
        state, reason = _without_its_job(run, job, job_state)
    elif not live:
        state = "failed"
        reason = f"its supervisors vanished: {manifest.launches[-1].host} restarted, or they were all killed"
    elif keeper is None or not keeper.working:
        state = "starting"
    else:
        stalled = keeper.stalled or any(p.state == "stalled" and not p.optional for p in processes)
        state = "stalled" if stalled else "running"

    progress = run.progress.read() or Progress()
    is_advancing = live and not reason and not (keeper and keeper.stalled)
    speed = progress.steps_per_second if is_advancing else 0.0
    steps_left = max(0, (manifest.steps or 0) - progress.step)
    tmux = run.tmux.read() if live else None
    has_board = any(p.name == "tb" and p.pid for p in processes) and manifest.tensorboard is not None
    return RunStatus(
        name=manifest.name,
        state=state,
        dir=str(run.path),
        step=progress.step,
        steps_per_second=speed,
        episodes=progress.episodes,
        mean_return=progress.mean_return,
        tensorboard=manifest.tensorboard if has_board else None,
        processes=processes,
        profile=manifest.profile,
        mode=manifest.mode,
        seed=manifest.seed,
        steps=manifest.steps,
        seconds=progress.seconds,
        seconds_left=round(steps_left / speed, 1) if speed and manifest.steps else None,
        time_split=_time_split([beat for beat in beats.values() if beat]),
        reason=reason,
        error=error,
        tmux_socket=tmux.socket if tmux else None,
        metrics={name: progress.scalars[name] for name in GAME_METRICS if name in progress.scalars},
        job=job.id if job else None,
        tunnel=_tunnel(manifest, job) if job and has_board else None,
    )
