"""What a run needs of this machine, what live runs hold, and whether that leaves room."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import psutil
from msgspec import Struct
from msgspec.structs import replace

from rlaunch.common.errors import RunError, UserError
from rlaunch.config import placeholders
from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.launch import memory, plan
from rlaunch.launch.memory import GIB, MIB
from rlaunch.launch.runner_start import JOB_VARIABLE
from rlaunch.machine import gpus
from rlaunch.machine.cores import memory_limits, parse_cores, split_list
from rlaunch.runs import home
from rlaunch.runs.files import Record, try_lock
from rlaunch.runs.liveness import RUN_MARK, Identity
from rlaunch.runs.presence import is_queued, presence_of
from rlaunch.runs.rundir import RunDir


class Needs(Struct, frozen=True, kw_only=True, omit_defaults=True):
    cores: int = 1
    pinned: list[int] | None = None
    memory: int = 0
    gpus: int = 0
    pool: dict[str, str] = {}  # the GPUs to choose from: each one's entry in a mask, and its value for --gpus
    sharers: int = 1
    any_free: bool = False  # the user named no GPU, so those that other people use are avoided
    auto: bool = False


class Claim(Struct, frozen=True, kw_only=True):
    """What a live run holds, or what is kept free for one that waits."""

    name: str
    cores: int = 1
    pinned: list[int] | None = None
    memory: int = 0
    gpus: list[str] = []
    sharers: int = 1
    masked: list[str] = []  # the GPUs in a mask that it has from its shell
    sweep: str | None = None
    run_id: str | None = None
    dir: str | None = None
    launcher: Identity | None = None


class AutoChoice(Struct, frozen=True):
    """The stored profile names the GPUs that a run was given. This keeps the `auto` that it had asked for."""

    asked: str
    given: str


def auto_choice(run: RunDir) -> Record[AutoChoice]:
    return Record(run.path / "gpus.json", AutoChoice)


def asked_profile(run: RunDir) -> Profile:
    """The run's profile, with `gpus: auto` put back."""
    profile, choice = stored_profile(run, with_environ=True), auto_choice(run).read()
    return replace(profile, gpus=choice.asked) if choice and choice.given == profile.gpus else profile


def size_text(size: int) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / MIB:.0f} MiB"


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *memory_limits()])


def _memory(profile: Profile) -> int:
    if profile.memory is None:
        workload = plan.workload_of(profile)
        replay = workload.replay_bytes_per_step() * profile.replay.capacity
        return workload.busy_count() * workload.bytes_per_process() + replay
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([kmgt])(?:i?b)?", profile.memory.strip().lower())):
        raise UserError(f"memory: '{profile.memory[:40]}' is not a size with a unit. Write it like 8G or 500M.")
    return int(float(match[1]) * 1024 ** ("kmgt".index(match[2]) + 1))


def _cores(profile: Profile) -> int:
    return plan.busy_count(profile) * (profile.threads or 1)


def _with_gpus(needs: Needs, profile: Profile, environ: Mapping[str, str], pooled: bool) -> Needs:
    auto, count = gpus.parse_auto(profile.gpus), plan.workload_of(profile).gpu_count()
    if not count:
        return needs
    if profile.gpus is not None and not auto:
        pool = {gpus.select_gpus(value, environ)[0]: value for value in split_list(profile.gpus)}
        return replace(needs, pool=pool, gpus=min(count, len(pool)) if pooled else len(pool))
    pool = {entry: str(number) for number, entry in enumerate(gpus.visible_gpus(environ))}
    needs = replace(needs, pool=pool, gpus=min(count, len(pool)), any_free=True)
    if not auto:
        return needs
    if not gpus.driver_gpus():
        raise RunError(
            "--gpus auto asks nvidia-smi which GPUs are free, and it lists none. "
            "Run it to see why, or name the GPUs, as in --gpus 0."
        )
    if (auto.number or 1) > len(pool):
        source = f"{gpus.MASK}='{environ[gpus.MASK]}'" if gpus.MASK in environ else "nvidia-smi"
        raise UserError(
            f"--gpus: the run needs {auto.number or 1} GPU(s) and {source} shows {len(pool)}, so it could never start. "
            f"Ask for fewer{f', or unset {gpus.MASK}' * (gpus.MASK in environ)}."
        )
    return replace(needs, gpus=auto.number or needs.gpus, sharers=auto.sharers, auto=True)


def needs_of(profile: Profile, environ: Mapping[str, str], pooled: bool = False, cwd: str = "") -> Needs:
    """Refuses a run that could never start here. In a sweep, `pooled`, the named GPUs are shared out among the runs."""
    profile = plan.resolve(profile, environ, cwd)
    needs = Needs(cores=_cores(profile), pinned=parse_cores(profile.cpus), memory=_memory(profile))
    if needs.memory > total_memory():
        fix = "Lower `memory`" if profile.memory else "Use fewer workers or a smaller replay buffer, or set `memory`"
        raise UserError(
            f"The run needs {size_text(needs.memory)} of memory and this machine has {size_text(total_memory())}, "
            f"so it could never start. {fix}."
        )
    return _with_gpus(needs, profile, placeholders.overlay(environ, profile.environ, {}), pooled)


# Live runs


def _has_keeper(run: RunDir) -> bool:
    if not run.keeper_lock.exists():
        return False
    if lock := try_lock(run.keeper_lock):
        lock.close()
    return lock is None


def is_waiting(run: RunDir) -> bool:
    """A run also reads as queued for the moment between its keeper's start and the keeper's first record."""
    return is_queued(run) and not _has_keeper(run)


def caller_environ_of(run: RunDir) -> dict[str, str]:
    with suppress(OSError):
        return run.caller_environ.read() or {}
    return {}


def _is_running_here(run: RunDir) -> bool:
    """Inside a Slurm job, only that job's runs count. Others on its node have cores and GPUs of their own."""
    with suppress(UserError, OSError):
        job = os.environ.get(JOB_VARIABLE)
        if run.job.exists() or (job and caller_environ_of(run).get(JOB_VARIABLE) != job):
            return False
        if is_queued(run):
            return _has_keeper(run)
        presence = presence_of(run, run.manifest())
        return presence.is_live and presence.is_on_this_machine
    return False


@lru_cache(maxsize=1024)
def _claim_of(path: Path, name: str, _manifest_version: int) -> Claim:
    run = RunDir(path, name)
    manifest, profile = run.manifest(), asked_profile(run)
    auto = gpus.parse_auto(profile.gpus)
    try:
        pinned, size = parse_cores(profile.cpus), _memory(profile)
    except UserError:  # it was started without the queue, or on cores that are closed to this process
        pinned, size = None, 0
    environs = (profile.environ, *(process.environ for process in profile.processes.values()))
    is_chosen = profile.gpus is not None or any(gpus.MASK in environ for environ in environs)
    most = plan.workload_of(profile).gpu_count()
    specs = (run.spec(member.name).read() for member in manifest.members)
    masks = [gpus.masked_gpus(spec.env) or [] for spec in specs if spec]
    dealt = {entry for mask in masks if is_chosen or len(mask) <= most for entry in mask}
    return Claim(
        name=name, cores=_cores(profile), pinned=pinned, memory=size, sharers=auto.sharers if auto else 1,
        gpus=sorted(dealt), masked=sorted({entry for mask in masks for entry in mask} - dealt),
        sweep=manifest.sweep, run_id=manifest.id, dir=str(path), launcher=manifest.launches[-1].launcher,
    )  # fmt: skip


def live_claims(known_to_wait: Collection[str] = ()) -> list[Claim]:
    """Of every live run of this home on this machine, whether it came through the queue or not."""
    claims = []
    for run in filter(_is_running_here, home.unended_runs(leaving_out=known_to_wait)):
        try:
            claims.append(_claim_of(run.path, run.name, run.manifest_file.path.stat().st_mtime_ns))
        except Exception:  # a damaged run that is live keeps at least a core busy
            claims.append(Claim(name=run.name))
    return claims


# Room


class Fit(NamedTuple):
    """What the run lacks, as phrases, and the GPUs that it would get now or is nearest to getting."""

    lacks: list[str]
    gpus: list[str]


def _private_bytes(claim: Claim) -> int:
    total = 0
    for record in RunDir(Path(claim.dir)).records().values() if claim.dir else ():
        with suppress(psutil.Error):
            if record.program and record.program.is_alive():
                program = psutil.Process(record.program.pid)
                for process in (program, *program.children(recursive=True)):
                    info = process.memory_info()
                    total += info.rss - getattr(info, "shared", 0)
    return total


def _is_foreign(pid: int, run_ids: set[str | None]) -> bool:
    try:
        return psutil.Process(pid).environ().get(RUN_MARK, "") not in run_ids
    except psutil.NoSuchProcess:  # a container sees the host's pids, so this may well be our run
        return False
    except psutil.Error:
        return True


class Room:
    """The machine at one moment, with the claims of its live runs. The driver is asked only if GPUs matter."""

    def __init__(self, cores: int, live: Sequence[Claim]) -> None:
        self.cores, self.live = cores, list(live)

    @cached_property
    def available_memory(self) -> int:
        return memory.available_bytes()

    @cached_property
    def memory_in_use(self) -> dict[str, int]:
        return {claim.name: _private_bytes(claim) for claim in self.live}

    @cached_property
    def cards(self) -> list[gpus.Card] | None:
        return gpus.driver_report()

    def _card(self, entry: str) -> gpus.Card | None:
        """A mask names a GPU by its number, or by the beginning of its UUID."""
        return next((card for card in self.cards or [] if card.number == entry or card.uuid.startswith(entry)), None)

    def _is_among(self, entry: str, others: Sequence[str]) -> bool:
        def is_same(other: str) -> bool:
            if other == entry or (other.isdecimal() and entry.isdecimal()):
                return other == entry
            return (card := self._card(entry)) is not None and card == self._card(other)

        return any(map(is_same, others))

    def _holders(self, entry: str, needs: Needs, claims: Sequence[Claim]) -> list[Claim]:
        """A shell's mask holds its GPUs too, unless it only says which of the machine's many are the user's."""

        def is_pinned_by_shell(claim: Claim) -> bool:
            is_range = len(claim.masked) > 1 and all(self._is_among(one, claim.masked) for one in needs.pool)
            return self._is_among(entry, claim.masked) and not is_range

        return [claim for claim in claims if self._is_among(entry, claim.gpus) or is_pinned_by_shell(claim)]

    def _closed_because(self, entry: str, needs: Needs) -> str | None:
        """Why the GPU is out of reach whatever our own runs do."""
        if not needs.any_free:
            return None
        if self.cards is None:
            return "is unknown, since nvidia-smi fails" if needs.auto else None
        if (card := self._card(entry)) is None:
            return "is not listed by nvidia-smi" if needs.auto and not entry.startswith("MIG-") else None
        if card.has_mig or card.compute_mode == "Prohibited":
            return "is split into MIG instances" if card.has_mig else "is closed to computing"
        ours = {claim.run_id for claim in self._holders(entry, needs, self.live)}
        if foreign := [pid for pid in card.pids if not ours or _is_foreign(pid, ours)]:
            return f"is used by process {foreign[0]}"
        return f"has {card.used_mib:,} MiB in use" if card.is_busy and not ours else None

    def _is_full(self, entry: str, needs: Needs, holders: list[Claim]) -> bool:
        if sum(1 / holder.sharers for holder in holders) + 1 / needs.sharers > 1 + 1e-9:
            return True
        card = self._card(entry) if holders else None
        return card is not None and card.compute_mode.startswith("Exclusive")

    def fit_gpus(self, needs: Needs, claims: Sequence[Claim]) -> Fit:
        if not needs.gpus:
            return Fit([], [])
        holders = {entry: self._holders(entry, needs, claims) for entry in needs.pool}
        closed = {entry: why for entry in needs.pool if (why := self._closed_because(entry, needs))}
        full = {
            entry: f"is for {', '.join(claim.name for claim in held)}"
            for entry, held in holders.items()
            if self._is_full(entry, needs, held)
        }

        def rank(entry: str) -> tuple[bool, bool, int]:
            # Runs that share fill one GPU before the next, which leaves whole ones for those that need them.
            return entry in closed, entry in full, len(holders[entry]) * (1 if entry in full else -1)

        chosen, taken = sorted(needs.pool, key=rank)[: needs.gpus], full | closed
        if not taken.keys() & set(chosen):
            return Fit([], chosen)
        reasons = "; ".join(f"GPU {entry} {taken[entry]}" for entry in needs.pool if entry in taken)
        return Fit([f"{needs.gpus} GPU{'s' * (needs.gpus > 1)} ({reasons})"], chosen)

    def free_cores(self, claims: Sequence[Claim], pinned: list[int] | None = None) -> int:
        free = self.cores - sum(min(claim.cores, len(claim.pinned or range(self.cores))) for claim in claims)
        if pinned:
            beside = (min(claim.cores, len(set(pinned).intersection(claim.pinned or []))) for claim in claims)
            free = min(free, len(pinned) - sum(beside))
        return max(free, 0)

    def free_memory(self, claims: Sequence[Claim]) -> int:
        """A run counts at its claim until it has outgrown it, since one that has just begun has taken little yet."""
        in_use = self.memory_in_use
        held = sum(max(claim.memory, in_use.get(claim.name, 0)) for claim in claims)
        return max(self.available_memory + sum(in_use.values()) - held, 0)

    def fit(self, needs: Needs, claims: Sequence[Claim]) -> Fit:
        """A run with more busy processes than there are cores needs them all, and its processes take turns."""
        lacks, cores = [], min(needs.cores, self.cores, len(needs.pinned or range(self.cores)))
        if cores > (free := self.free_cores(claims, needs.pinned)):
            lacks.append(f"{cores} core{'s' * (cores > 1)} ({free} free)")
        is_tight = needs.memory + sum(claim.memory for claim in claims) > self.available_memory
        if is_tight and needs.memory > (free := self.free_memory(claims)):
            lacks.append(f"{size_text(needs.memory)} of memory ({size_text(free)} free)")
        fit = self.fit_gpus(needs, claims)
        return Fit([*lacks, *fit.lacks], fit.gpus)
