"""Resuming a run that was not made here. Without --trust, nothing that it names is started or imported."""

import os
import shlex
from pathlib import Path

from msgspec.structs import replace

from rlaunch.common.errors import UserError
from rlaunch.config import placeholders
from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.launch.plan import workload_of
from rlaunch.launch.snapshot.listing import named_files
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.trust import is_trusted


def is_own_copy(run: RunDir) -> bool:
    """Whether it would do exactly what a run of this home does, of which it is a copy."""
    manifest = run.manifest()
    original = RunDir(Path(manifest.launches[-1].dir))
    if not is_trusted(original) or _has_links(run):
        return False
    theirs = original.manifest()
    same_place = (theirs.cwd, theirs.frozen_code) == (manifest.cwd, manifest.frozen_code)
    return same_place and stored_profile(original, with_environ=True) == stored_profile(run, with_environ=True)


def _has_links(run: RunDir) -> bool:
    """Writing to a log or a checkpoint would follow one."""
    return any(path.is_symlink() for path in run.path.rglob("*"))


def hook_notices(run: RunDir, trusted: bool) -> list[str]:
    stored = run.notify_settings.read() or {}
    if trusted:
        return [f"It brings a hook, {key}: {stored[key]}" for key in ("on_end", "on_stall") if stored.get(key)]
    return [f"{run.name} was not made here, so its hooks and tracker are left out."] * bool(stored)


def harmless_profile(run: RunDir) -> Profile:
    """The run's settings without its interpreter, folder, variables, hooks and addresses."""
    profile, defaults = stored_profile(run), Profile()
    words, way_out = workload_of(profile).code_words(), f"`rlaunch resume {shlex.quote(run.name)} --trust`"
    if profile.processes:
        commands = [
            f"  {name}: {shlex.join(placeholders.split_command(p.command))}" for name, p in profile.processes.items()
        ]
        raise UserError(
            "\n".join([f"{run.name} was not made here, and would start:", *commands, f"If you trust it: {way_out}"])
        )
    for module in words[1::2]:
        own = named_files(Path.cwd(), ["-m", module])
        if not own or own[0].is_relative_to(os.path.realpath(run.path)):
            raise UserError(
                f"{run.name} was not made here, and would import {module}, which is not in your folder. "
                f"If you trust it: {way_out}"
            )
    if _has_links(run):
        raise UserError(f"{run.name} was not made here, and holds symbolic links. If you trust it: {way_out}")
    return replace(
        profile,
        python=None,
        cwd=None,
        tensorboard_host=defaults.tensorboard_host,
        server=replace(profile.server, host=defaults.server.host),
        slurm=replace(profile.slurm, options=()),
    )
