"""A run directory for tests that drive the training code in their own process."""

from rlaunch.config import load
from rlaunch.runs.identity import Identity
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
    return load.load_profile(load.locate(str(name)), [load.parse_assignment(s) for s in ("seed=0", *settings)])
