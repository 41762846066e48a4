"""The only code that knows the names of a run's files."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlaunch.common.errors import RunError
from rlaunch.envs.families import Survey
from rlaunch.runs import migrations, private
from rlaunch.runs.files import Record
from rlaunch.runs.progress import ProgressRecord
from rlaunch.runs.records import (
    RUN_FORMAT,
    BeforeResume,
    Cause,
    EndState,
    Heartbeat,
    HeldOut,
    Job,
    KeeperRecord,
    Manifest,
    Outcome,
    Process,
    ProcessRecord,
    Request,
    TmuxRecord,
    TraceRequest,
    Visits,
)

RESERVE_BYTES = 256 * 1024


class RunDir:
    def __init__(self, path: Path, name: str | None = None) -> None:
        """`name` is what commands find the run by."""
        self.path, self.name = path, name or path.name
        self.manifest_file = Record(path / "run.json", Manifest, durable=True, upgrade=migrations.manifest)
        self.profile = Record(path / "profile.json", dict[str, Any], durable=True, upgrade=migrations.profile)
        self.outcome = Record(path / "outcome.json", Outcome, upgrade=migrations.outcome)
        self.progress = ProgressRecord(path / "progress.json")
        self.held_out = Record(path / "held-out.json", HeldOut)
        self.survey = Record(path / "environment.json", Survey)
        self.job = Record(path / "job.json", Job, durable=True)
        self.labels = Record(path / "labels.json", list[str], durable=True)
        self.environ_names = Record(path / "environ-names.json", list[str], durable=True)
        self.code = path / "code"
        self.batch_script = path / "job.sh"
        self.metrics = path / "metrics.jsonl"
        self.scalars = path / "scalars"
        self.checkpoints = path / "checkpoints"
        self.best_checkpoint = self.checkpoints / "best.pt"
        self.inherited_checkpoint = self.checkpoints / "inherited.pt"
        self.replay = self.checkpoints / "replay.pt"
        self.events = path / "tb"
        self.clips = self.events / "clips"
        self.keeper_log = path / "logs" / "_keeper.log"

        self._state = path / "state"
        self.keeper = Record(self._state / "keeper.json", KeeperRecord)
        self.queued_mark = self._state / "queued"
        self.keeper_lock = self._state / "keeper.lock"
        self.tmux = Record(self._state / "tmux.json", TmuxRecord)
        self.tmux_keys = self._state / "keys.tmux.conf"
        self.trace_request = Record(self._state / "trace-request.json", TraceRequest)
        self.wrapper_state = Record(self._state / "wrappers.json", dict[str, Any])
        self.written_files = self._state / "written"
        self.launch_lock = path / ".lock"
        self._reserve = self._state / "reserve"

        self.unended_mark = path / ".unended"
        self._private_folder: Path | None = None

    @property
    def output(self) -> Path:
        """The script's `{run_dir}`. rlaunch keeps nothing of its own there."""
        manifest = self.manifest_file.read()
        return self.path / (manifest.output if manifest and manifest.output in ("", "output") else "output")

    def _private(self, name: str) -> Path:
        self._private_folder = self._private_folder or private.find(self.path)
        return self._private_folder / name if self._private_folder else migrations.secret_in_run(self.path, name)

    # These outlive a launch, for `resume`.

    @property
    def profile_environ(self) -> Record[dict[str, Any]]:
        return Record(self._private("environ.json"), dict[str, Any], private=True, durable=True)

    @property
    def notify_settings(self) -> Record[dict[str, Any]]:
        return Record(self._private("notify.json"), dict[str, Any], private=True, durable=True)

    @property
    def variables(self) -> Record[dict[str, str]]:
        """The shell's variables that the code reads, for `rerun`."""
        return Record(self._private("variables.json"), dict[str, str], private=True, durable=True)

    @property
    def before_resume(self) -> Record[BeforeResume]:
        return Record(self._private("before-resume.json"), BeforeResume, private=True)

    # These go when the run ends.

    @property
    def caller_environ(self) -> Record[dict[str, str]]:
        return Record(self._private("launch") / "caller.json", dict[str, str], private=True)

    @property
    def token(self) -> Record[str]:
        return Record(self._private("launch") / "token.json", str, private=True)

    @property
    def meetings(self) -> Path:
        return self._private("launch") / "meetings"

    def spec(self, name: str) -> Record[Process]:
        return Record(self._private("launch") / f"{name}.spec.json", Process, private=True)

    def membership(self, rank: int) -> Record[str]:
        """Changes whenever this synchronous worker needs its group formed anew."""
        return Record(self._private("launch") / f"membership-{rank}.json", str)

    def keyboard(self, name: str) -> Path:
        """A named pipe to the program's standard input."""
        return self._private("launch") / f"{name}.input"

    def record(self, name: str) -> Record[ProcessRecord]:
        return Record(self._state / f"{name}.process.json", ProcessRecord)

    def heartbeat(self, name: str) -> Record[Heartbeat]:
        return Record(self._state / f"{name}.heartbeat.json", Heartbeat)

    def request(self, name: str) -> Record[Request]:
        return Record(self._state / f"{name}.request.json", Request)

    def supervisor_heartbeat(self, name: str) -> Path:
        """A file that the process's supervisor keeps touching."""
        return self._state / f"{name}.supervisor.heartbeat"

    def novelty(self, name: str) -> Path:
        return self.path / f"novelty-{name}.npz"

    def visits(self, name: str) -> Record[Visits]:
        return Record(self.path / f"visits-{name}.json", Visits)

    def log(self, name: str) -> Path:
        return self.path / "logs" / f"{name}.log"

    def printed_values(self, name: str, key: str) -> Path:
        return self.path / "logs" / f"{name}.{key}.values"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:012d}.pt"

    def earlier_curve(self, launch: int) -> Path:
        """The curve as it was before a `resume` cut it back to a checkpoint."""
        return self.path / f"metrics-before-resume-{launch}.jsonl"

    def flame_graph(self, name: str, moment: str) -> Path:
        return self.path / "flame-graphs" / f"{name}-{moment}.svg"

    def torch_trace(self, name: str, moment: str) -> Path:
        return self.path / "traces" / f"{name}-{moment}.json"

    def saved_steps(self) -> list[int]:
        """The steps that have a checkpoint, newest first."""
        numbers = (path.stem.removeprefix("step-") for path in self.checkpoints.glob("step-*.pt"))
        return sorted((int(number) for number in numbers if number.isdecimal()), reverse=True)

    def records(self) -> dict[str, ProcessRecord]:
        """Every supervisor's record, those of workers that were scaled away too."""
        names = (path.name.removesuffix(".process.json") for path in self._state.glob("*.process.json"))
        return {name: record for name in names if (record := self.record(name).read())}

    def manifest(self) -> Manifest:
        try:
            manifest = self.manifest_file.read()
        except PermissionError:
            raise RunError(f"You may not read {self.manifest_file.path}. Ask its owner for access.") from None
        if manifest and manifest.format <= RUN_FORMAT:
            return manifest
        found = (Record(self.manifest_file.path, dict[str, Any]).read() or {}).get("format")
        if isinstance(found, int) and found > RUN_FORMAT:
            raise RunError(f"The run in {self.path} has format {found}. Upgrade rlaunch to open it.")
        if not self.path.exists():
            raise RunError(
                f"{self.path} has gone. If you moved it, name its new path. If not: rlaunch clean {self.name}"
            )
        raise RunError(f"{self.manifest_file.path} is missing or damaged. Restore it, or delete the folder.")

    def is_copy(self) -> bool:
        """A copy's records describe its original's processes, which are not its own to report or to stop."""
        manifest = self.manifest_file.read()
        if manifest is None:
            return False
        launch = manifest.launches[-1]
        if os.path.isdir(launch.dir) and os.path.samefile(launch.dir, self.path):
            return False
        return launch.inodes is None or launch.inodes[1] != self.path.stat().st_ino

    def prepare_launch(self) -> None:
        """Make the folders, and forget the previous launch's processes."""
        self._private_folder = private.claim(self.path)
        migrations.remove_secrets_in_run(self.path)
        self.forget_secrets()
        self.job.remove()
        self._private("launch").mkdir()
        self.unended_mark.touch()
        self.output.mkdir(exist_ok=True)
        self.forget_processes()

    def forget_processes(self) -> None:
        for folder in (self._state, self.meetings):
            shutil.rmtree(folder, ignore_errors=True)
        for draft in self.checkpoints.glob(".*.draft"):
            draft.unlink()
        for folder in (self._state, self.keeper_log.parent):
            folder.mkdir(exist_ok=True)
        self._reserve.write_bytes(bytes(RESERVE_BYTES))

    def forget_secrets(self) -> None:
        """A keeper's last act. A copy leaves its original's alone."""
        if private.is_owner(self.path):
            shutil.rmtree(self._private("launch"), ignore_errors=True)
        with suppress(OSError):
            self.unended_mark.unlink()

    def end(self, state: EndState, reason: str, error: str | None = None, cause: Cause = Cause.OTHER) -> None:
        """Record why the run ends, unless that is known already. The keeper then stops everything."""
        with suppress(OSError):
            self._reserve.unlink(missing_ok=True)  # makes room for the record on a full disk
            if self.outcome.read() is None:
                self.outcome.write(Outcome(state, reason, time.time(), error, cause=cause))

    def end_on_full_disk(self) -> None:
        self.end(
            "failed",
            f"the disk that holds {self.path} is full. Free some space, then resume the run",
            cause=Cause.DISK_FULL,
        )
