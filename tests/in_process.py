"""A run directory for tests that drive the training code in their own process."""

import msgspec

from rlaunch.config import document, load
from rlaunch.config.agent_keys import with_task_defaults
from rlaunch.launch.chosen import with_choices
from rlaunch.runs.liveness import Identity
from rlaunch.runs.records import Launch, Manifest, Member
from rlaunch.runs.rundir import RunDir


def new_run(folder, workers=1):
    run = RunDir(folder / "run")
    run.path.mkdir()
    run.prepare_launch()
    run.token.write("token")
    launches = [Launch([], 0, "", "", "", {}, None, Identity.own())]
    members = [Member(f"worker-{rank}") for rank in range(workers)]
    manifest = Manifest(
        id="", name="run", profile="", mode="nohup", cwd="", seed=0, built_in=True, ports={}, launches=launches,
        members=members,
    )  # fmt: skip
    run.manifest_file.write(manifest)
    return run


def profile_with(name, *settings):
    """The settings are inherited, as from a base profile, so that one list can serve several agents."""
    changes = [load.parse_assignment(setting) for setting in ("seed=0", *settings)]
    shipped = document.from_value(
        msgspec.to_builtins(load.load_profile(load.locate(str(name)), choose=with_choices)), "--set"
    )
    layers = [document.nest(change.key.split("."), change.node, change.flag) for change in changes]
    return with_task_defaults(load.bind_profile([shipped, *layers], []))
