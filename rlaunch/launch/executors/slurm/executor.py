"""The `slurm` mode as an executor."""

import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from rlaunch.config.schema import Profile
from rlaunch.keeper.clearing import MARGIN_SECONDS, longest_stop
from rlaunch.launch import plan
from rlaunch.launch.executors.base import Executor
from rlaunch.launch.executors.slurm import submit
from rlaunch.runs.identity import Identity
from rlaunch.runs.records import END_STATES, Manifest
from rlaunch.runs.rundir import RunDir


class SlurmExecutor(Executor):
    on_cluster = True

    def fit(self, manifest: Manifest, profile: Profile, notices: list[str], insist: bool) -> Manifest:
        submit.check_settings(profile)
        nodes = submit.expected_nodes(profile, notices)
        cores = len(nodes) * submit.cpus_per_node(profile, plan.busy_count(profile), len(nodes))
        return replace(manifest, nodes=nodes, cores=cores)

    def start(
        self, run: RunDir, manifest: Manifest, profile: Profile, environ: Mapping[str, str], ports: Sequence[int]
    ) -> None:
        submit.submit(run, manifest, profile, environ)

    def stop(self, run: RunDir) -> list[Identity]:
        submit.end_job(run, 2 * (longest_stop(run) + MARGIN_SECONDS))
        run.forget_secrets()
        return []

    def remove_processes(self, run: RunDir, names: list[str], grace: float) -> None:
        """Their supervisors see for themselves that the plan has lost them."""
        deadline = time.monotonic() + grace + MARGIN_SECONDS
        for name in names:
            while (record := run.record(name).read()) and record.state not in END_STATES:
                if time.monotonic() > deadline:
                    return
                time.sleep(0.2)

    def beside(self, run: RunDir, node: str | None, argv: list[str]) -> list[str]:
        return submit.step_argv(run.job.require(), node, argv) if node else argv

    def batch_script(self, run: RunDir, manifest: Manifest, profile: Profile) -> str | None:
        return None if submit.borrowed_job() else submit.batch_script(run, manifest, profile)
