"""The only module that knows earlier formats. It gives the rest of the code today's form.

A record is upgraded as it is read, so that another person's run, or a read-only one, opens too. Only what cannot wait
is changed on disk: secrets leave the runs' folders.
"""

import copy
import json
import os
import re
import shutil
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlaunch.envs.families import built_in_family
from rlaunch.runs import private
from rlaunch.runs.files import Record, try_lock
from rlaunch.runs.liveness import Identity

HOME_FORMAT = 2

Stored = dict[str, Any]
# What one damaged record may raise. It must not keep the rest of the home from opening.
_DAMAGE = (OSError, LookupError, TypeError, AttributeError, ValueError)

# Runs


def manifest(stored: Stored) -> Stored:
    if stored.get("format", 1) == 1:
        command = stored["launches"][0]["command"]
        made_by = command[2] if command[:2] == ["rlaunch", "sweep"] and len(command) == 3 else None
        return stored | {"format": 2, "output": "", "sweep": made_by}  # a script's {run_dir} was the run's own folder
    return stored


def outcome(stored: Stored) -> Stored:
    if "cause" not in stored and stored["state"] == "stopped" and "shutdown" in stored["reason"]:
        return stored | {"cause": "shutdown"}
    return stored


def code(stored: Stored) -> Stored:
    """The record of a run's or a sweep's source files."""
    if stored.get("format", 1) != 1:
        return stored
    named = stored.get("named", [])
    executable = [name for name in stored["hashes"] if name in named or name.endswith(".sh")]
    outside = [name for name in named if name.startswith("../")]
    return stored | {"format": 2, "executable": executable, "too_large": outside, "unfrozen_by": None}


# Where a run of format 1 kept each part of its private folder.
_SECRETS_IN_RUN = {
    "environ.json": ".environ.json",
    "notify.json": ".notify/settings.json",
    "before-resume.json": ".before-resume.json",
    "launch": "private",
}


def secret_in_run(run: Path, name: str) -> Path:
    """For a run that has no private folder yet."""
    return run / _SECRETS_IN_RUN.get(name, f".{name}")


def remove_secrets_in_run(run: Path) -> None:
    for name in _SECRETS_IN_RUN:
        if (path := secret_in_run(run, name)).is_dir() and not path.is_symlink():
            if (path / "caller.json").exists():  # or else it is the script's own folder of that name
                shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _may_be_running(run: Path, launch: Stored) -> bool:
    keeper = Record(run / "state/keeper.json", Stored).read()
    is_here = launch["host"] == socket.gethostname() and not (run / "job.json").exists()
    return not is_here or (keeper is not None and Identity(**keeper["identity"]).is_alive())


def adopt_run(run: Path, by_path: bool = False) -> None:
    """Give a private folder to a run of format 1 that this home launched.

    Its record has the inodes of the home and the run, or in the first release only the run's path.
    """
    with suppress(*_DAMAGE):
        if private.find(run) or (stored := Record(run / "run.json", Stored).read()) is None or stored["format"] != 1:
            return
        launch = stored["launches"][-1]
        has_inodes = launch.get("inodes") == [private.home().stat().st_ino, run.stat().st_ino]
        if not (has_inodes or (by_path and os.path.realpath(launch["dir"]) == os.path.realpath(run))):
            return
        folder, is_unended = private.claim(run), (secret_in_run(run, "launch") / "caller.json").exists()
        for name in _SECRETS_IN_RUN:
            if (old := secret_in_run(run, name)).is_file():
                shutil.copy(old, folder / name)
        if is_unended:
            (folder / "launch").mkdir()
            for old in secret_in_run(run, "launch").glob("*.json"):
                shutil.copy(old, folder / "launch")
            (run / ".unended").touch()
        if not (is_unended and _may_be_running(run, launch)):  # the keeper of that release still reads them
            remove_secrets_in_run(run)


# Profiles


def profile(stored: Stored) -> Stored:
    """A resolved profile from a run, a checkpoint or a sweep. It goes on under the rules that it had."""
    if stored.get("version", 1) != 1:
        return stored
    stored = _agent_of_0_1(_patient(stored)) | {"version": 2}
    if isinstance(stored.get("env"), dict):
        stored["env"] = _env_as_trained(stored["env"])
    return stored


def _patient(stored: Stored) -> Stored:
    """Version 1 wrote out two default limits, which cut off slow saves and long first steps."""
    stored = copy.deepcopy(stored)
    if stored.get("supervision", {}).get("stop_timeout") == 10:
        del stored["supervision"]["stop_timeout"]
    for process in stored.get("processes", {}).values():
        if (process.get("ready") or {}).get("timeout") == 600:
            del process["ready"]["timeout"]
    return stored


def _env_as_trained(env: dict[str, Any]) -> dict[str, Any]:
    """The `env` section of a profile stored by 0.1 (in a run, checkpoint, sweep or queue), under the rules it had."""
    env_id = str(env.get("id")).strip()
    is_users = bool(re.match("(?!procgen:).*:", env_id))
    earlier: dict[str, Any] = {"atari_rows": [34, 194]}
    if is_users:
        earlier["observations"] = "legacy"
    if "mario" in env_id.casefold():
        earlier["mario"] = {"emulator": "nes-py"}
    if is_users or env.get("wrappers"):
        earlier["returns"] = "wrapped"
    if built_in_family(env_id)[0].name == "gymnasium":
        earlier["action_masks"] = False
    env = earlier | env
    # Today's spelling of the same screen, so that these runs compare equal with new ones.
    if built_in_family(env_id)[0].name != "atari":
        env["atari_rows"] = None
    elif list(env["atari_rows"]) == [34, 194] and built_in_family(env_id)[1] == "pong":
        env["atari_rows"] = "pong-playfield"
    return env


def _agent_of_0_1(settings: Stored) -> Stored:
    """0.1 had a second reward scaler inside PPO, and clipped scaled rewards to 10."""
    agent = settings.get("agent")
    if not isinstance(agent, dict):
        return settings
    ppo, feudal, optimizer = (
        dict(part or {}) for part in (agent.get("ppo"), agent.get("feudal"), settings.get("optimizer"))
    )
    normalises, is_ppo = agent.get("normalise_rewards", False), "ppo" in (agent.get("name"), agent.get("trains_as"))
    scales = ppo.pop("scale_rewards", True) and is_ppo and not normalises
    if not scales:
        ppo.pop("scale_gamma", None)
    feudal.pop("standardise_intrinsic", None)
    optimizer.pop("refresh_every", None)
    agent = {"clip_rewards": True} | agent | {"ppo": ppo, "feudal": feudal}
    agent |= {"normalise_rewards": normalises or scales, "scaled_reward_limit": 10.0 if normalises or scales else None}
    if is_ppo:  # it did not read the size then
        agent["memory"] = None
    if settings.get("processes"):  # a script's profile may hold only today's defaults in these sections
        return {key: value for key, value in settings.items() if key not in ("agent", "optimizer")}
    return settings | {"agent": agent, "optimizer": optimizer}


def checkpoint(content: Stored) -> Stored:
    """What `torch.load` gave for a checkpoint of any format, as today's."""
    if content["format"] >= 2:
        return content
    settings, weights = profile(content["profile"]), dict(content["weights"])
    moments = weights.pop("return_moments", None)  # of PPO's own reward scaler
    if moments is not None and settings["agent"]["normalise_rewards"] and "reward_normaliser.scale" not in weights:
        count, total, squares = moments.tolist()
        deviation = max(squares / count - (total / count) ** 2, 0) ** 0.5 if count else 0
        scale = moments.new_tensor(1 / deviation if deviation > 1e-6 else 1).float()
        weights |= {"reward_normaliser.moments": moments, "reward_normaliser.scale": scale}
    optimizer = dict(content["optimizer"])
    if "updates" in optimizer and "mean" in optimizer:  # not an agent's own optimizers
        optimizer |= {"name": settings["optimizer"].get("name", "adam"), "age": optimizer["updates"]}
    return content | {"format": 2, "profile": settings, "weights": weights, "optimizer": optimizer}


# Curves


def curve_index(stored: Stored) -> Stored:
    """In format 1 every series came from events, and printed returns were first written as events too."""
    if stored.get("format", 1) != 1:
        return stored
    series = [one | {"kind": "printed"} if one["tag"].startswith("printed/return") else one for one in stored["series"]]
    sources = {name: source for name, source in stored["sources"].items() if not name.startswith("tb/printed/")}
    return stored | {"format": 2, "series": series, "sources": sources}


def curves_without_store(run: Path, manifest: Stored, rows: list[Stored], to_go_on: bool) -> tuple[Stored, Stored]:
    """The index, and each tag's (step, seconds, value), of a run that has only the `rows` of its metrics.jsonl.

    Agents had no store before format 2, and scripts none in the first release. A script's events hold more than its
    rows, so a run that is `to_go_on` reads them again if they are all there.
    """
    offsets = Record(run / "event-offsets.json", dict[str, int]).read() or {}
    is_agent, tag = manifest["built_in"], manifest["return_tag"] or "return"
    if to_go_on and not is_agent and all((run / name).exists() for name in offsets):
        return {"sources": {name: {} for name in offsets}}, {}
    counters = ("episodes", "updates", "steps_per_second") if is_agent else ()
    points: Stored = {}
    for row in rows:
        values = {tag: row["mean_return"]} | row["scalars"] | {f"progress/{name}": row[name] for name in counters}
        for name, value in values.items():
            if value is not None:
                points.setdefault(name, []).append((row["step"], row["seconds"], value))
    sources = {name: {"offset": offset} for name, offset in offsets.items()}
    return {"return_tag": tag, "holds_means": is_agent, "sources": sources}, points


# Sweeps and queues


def sweep(stored: Stored) -> Stored:
    stored = stored | {"jobs": [profile(job) for job in stored["jobs"]]}
    if stored.get("format", 1) < 3:
        goal = {key: value for key, value in (stored.get("search") or {}).items() if key in ("metric", "minimize")}
        for job in stored["jobs"] if goal.get("minimize") else ():
            job["metrics"] = (job["metrics"] or {}) | {"minimize": True} if job["processes"] else None
        stored |= {"format": 3, "mode": stored.get("mode") or "nohup", **goal}
    return stored


def placement(stored: Stored) -> Stored:
    """Which host has one of a sweep's runs."""
    if stored["format"] != 1:
        return stored
    kept = {key: stored[key] for key in ("state", "run", "launch")}
    return kept | {
        "format": 2,
        "target": stored["host"],
        "id": stored["ticket"],
        "is_confirmed": not stored["unconfirmed"],
    }


def _adopt_fetched(run: Path) -> None:
    """A copy from a host came with its `environ`, which `compare` needs. Its private folder earns it no trust."""
    with suppress(*_DAMAGE):
        record = Record(run / "run.json", Stored, durable=True)
        if (old := secret_in_run(run, "environ.json")).is_file() and (stored := record.read()):
            stored["launches"][-1]["trusted"] = False
            record.write(stored)
            shutil.move(old, private.claim(run) / "environ.json")


def _adopt_sweep(folder: Path) -> None:
    """Move its secrets to a private folder. The record is written last, so this can be done again after a kill."""
    with suppress(*_DAMAGE):
        record = Record(folder / "sweep.json", Stored, durable=True)
        if (stored := record.read()) is None or stored["format"] >= 3:
            return
        twin = private.claim(folder)
        first_runner = Record(folder / "runner.json", Stored).read() or {}  # format 1 kept the mode there
        whole = sweep(stored | {"mode": stored.get("mode") or first_runner.get("mode")})
        if attempt := Record(folder / "attempt.json", Stored).read():
            if (folder / "hosts.json").exists():  # it had a process of its own, and no place in a queue
                attempt |= {"host": socket.gethostname(), "python": None}
            Record(twin / "attempt.json", Stored, private=True, durable=True).write(attempt)
        hosts = Record(folder / "hosts.json", Stored, durable=True)
        if spread := hosts.read():
            if (folder / "parcel").is_dir():
                shutil.move(folder / "parcel", twin / "parcel")
            hosts.write(spread | {"parcel": spread["parcel"] | {"folder": str(twin / "parcel")}})
        for path in (folder / "placed").glob("[0-9]*.json"):
            if placed := Record(path, Stored, upgrade=placement).read():
                Record(path, Stored, durable=True).write(placed)
        shared: Stored = copy.deepcopy(whole) | {"on_end": None}
        for job in shared["jobs"]:
            for section in (job, *job["processes"].values()):
                section["environ"] = {}
            job.get("notify", {}).update(on_end=None, on_stall=None)
        if has_secrets := shared != {"on_end": None} | whole:
            Record(twin / "sweep.json", Stored, private=True, durable=True).write(whole)
            if (best := folder / f"{folder.name}-best.yaml").exists() and not (twin / "best.yaml").exists():
                shutil.move(best, twin / "best.yaml")
                best.write_text(f"extend: {json.dumps(str(twin / 'best.yaml'))}\n")
        for name in ("attempt.json", "runner.json", "driver.json", "driver.lock", "silent-hosts.json"):
            (folder / name).unlink(missing_ok=True)
        record.write(shared | {"lacks_secrets": has_secrets})


def _adopt_queue(folder: Path) -> None:
    """Format 1 had a file for each place in the line. What a run needs is worked out again as it is put back."""
    shutil.rmtree(folder / "waiting", ignore_errors=True)


# The home


def upgrade_home() -> None:
    """Once for each home. From then on, no run is taken for the home's own because of its path."""
    record = Record(private.home() / "format.json", int, durable=True)
    with suppress(OSError):  # there is no home yet, or it is read-only
        if not record.exists() and (lock := try_lock(private.home() / ".lock")):
            with lock:
                for run in (private.home() / "runs").glob("*"):
                    adopt_run(run, by_path=True)
                for folder in (private.home() / "sweeps").glob("*"):
                    _adopt_sweep(folder)
                for pattern in ("hosts/*/runs/*", "sweeps/*/fetched/*"):
                    for run in private.home().glob(pattern):
                        _adopt_fetched(run)
                for folder in (private.home() / "queue").glob("*"):
                    _adopt_queue(folder)
                record.write(HOME_FORMAT)
