"""What `resume` and `up --from` start from: a checkpoint, and the settings that its weights depend on."""

import shutil
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from rlaunch.common.errors import UserError
from rlaunch.config import document
from rlaunch.config.agent_keys import ignored_keys, keys_in, keys_of, value_of, with_task_defaults, with_value
from rlaunch.config.load import Override, amend
from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.runs import checkpoints
from rlaunch.runs.records import Progress
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.trust import is_trusted

# Some of these change no shape, but what the weights mean.
_NETWORK = (
    "convolutions", "grid_convolutions", "impala", "keypoints", "global_pool", "dense", "layer_norm", "activation",
    "memory", "normalise", "r2d2.head", "r2d2.recurrent", "ppo.separate_critic", "feudal.goal_size", "feudal.embedding",
    "feudal.manager_memory", "feudal.horizon",
)  # fmt: skip
_CURIOSITY = ("curiosity.convolutions", "curiosity.features", "curiosity.hidden")
_OBSERVATIONS_AND_ACTIONS = (
    "size", "frames", "colour", "observations", "atari_rows", "atari.max_of_frames", "atari.full_actions",
    "mario.emulator", "procgen.center_agent", "procgen.paint_vel_info",
)  # fmt: skip
# The keys of `env` that leave the task and its returns as they are.
_SAME_TASK = ("env.batch", "env.stagger", "env.augment")


def _misfits(trained: Profile, profile: Profile) -> list[str]:
    """The keys in which a profile differs from the one that weights were `trained` with, and that they depend on."""
    profile = with_task_defaults(profile)
    theirs, ours = trained.agent, profile.agent
    keys = [f"agent.{key}" for key in _NETWORK + _CURIOSITY * (theirs.curiosity.variant == ours.curiosity.variant)]
    keys += [f"env.{key}" for key in _OBSERVATIONS_AND_ACTIONS]
    keys += ["agent.feudal.distance_weight"] * (
        bool(theirs.feudal.distance_weight) != bool(ours.feudal.distance_weight)
    )
    keys += ["agent.clip_rewards", "agent.reward_scale"] * theirs.algorithm.acts_on_rewards
    keys += ["env.augment"] * ("recenter" in (trained.training_env.augment, profile.training_env.augment))
    # Wrappers may change the observations. A profile that lists its own has chosen them for the new run.
    keys += ["env.wrappers"] * (not profile.training_env.wrappers)
    wrapped = with_value(profile, "env.wrappers", profile.training_env.wrappers or trained.training_env.wrappers)
    ignored = ignored_keys(trained) | ignored_keys(wrapped)
    return [key for key in keys if key not in ignored and value_of(trained, key) != value_of(profile, key)]


def agent_of(source: RunDir) -> str | None:
    """Its name, if it is a built-in one."""
    theirs = stored_profile(source)
    return theirs.agent.name if theirs.built_in and theirs.agent.is_built_in else None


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
    """The profile with all that the source's weights depend on. The command line still wins."""
    theirs = stored_profile(source)
    if not (profile.built_in and theirs.built_in and theirs.agent.name == profile.agent.name):
        return profile
    layers = (document.nest(change.key.split("."), change.node, change.flag) for change in changes)
    asked = {key for layer in layers for key, _ in keys_in(layer)}
    if taken := [key for key in _misfits(theirs, profile) if key not in asked]:
        if "env.wrappers" in taken and not is_trusted(source):  # naming one runs its code
            raise UserError(
                f"--from: {source.name} was not made here, and was trained through env.wrappers. "
                "List those that you trust with --set env.wrappers=[...], or give [] for none."
            )
        tell(f"Taking {', '.join(taken)} from {source.name}, so that its weights fit.")
    for key in taken:
        profile = with_value(profile, key, value_of(theirs, key))
    return amend(profile, [])


def copy_checkpoint(source: RunDir, run: RunDir, notices: list[str]) -> str:
    """The new run gets its own copy, so the source may be removed or go on training. Returns where it is from."""
    found = checkpoints.latest_saved_step(source, notices.append)
    assert found is not None
    notices.append(f"Starting from the weights of {source.name} at step {found:,}.")
    run.checkpoints.mkdir()
    is_whole = checkpoints.is_sound(source.checkpoint(found))
    shutil.copyfile(source.checkpoint(found) if is_whole else source.best_checkpoint, run.inherited_checkpoint)
    if source.wrapper_state.path.exists():
        shutil.copyfile(source.wrapper_state.path, run.wrapper_state.path)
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


def check_resume(run: RunDir, before: Profile, profile: Profile) -> None:
    """One run is one network on one task, so that its curve and its best checkpoint mean one thing."""
    if not (before.built_in and profile.built_in):
        return
    task = [key for key in keys_of() if key.startswith("env.") and key not in _SAME_TASK]
    if changed := [key for key in task if value_of(before, key) != value_of(profile, key)]:
        raise UserError(
            f"{changed[0]}: a resume cannot change the task, or the curve and best.pt would mix two. "
            f"Start another run from these weights: rlaunch up PROFILE --from {run.name} --set {changed[0]}=..."
        )
    if misfits := ["agent.name"] if before.agent.name != profile.agent.name else _misfits(before, profile):
        raise UserError(f"{misfits[0]}: the weights of {run.name} depend on it, so a resume keeps it. Start a new run.")


def resume_point(run: RunDir, before: Profile, profile: Profile, notices: list[str]) -> Progress:
    latest, saved, name = run.progress.read() or Progress(), saved_progress(run, profile, notices), run.name
    if not profile.built_in:
        notices.append("Your scripts start again with the same {run_dir}, and load their own checkpoints.")
        return saved
    check_resume(run, before, profile)
    step, same_goal = saved.step, (profile.steps, profile.target_return) == (before.steps, before.target_return)
    if step >= (profile.steps or float("inf")) or (is_done(run) and same_goal and step >= latest.step):
        raise UserError(f"{name} is already at step {step:,}. Extend it: `rlaunch resume {name} --steps {2 * step}`.")
    notices.append(f"Resuming from step {step:,}; {max(latest.step - step, 0):,} steps were lost.")
    if profile.optimizer.anneal and profile.steps and profile.steps != before.steps:
        notices.append(f"The learning rate goes on from where it is, and now falls to 0 at step {profile.steps:,}.")
    return saved
