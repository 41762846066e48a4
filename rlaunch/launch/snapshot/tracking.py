"""What a run really runs: each version of its code, the variables which that reads, and its interpreters."""

import hashlib
import re
import time
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from msgspec import convert
from msgspec.structs import replace

from rlaunch.config.stored import stored_profile
from rlaunch.curves import discovery
from rlaunch.launch.snapshot import results, working_copy
from rlaunch.launch.snapshot.record import Snapshot, code_record, digest_of, take_again
from rlaunch.machine.python import Interpreter
from rlaunch.runs.files import wait_for_lock
from rlaunch.runs.records import CodeVersion, Manifest, Process
from rlaunch.runs.rundir import RunDir

SYNC_SECONDS = 0.25
SYNC_SHARE = 0.02  # of a core, which slows the syncing of a copy that has grown large
# These tell of the terminal, the machine or the job, and not of the experiment.
_OF_THE_SESSION = re.compile(
    r"(_|PATH|HOME|USER|LOGNAME|SHELL|SHLVL|(OLD)?PWD|HOST(NAME)?|TMP(DIR)?|TEMP|SCRATCH|LANG(UAGE)?|TZ|MAIL|EDITOR|PAGER"
    r"|DISPLAY|XAUTHORITY|WINDOW(ID)?|STY|(COLOR)?TERM.*|LINES|COLUMNS|NO_COLOR|VIRTUAL_ENV.*|LD_LIBRARY_PATH|PYTHONPATH"
    r"|(LC|XDG|SSH|TMUX|DBUS|SLURM|SLURMD|CONDA|VSCODE|RLAUNCH|PYTEST)(_.*)?|.*_NUM_THREADS|.*_VISIBLE_DEVICES"
    r"|CUDA_DEVICE_ORDER|.*_(proxy|PROXY))"
)
_SECRET = re.compile(r"(?i)(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASS(WORD|WD)?|PIN|CREDENTIALS?|AUTH|COOKIE|WEBHOOK)(_|$)")
# These say where results go, so seeds of one experiment may differ in them.
_OF_THE_OUTPUT = re.compile(
    r"(?i)(WANDB|MLFLOW)_.*|(.*_)?((OUT(PUT)?|LOG|SAVE|CACHE)(_?(DIR|PATH|FILE))?|PORT|RUN_(NAME|ID))"
)
# Libraries read these, and they change results.
_OF_LIBRARIES = re.compile(r"(XLA|JAX)_(?!PYTHON_CLIENT).*|NVIDIA_TF32_OVERRIDE|CUBLAS_WORKSPACE_CONFIG|PYTHONOPTIMIZE")


def variables_read(snapshot: Snapshot | None, words: Iterable[str], environ: Mapping[str, str]) -> dict[str, str]:
    """Those of the shell that the code or the commands name. Secrets are left out.

    Python may build a name, so a prefix counts too, and so does a word in lower case where a file may raise it.
    """
    texts = [" ".join(words).encode(errors="replace"), *(snapshot.texts() if snapshot else ())]
    users = [text for text in texts if b"environ" in text or b"getenv" in text]
    builders = [text for text in users if b".upper()" in text] + [text for text in texts if b"BaseSettings" in text]
    every = b"\n".join([*texts, *map(bytes.upper, builders)])
    prefixes = {one for text in (*users, *builders) for one in re.findall(rb"""["']([A-Z][A-Z0-9_]*_)["'{%]""", text)}

    def is_read(name: str) -> bool:
        word = re.escape(raw := name.encode(errors="replace"))
        is_named = re.search(rb"%b(?!\w)(?<!\w%b)" % (word, word), every)  # in this order, the search is fast
        return bool(is_named or raw.startswith(tuple(prefixes)) or _OF_LIBRARIES.fullmatch(name))

    names = (name for name in sorted(environ) if not (_OF_THE_SESSION.fullmatch(name) or _SECRET.search(name)))
    return {name: environ[name] for name in filter(is_read, names)}


def public_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Enough to tell runs apart. A digest is too short to give its value away."""

    def is_telling(name: str) -> bool:
        return not (_OF_THE_OUTPUT.fullmatch(name) or _SECRET.search(name) or name.endswith("_VISIBLE_DEVICES"))

    def shown(value: str) -> str:
        if re.fullmatch(r"(?i)-?\d{1,9}(\.\d{0,9})?(e-?\d{1,3})?|true|false|yes|no|on|off|", value):
            return value
        return "#" + hashlib.sha256(re.sub(r"//[^/@]*@", "//", value).encode(errors="replace")).hexdigest()[:6]

    return {name: shown(value) for name, value in variables.items() if is_telling(name.rpartition(".")[2])}


def versions(run: RunDir) -> list[Path]:
    """The folders of the snapshots that it keeps, oldest first."""
    later = [folder for folder in run.code.glob("launch-*") if folder.name.removeprefix("launch-").isdecimal()]
    later.sort(key=lambda folder: int(folder.name.removeprefix("launch-")))
    return [folder for folder in (run.code, *later) if code_record(folder).exists()]


def keep_version(run: RunDir, snapshot: Snapshot) -> tuple[Path, bool]:
    """The folder in the run that holds this code, and whether the run last had other code."""
    kept = versions(run)
    last = code_record(kept[-1]).read() if kept else None
    if last and last.digest == snapshot.code.digest:
        snapshot.write(kept[-1])  # what lies around the code may have changed
        return kept[-1], False
    number = int(kept[-1].name.removeprefix("launch-")) + 1 if kept[1:] else 1
    snapshot.write(folder := run.code / f"launch-{number}" if kept else run.code)
    return folder, bool(kept)


@contextmanager
def _amending(run: RunDir) -> Iterator[Manifest]:
    """The keeper and any supervisor may add to the manifest."""
    with wait_for_lock(run.keeper_lock.with_name("manifest.lock")):
        yield run.manifest()


def note_restart(run: RunDir, process: Process, latest: bool) -> Process:
    """Record the code with which a process starts again, and return it as it is to be started.

    A process of frozen code stays in its copy, unless the user asks for the `latest`.
    """
    base, kept = run.manifest().working_copy, versions(run)
    if not kept or process.optional or (base and not latest and working_copy.out_of_copy(process, base) != process):
        return process
    if base:
        working_copy.WorkingCopy(base).sync()
        run.spec(process.name).write(process := working_copy.out_of_copy(process, base))
    snapshot = take_again(Snapshot.open(kept[-1]).code)
    with _amending(run) as manifest:
        digest, (_, is_new) = snapshot.code.digest, keep_version(run, snapshot)
        since_launch = [one for one in manifest.restarts if one.time >= manifest.launches[-1].time]
        own = [one.digest for one in since_launch if one.process == process.name]
        if is_new or (since_launch and own[-1:] != [digest]):
            code = digest_of([manifest.code, digest]) if is_new else manifest.code
            restarts = [*manifest.restarts, CodeVersion(process.name, time.time(), digest)]
            run.manifest_file.write(replace(manifest, code=code, restarts=restarts))
    return process


class CodeTracker:
    """The keeper's part. An error here is logged, and does not end the run."""

    def __init__(self, run: RunDir) -> None:
        self._run, self._due, self._interpreters = run, 0.0, dict[str, dict[str, str]]()
        base = run.manifest().working_copy
        self._copy = working_copy.WorkingCopy(base) if base else None
        self._errors: set[str] = set()

    @contextmanager
    def _logging(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if repr(error) not in self._errors:
                self._errors.add(repr(error))
                traceback.print_exc()

    def _note_interpreters(self) -> None:
        """A wrapper such as `uv run` chooses its own, so each Python reports itself as it starts."""
        reported = (convert(report, Interpreter) for report in discovery.interpreters(self._run))
        known = {Path(python).parent for python in self._interpreters}
        if not (new := {Path(one.python).parent: one for one in reported if Path(one.python).parent not in known}):
            return
        self._interpreters |= {one.python: one.packages() for one in new.values()}
        others, planned = dict(self._interpreters), Path(str(stored_profile(self._run).python))
        python = min(others, key=lambda one: Path(one).parent != planned.parent)
        with _amending(self._run) as manifest:
            launch = replace(manifest.launches[-1], python=python, packages=others.pop(python), other_pythons=others)
            self._run.manifest_file.write(replace(manifest, launches=[*manifest.launches[:-1], launch]))

    def update(self) -> None:
        if time.monotonic() < self._due:
            return
        began = time.process_time()
        if self._copy:
            with self._logging():
                self._copy.sync()
        with self._logging():
            self._note_interpreters()
        self._due = time.monotonic() + max(SYNC_SECONDS, (time.process_time() - began) / SYNC_SHARE)

    def finish(self) -> None:
        with self._logging():
            self._note_interpreters()
        with self._logging():
            working_copy.leave(self._run)
        with self._logging():
            results.keep_replaced(self._run)
