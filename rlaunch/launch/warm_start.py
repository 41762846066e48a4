"""Which checkpoint `resume` and `up --from` start from."""

import shutil
from collections.abc import Callable, Sequence
from operator import attrgetter

import msgspec
from msgspec.structs import replace

from rlaunch.common.errors import UserError
from rlaunch.config import document
from rlaunch.config.binding import fold
from rlaunch.config.load import Override, amend
from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.runs import checkpoints
from rlaunch.runs.records import Progress
from rlaunch.runs.rundir import RunDir

_LAYERS = ("agent.convolutions", "agent.impala", "agent.dense", "agent.memory")
_CURIOSITY_LAYERS = ("agent.curiosity.convolutions", "agent.curiosity.features", "agent.curiosity.hidden")


def check_source(source: RunDir, profile: Profile) -> None:
    """What can be refused without torch. The server compares the shapes."""
    name, theirs = source.path.name, stored_profile(source)
    if not profile.built_in or not theirs.built_in:
        raise UserError("--from works between runs of built-in agents. Your own scripts load their own files.")
    if theirs.agent.name != profile.agent.name:
        raise UserError(
            f"--from: {name} trained the agent '{theirs.agent.name}', and this profile trains "
            f"'{profile.agent.name}'. Choose a run of the same agent."
        )
    if not source.saved_steps():
        raise UserError(f"--from: {name} has no checkpoint yet. `rlaunch down {name}` saves one.")


def with_layers_of(
    source: RunDir, profile: Profile, changes: Sequence[Override], tell: Callable[[str], object]
) -> Profile:
    """Weights fit only their own layers, and a profile's may have changed since. The command line still wins."""
    theirs = stored_profile(source)
    if not (profile.built_in and theirs.built_in and theirs.agent.name == profile.agent.name):
        return profile
    same_curiosity = theirs.agent.curiosity.variant == profile.agent.curiosity.variant != "none"
    values = {key: attrgetter(key)(theirs) for key in _LAYERS + _CURIOSITY_LAYERS * same_curiosity}
    layers = [
        Override(key, document.from_value(msgspec.to_builtins(value), "--from"), "--from")
        for key, value in values.items()
    ]
    fitted = amend(profile, [*layers, *(change for change in changes if fold(change.key).startswith("agent"))])
    if taken := [key for key in values if attrgetter(key)(fitted) != attrgetter(key)(profile)]:
        tell(f"Taking {', '.join(taken)} from {source.path.name}, so that its weights fit.")
        return fitted
    return profile


def copy_checkpoint(source: RunDir, run: RunDir, notices: list[str]) -> None:
    """The new run gets its own copy, so the source may be removed or go on training."""
    found = checkpoints.newest_sound(source, notices.append)
    assert found is not None
    notices.append(f"Starting from the weights of {source.path.name} at step {found:,}.")
    run.checkpoints.mkdir()
    shutil.copyfile(source.checkpoint(found), run.inherited_checkpoint)


def is_done(run: RunDir) -> bool:
    outcome = run.outcome.read()
    return outcome is not None and outcome.state == "finished"


def saved_progress(run: RunDir, profile: Profile, notices: list[str]) -> Progress:
    latest = run.progress.read() or Progress()
    if not profile.built_in:
        return latest
    return replace(latest, step=checkpoints.newest_sound(run, notices.append) or 0, steps_per_second=0)


def resume_point(run: RunDir, before: Profile, profile: Profile, notices: list[str]) -> Progress:
    latest, saved, name = run.progress.read() or Progress(), saved_progress(run, profile, notices), run.path.name
    if not profile.built_in:
        notices.append("Your scripts start again with the same {run_dir}, and load their own checkpoints.")
        return saved
    step, same_goal = saved.step, (profile.steps, profile.target_return) == (before.steps, before.target_return)
    if step >= (profile.steps or float("inf")) or (is_done(run) and same_goal and step >= latest.step):
        raise UserError(f"{name} is already at step {step:,}. Extend it: `rlaunch resume {name} --steps {2 * step}`.")
    notices.append(f"Resuming from step {step:,}; {max(latest.step - step, 0):,} steps were lost.")
    if profile.agent.name == "r2d2":
        notices.append(f"The replay buffer is not saved: learning goes on after {profile.replay.warm_up:,} new steps.")
    return saved
