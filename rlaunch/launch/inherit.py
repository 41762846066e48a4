"""Which checkpoint `resume` and `up --from` start from."""

import shutil

from msgspec.structs import replace

from rlaunch.basics import UserError
from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.runs import checkpoints
from rlaunch.runs.records import Progress
from rlaunch.runs.rundir import RunDir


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


def resume_point(run: RunDir, before: Profile, profile: Profile, notices: list[str]) -> Progress:
    latest, name = run.progress.read() or Progress(), run.path.name
    if not profile.built_in:
        notices.append("Your scripts start again with the same {run_dir}, and load their own checkpoints.")
        return latest
    step = checkpoints.newest_sound(run, notices.append) or 0
    same_goal = (profile.steps, profile.target_return) == (before.steps, before.target_return)
    if step >= (profile.steps or float("inf")) or (is_done(run) and same_goal and step >= latest.step):
        raise UserError(f"{name} is already at step {step:,}. Extend it: `rlaunch resume {name} --steps {2 * step}`.")
    notices.append(f"Resuming from step {step:,}; {max(latest.step - step, 0):,} steps were lost.")
    return replace(latest, step=step, steps_per_second=0)
