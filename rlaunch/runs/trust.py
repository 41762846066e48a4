"""Whether a run was made here. One from elsewhere may name any interpreter, command or module."""

from rlaunch.runs import migrations, private
from rlaunch.runs.rundir import RunDir


def is_trusted(run: RunDir) -> bool:
    """Whether this user launched the run from this home. A rename keeps that true, and a copy does not."""
    migrations.upgrade_home()
    migrations.adopt_run(run.path)
    manifest = run.manifest_file.read()
    return manifest is not None and manifest.launches[-1].trusted and private.is_from_this_home(run.path)
