"""Which checkpoint `resume` and `up --from` start from."""

import shutil
from collections.abc import Callable, Sequence
from operator import attrgetter

import msgspec
from msgspec.structs import replace

from rlaunch.algos.algorithms import algorithm_of
from rlaunch.common.errors import UserError
from rlaunch.config import document
from rlaunch.config.binding import fold
from rlaunch.config.load import Override, amend
from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.runs import checkpoints
from rlaunch.runs.records import Progress
from rlaunch.runs.rundir import RunDir

_LAYERS = tuple(
    f"agent.{key}"
    for key in (
        "convolutions", "grid_convolutions", "impala", "keypoints", "global_pool", "dense", "layer_norm", "activation",
        "memory", "r2d2.head", "ppo.separate_critic",
    )
)  # fmt: skip
_PICTURE = ("env.size", "env.frames", "env.colour")
# The last two change no shape, but what the weights mean.
_FEUDAL_LAYERS = tuple(
    f"agent.feudal.{key}" for key in ("goal_size", "embedding", "manager_memory", "horizon", "distance_weight")
)
_CURIOSITY_LAYERS = ("agent.curiosity.convolutions", "agent.curiosity.features", "agent.curiosity.hidden")


def check_source(source: RunDir, profile: Profile) -> None:
    """What can be refused without torch. The server compares the shapes."""
    name, theirs = source.name, stored_profile(source)
    if not profile.built_in or not theirs.built_in:
        raise UserError("--from works between runs of built-in agents. Your own scripts load their own files.")
    if theirs.agent.name != profile.agent.name:
        raise UserError(
            f"--from: {name} trained the agent '{theirs.agent.name}', and this profile trains "
            f"'{profile.agent.name}'. Choose a run of the same agent."
        )
    if not source.saved_steps() and not source.best_checkpoint.exists():
        raise UserError(f"--from: {name} has no checkpoint yet. `rlaunch down {name}` saves one.")


def with_layers_of(
    source: RunDir, profile: Profile, changes: Sequence[Override], tell: Callable[[str], object]
) -> Profile:
    """Weights fit only their own layers, and a profile's may have changed since. The command line still wins."""
    theirs = stored_profile(source)
    if not (profile.built_in and theirs.built_in and theirs.agent.name == profile.agent.name):
        return profile
    same_curiosity = theirs.agent.curiosity.variant == profile.agent.curiosity.variant != "none"
    keys = _LAYERS + _FEUDAL_LAYERS + _CURIOSITY_LAYERS * same_curiosity + _PICTURE
    values = {key: attrgetter(key)(theirs) for key in keys}
    if theirs.training_env.observations == "legacy":  # the weights were trained on 0.1's preprocessing
        values["env.observations"] = "legacy"
    if theirs.training_env.mario.emulator == "nes-py":  # its pictures differ
        values["env.mario.emulator"] = "nes-py"
    layers = [
        Override(key, document.from_value(msgspec.to_builtins(value), "--from"), "--from")
        for key, value in values.items()
    ]
    asked = [change for change in changes if fold(change.key.split(".")[0]) in ("agent", "env")]
    fitted = amend(profile, [*layers, *asked])
    if taken := [key for key in values if attrgetter(key)(fitted) != attrgetter(key)(profile)]:
        tell(f"Taking {', '.join(taken)} from {source.name}, so that its weights fit.")
        return fitted
    return profile


def copy_checkpoint(source: RunDir, run: RunDir, notices: list[str]) -> str:
    """The new run gets its own copy, so the source may be removed or go on training. Returns where it is from."""
    found = checkpoints.latest_saved_step(source, notices.append)
    assert found is not None
    notices.append(f"Starting from the weights of {source.name} at step {found:,}.")
    run.checkpoints.mkdir()
    is_whole = checkpoints.is_sound(source.checkpoint(found))
    shutil.copyfile(source.checkpoint(found) if is_whole else source.best_checkpoint, run.inherited_checkpoint)
    return f"{source.name}@{found}"


def is_done(run: RunDir) -> bool:
    outcome = run.outcome.read()
    return outcome is not None and outcome.state == "finished"


def saved_progress(run: RunDir, profile: Profile, notices: list[str]) -> Progress:
    latest = run.progress.read() or Progress()
    if not profile.built_in:
        return latest
    step = checkpoints.latest_saved_step(run, notices.append)
    if step is None and latest.step:
        raise UserError(
            f"{run.name} had reached step {latest.step:,}, but {run.checkpoints} holds no checkpoint, so it would "
            "begin again over its own curve. Restore a checkpoint, or start a new run with `rlaunch up`."
        )
    return replace(latest, step=step or 0, steps_per_second=0)


def go_back_to(run: RunDir, since: Progress, launch: int) -> None:
    """Training will cut the curve back to the checkpoint, so a longer curve is kept beside it."""
    if since.step < (run.progress.read() or Progress()).step and run.metrics.exists():
        shutil.copyfile(run.metrics, run.earlier_curve(launch))
    checkpoints.ensure_checkpoint(run, since.step)
    run.progress.write(since)


def resume_point(run: RunDir, before: Profile, profile: Profile, notices: list[str]) -> Progress:
    latest, saved, name = run.progress.read() or Progress(), saved_progress(run, profile, notices), run.name
    if not profile.built_in:
        notices.append("Your scripts start again with the same {run_dir}, and load their own checkpoints.")
        return saved
    step, same_goal = saved.step, (profile.steps, profile.target_return) == (before.steps, before.target_return)
    if step >= (profile.steps or float("inf")) or (is_done(run) and same_goal and step >= latest.step):
        raise UserError(f"{name} is already at step {step:,}. Extend it: `rlaunch resume {name} --steps {2 * step}`.")
    notices.append(f"Resuming from step {step:,}; {max(latest.step - step, 0):,} steps were lost.")
    notices += algorithm_of(profile.agent).resume_notices(profile)
    return saved
