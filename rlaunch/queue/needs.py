"""What a run needs of the machine before it starts, and what it holds while it is live."""

import re
from collections.abc import Mapping

import psutil
from msgspec import Struct
from msgspec.structs import replace

from rlaunch.common.errors import RunError, UserError
from rlaunch.config import placeholders
from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.launch import plan
from rlaunch.launch.memory import GIB, MIB
from rlaunch.machine import gpus
from rlaunch.machine.cores import memory_limits, parse_cores, split_list
from rlaunch.runs.files import Record
from rlaunch.runs.rundir import RunDir


class Needs(Struct, frozen=True, kw_only=True):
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
    sweep: str | None = None
    run_id: str | None = None
    pids: list[int] = []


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
        raise RunError("--gpus auto asks nvidia-smi which GPUs are free, and it lists none. Run it to see why.")
    if (auto.number or 1) > len(pool):
        source = f"{gpus.MASK}='{environ[gpus.MASK]}'" if gpus.MASK in environ else "nvidia-smi"
        raise UserError(
            f"--gpus: the run needs {auto.number or 1} GPU(s) and {source} shows {len(pool)}, so it could never start. "
            f"Ask for fewer{f', or unset {gpus.MASK}' * (gpus.MASK in environ)}."
        )
    return replace(needs, gpus=auto.number or needs.gpus, sharers=auto.sharers, auto=True)


def needs_of(profile: Profile, environ: Mapping[str, str], pooled: bool = False) -> Needs:
    """Refuses a run that could never start here. In a sweep, `pooled`, the named GPUs are shared out among the runs."""
    profile = plan.resolve(profile, environ)
    needs = Needs(cores=_cores(profile), pinned=parse_cores(profile.cpus), memory=_memory(profile))
    if needs.memory > total_memory():
        fix = "Lower `memory`" if profile.memory else "Use fewer workers or a smaller replay buffer, or set `memory`"
        raise UserError(
            f"The run needs {size_text(needs.memory)} of memory and this machine has {size_text(total_memory())}, "
            f"so it could never start. {fix}."
        )
    return _with_gpus(needs, profile, placeholders.overlay(environ, profile.environ, {}), pooled)


def _assigned_gpus(run: RunDir, profile: Profile) -> list[str]:
    """Those that rlaunch or the profile chose. A mask that only passed through from the shell claims nothing."""
    environs = (profile.environ, *(process.environ for process in profile.processes.values()))
    is_chosen = profile.gpus is not None or any(gpus.MASK in environ for environ in environs)
    most = plan.workload_of(profile).gpu_count()
    specs = (run.spec(member.name).read() for member in run.manifest().members)
    masks = (gpus.masked_gpus(spec.env) or [] for spec in specs if spec)
    return sorted({entry for mask in masks if is_chosen or len(mask) <= most for entry in mask})


def sweep_of(run: RunDir) -> str | None:
    """The name of the sweep that made the run."""
    manifest = run.manifest_file.read()
    match manifest.launches[0].command if manifest else []:
        case ["rlaunch", "sweep", name]:
            return name
    return None


def claim_of(run: RunDir) -> Claim:
    profile = asked_profile(run)
    auto = gpus.parse_auto(profile.gpus)
    try:
        pinned, size = parse_cores(profile.cpus), _memory(profile)
    except UserError:  # it was started without the queue, or on cores that are closed to this process
        pinned, size = None, 0
    return Claim(
        name=run.name,
        cores=_cores(profile),
        pinned=pinned,
        memory=size,
        gpus=_assigned_gpus(run, profile),
        sharers=auto.sharers if auto else 1,
        sweep=sweep_of(run),
        run_id=run.manifest().id,
        pids=[record.program.pid for record in run.records().values() if record.program and record.program.is_alive()],
    )
