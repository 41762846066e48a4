"""What is true of a run now: its records, checked against the processes that are really alive."""

import socket
from contextlib import suppress

from msgspec import Struct

from rlaunch.common.errors import RunError, some
from rlaunch.runs.presence import Elsewhere, Presence, is_queued, presence_of
from rlaunch.runs.progress import NonFinite, non_finite_name
from rlaunch.runs.records import END_STATES, Cause, Heartbeat, Job, Manifest, Member, Outcome, ProcessRecord, Progress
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
    activity: str | None = None  # what rlaunch waits for, such as a save
    held: bool = False  # it has ended, and waits for `rlaunch restart`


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
    labels: list[str] = []
    started: float = 0
    task: str | None = None
    host: str | None = None
    non_finite_return: NonFinite | None = None  # tells a diverged return from none, since both are null in JSON
    output: str = ""  # the script's `{run_dir}`
    cause: Cause | None = None  # why it ended
    killed: list[str] = []  # the processes that did not stop in time

    @property
    def has_ended(self) -> bool:
        return self.state in END_STATES


def is_live(run: RunDir) -> bool:
    """Whether the run is queued, or rlaunch is starting, running or stopping it, on this machine or another."""
    try:
        return presence_of(run, run.manifest()).is_live
    except (RunError, PermissionError):
        with suppress(OSError):
            return (keeper := run.keeper.read()) is not None and keeper.identity.is_alive()
        return False


def is_elsewhere(run: RunDir) -> bool:
    """Whether the run is live or queued on another machine that shares this home."""
    manifest = run.manifest()
    if is_queued(run):
        return manifest.launches[-1].host != socket.gethostname()
    return isinstance(presence_of(run, manifest), Elsewhere)


def _process_status(
    run: RunDir, member: Member, record: ProcessRecord | None, heartbeat: Heartbeat | None, presence: Presence
) -> ProcessStatus:
    state, log = "waiting" if presence.is_live else "stopped", str(run.log(member.name))
    status = ProcessStatus(member.name, state, None, 0, None, log, member.optional)
    if record:
        status.state, status.pid = presence.process(record)
        status.restarts, status.exit_code, status.node = record.restarts, record.exit_code, record.node
        status.cause, status.error, status.error_time = record.cause, record.error, record.error_time
        if presence.is_live:
            status.activity, status.held = record.activity, record.held
    status.device = heartbeat.device if heartbeat else None
    return status


def _killed(records: dict[str, ProcessRecord | None]) -> dict[str, float]:
    """The time that each killed process was given. TensorBoard and htop have nothing to lose."""
    given = {name: record.killed_after for name, record in records.items() if record and name not in ("tb", "htop")}
    return {name: seconds for name, seconds in given.items() if seconds is not None}


def _describe_kills(killed: dict[str, float], outcome: Outcome) -> str:
    if not killed:
        return ""
    text = f". rlaunch had to kill {some(list(killed), 3)}"
    if outcome.kill_after != 0:
        text += f", which did not stop within {min(killed.values()):g} s"
    return text + (". For more time to save, raise supervision.stop_timeout" if outcome.kill_after is None else "")


def _tunnel(manifest: Manifest, job: Job) -> str:
    port, user = manifest.ports["tb"], job.login.partition("@")[0]
    return f"ssh -N -L {port}:127.0.0.1:{port} -J {job.login} {user}@{manifest.nodes[0].name}"


def _time_split(heartbeats: list[Heartbeat]) -> dict[str, float] | None:
    seconds = {name: sum(beat.seconds.get(name, 0) for beat in heartbeats) for name in ACTIVITIES}
    total = sum(seconds.values())
    return {name: round(spent / total, 3) for name, spent in seconds.items()} if total else None


def read_status(run: RunDir) -> RunStatus:
    manifest = run.manifest()
    presence = presence_of(run, manifest)
    live, outcome, keeper, job = presence.is_live, run.outcome.read(), run.keeper.read(), run.job.read()
    beats = {member.name: run.heartbeat(member.name).read() for member in manifest.members}
    records = {member.name: run.record(member.name).read() for member in manifest.members}
    processes = [_process_status(run, m, records[m.name], beats[m.name], presence) for m in manifest.members]
    state: str
    reason: str | None = None
    error, killed = None, _killed(records)
    if not live and outcome:
        state, reason, error = outcome.state, outcome.reason + _describe_kills(killed, outcome), outcome.error
        if unsaved := [f"{name} raised {it.stop_error}" for name, it in records.items() if it and it.stop_error]:
            reason += f". As it stopped, {some(unsaved, 3)}"
    elif verdict := presence.verdict():
        state, reason = verdict
    elif keeper is None or not keeper.working:
        state = "starting"
    else:
        stalled = keeper.stalled or any(p.state == "stalled" and not p.optional for p in processes)
        state = "stalled" if stalled else "running"
        if outcome and any(process.activity for process in processes):
            reason = f"it is stopping, because {outcome.reason}"

    progress = run.progress.read() or Progress()
    is_advancing = (
        live and state != "queued" and (state == "elsewhere" or not reason) and not (keeper and keeper.stalled)
    )
    speed = progress.steps_per_second if is_advancing else 0.0
    steps_left = max(0, (manifest.steps or 0) - progress.step)
    tmux = run.tmux.read() if live and presence.is_on_this_machine else None
    has_board = any(p.name == "tb" and p.pid for p in processes) and manifest.tensorboard is not None
    return RunStatus(
        name=run.name,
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
        labels=run.labels.read() or [],
        started=manifest.launches[0].time,
        task=manifest.task,
        non_finite_return=non_finite_name(progress.mean_return),
        host=manifest.launches[-1].host,
        output=str(run.path / manifest.output),
        cause=None if live else outcome.cause if outcome else Cause.VANISHED,
        killed=list(killed),
    )
