"""Undoing a `resume` that failed before it had done any work, so that it changes nothing."""

import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from rlaunch.runs.files import replacing
from rlaunch.runs.records import BeforeResume
from rlaunch.runs.rundir import RunDir

# A script that has reported no step counts as working once it is ready, but may yet refuse an argument.
EARLY_SECONDS = 60


def _settings_files(run: RunDir) -> dict[str, Path]:
    return {"profile": run.profile.path, "environ": run.profile_environ.path, "notify": run.notify_settings.path}


def note_before_resume(run: RunDir) -> BeforeResume:
    settings = {name: path.read_text() if path.exists() else None for name, path in _settings_files(run).items()}
    return BeforeResume(run.manifest(), settings, run.outcome.require(), run.progress.read())


def undo_failed_resume(run: RunDir) -> None:
    """Put the settings back. The outcome stays, so that whoever waits for the run learns of the failure."""
    before, outcome, manifest = run.before_resume.read(), run.outcome.read(), run.manifest_file.read()
    if not (before and manifest and outcome and outcome.state == "failed") or before.is_undone:
        return
    keeper, progress, launch = run.keeper.read(), run.progress.read(), manifest.launches[-1]
    has_advanced = progress is not None and progress.step != launch.first_step
    if keeper and keeper.working and (has_advanced or time.time() - launch.time > EARLY_SECONDS):
        return
    with suppress(OSError):
        for name, path in _settings_files(run).items():
            if name not in before.settings:
                continue
            if (text := before.settings[name]) is None:
                path.unlink(missing_ok=True)
            else:
                with replacing(path, private=path != run.profile.path, durable=True) as file:
                    file.write(text.encode())
        # The launch stays on record, and with it the processes whose logs say what went wrong.
        launched = {name: getattr(manifest, name) for name in ("id", "name", "launches", "members")}
        run.manifest_file.write(replace(before.manifest, **launched))
        run.progress.write(before.progress) if before.progress else run.progress.remove()
        run.outcome.write(replace(outcome, reason=f"{outcome.reason}. The resume was undone, with its settings"))
        run.before_resume.write(replace(before, settings={}, is_undone=True))


def restore_outcome(run: RunDir) -> bool:
    """Once the failure has been shown, an undone resume leaves the run in the state that it had."""
    before = run.before_resume.read()
    if before and before.is_undone:
        run.outcome.write(before.outcome)
        run.before_resume.remove()
    return bool(before and before.is_undone)
