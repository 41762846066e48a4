"""`doctor --session`: which pane of a tmux session has died, or differs from what its neighbours suggest."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from rlaunch.config.formats.session import is_viewer, shown_command, without_secrets
from rlaunch.doctor.check import Check, fail, ok, warn
from rlaunch.machine import ports
from rlaunch.machine.gpus import MASK
from rlaunch.machine.panes import Pane, Program, read_session

_ERROR = re.compile(
    r"^[\w.]*(Error|Exception|Interrupt|Exit)\b|: (command )?not found|^Killed|Segmentation fault|Aborted"
    r"|can't open file|No such file|Permission denied|\berror:|^\[\d+\].? +Exit \d+"
)
_ADDRESS = re.compile(r"(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\*):(\d{2,5})\b")
_PORT_NAME = re.compile(r"(?i)(?<![a-z])port$|_port$")
ERROR_LINES = 12


@dataclass
class Worker:
    """A program of a pane that is no monitor or editor."""

    name: str
    program: Program

    @property
    def mask(self) -> str | None:
        return self.program.worker_environ.get(MASK)

    @property
    def kind(self) -> tuple[str, ...]:
        """The same for the replicas of one program, which differ only in numbers."""
        words = self.program.worker_argv
        return tuple(re.sub(r"\d+", "", word) for word in (words[1:] if self.program.python else words))

    @property
    def environment(self) -> str | None:
        """The venv or the conda environment of its Python. conda's base counts as none."""
        root = Path(self.program.python or "/").parent.parent
        is_conda = (root / "conda-meta").is_dir() and not (root / "condabin").is_dir()
        return os.path.realpath(root) if (root / "pyvenv.cfg").exists() or is_conda else None

    def named_ports(self) -> dict[str, int]:
        """The ports of this machine that its arguments and variables name, by flag or variable."""
        words, environ = self.program.worker_argv, self.program.worker_environ
        pairs = [word.partition("=")[::2] if "=" in word else (flag, word) for flag, word in pairwise(words)]
        hosts = [
            value for key, value in pairs + list(environ.items()) if re.search(r"(?i)(^|[-_.])(host|ip|addr)$", key)
        ]
        is_local = all(host in ("localhost", "127.0.0.1", "0.0.0.0") for host in hosts)
        found = {key: int(address[1]) for key, value in pairs if (address := _ADDRESS.search(value))}
        for key, value in pairs + [(key, value) for key, value in environ.items() if key in ("MASTER_PORT", "PORT")]:
            if is_local and _PORT_NAME.search(key) and value.isdecimal() and 0 < int(value) < 2**16:
                found[key] = int(value)
        return found


def _names(workers: list[Worker]) -> str:
    return ", ".join(worker.name for worker in workers[:4]) + f" and {len(workers) - 4} more" * (len(workers) > 4)


def _mask(mask: str | None) -> str:
    return f"{MASK} unset" if mask is None else f"{MASK}={mask!r}"


def _python_check(worker: Worker, others: list[Worker]) -> Check | None:
    def identity(one: Worker) -> str:
        return one.environment or os.path.realpath(one.program.python or "")

    others = [other for other in others if other.program.python]
    replicas = [other for other in others if other.kind == worker.kind]
    in_environments = [other for other in replicas or others if other.environment]
    missed = not worker.environment and bool(in_environments)
    group = in_environments if missed else replicas or others
    if not (worker.program.python and group):
        return None
    usual, count = Counter(map(identity, group)).most_common(1)[0]
    like_it = sum(identity(other) == identity(worker) for other in group)
    agreeing = [other for other in group if identity(other) == usual]
    if not missed:
        # Two programs may each have an environment of their own on purpose, and one that has none sets no example.
        is_odd = usual != identity(worker) and count > like_it + (not replicas)
        everywhere = Counter(map(identity, [worker, *others]))  # which decides between two replicas
        if not is_odd or (count == like_it + 1 and everywhere[identity(worker)] > everywhere[usual]):
            return None
        if worker.environment and not agreeing[0].environment:
            return None
    theirs = str(agreeing[0].program.python)
    detail = f"{worker.name} runs {worker.program.python}, but {_names(agreeing)} run{'s' * (count == 1)} {theirs}"
    fix = shlex.quote(theirs) + "  # start it with this Python"
    if root := agreeing[0].environment:
        is_venv = os.path.exists(f"{root}/pyvenv.cfg")
        fix = f"source {shlex.quote(f'{root}/bin/activate')}" if is_venv else f"conda activate {shlex.quote(root)}"
        fix += "  # in that pane, and start it again"
    if missed:
        return fail(f"python {worker.name}", f"{detail}: it has missed their environment", fix)
    return warn(f"python {worker.name}", detail, fix)


def _mask_check(worker: Worker, others: list[Worker]) -> Check | None:
    others = [other for other in others if other.program.worker_environ and worker.program.worker_environ]
    replicas = [other for other in others if other.kind == worker.kind]
    group = replicas or [other for other in others if other.program.python]
    masks = Counter(other.mask for other in group)
    name, fix = f"gpus {worker.name}", "  # in that pane, and start it again"
    if not group or not (replicas or worker.program.python):
        return None
    if worker.mask is None and None not in masks:
        detail = f"{worker.name} has {MASK} unset and so sees every GPU, but it is set for {_names(group)}"
        return warn(name, detail, f"export {MASK}={shlex.quote(str(group[0].mask)) if len(masks) == 1 else 'N'}{fix}")
    if len(replicas) >= 2 and len(masks) == 1 and worker.mask not in masks:
        theirs = replicas[0].mask
        detail = f"{worker.name} has {_mask(worker.mask)}, but {_names(replicas)} have {_mask(theirs)}"
        if not (theirs and worker.mask and len(replicas) == 2):  # three on two GPUs must share one
            return warn(
                name, detail, f"unset {MASK}{fix}" if theirs is None else f"export {MASK}={shlex.quote(theirs)}{fix}"
            )
    sharing = [other for other in replicas if other.mask == worker.mask]
    if (
        worker.mask
        and len(sharing) == 1
        and len(masks) == len(replicas) >= 2
        and sharing[0].program.pid < worker.program.pid
    ):
        detail = f"{worker.name} shares {_mask(worker.mask)} with {sharing[0].name}, but the others each have their own"
        return warn(name, detail, f"export {MASK}=N{fix}")
    return None


def _port_checks(worker: Worker, others: list[Worker]) -> Iterator[Check]:
    replicas = [other for other in others if other.kind == worker.kind]
    for key, port in worker.named_ports().items():
        group = [other for other in others if key in other.named_ports()]
        theirs = {other.named_ports()[key] for other in group}
        servers = [other for other in others if other.program.listens]
        detail, fix = f"{worker.name} has {key} {port}", f"ss -ltnp  # then start it with the right {key}"
        owners = [other for other in replicas if other.program.listens & {other.named_ports().get(key)}]
        if port in worker.program.listens:
            continue
        if owners and (holder := [other for other in owners if port in other.program.listens]) and len(theirs) > 1:
            yield warn(
                f"port {worker.name}",
                f"{detail}, which {holder[0].name} holds, while the others each have their own",
                fix,
            )
        elif len(group) >= 2 and len(theirs) == 1 and port not in theirs:
            yield warn(f"port {worker.name}", f"{detail}, but {_names(group)} have {theirs.pop()}", fix)
        elif servers and not ports.has_listener(port):
            held = ", ".join(map(str, sorted(servers[0].program.listens)))
            yield warn(
                f"port {worker.name}", f"{detail}, on which nothing listens. {servers[0].name} listens on {held}", fix
            )


def _described(program: Program) -> str:
    command = without_secrets(program.argv[0]) if program.is_retitled else shown_command(program)
    facts = [f"pid {program.pid} runs `{command}` in {program.cwd}"]
    facts += [f"Python {program.python}"] * bool(program.python)
    facts += [_mask(program.worker_environ.get(MASK)) if program.worker_environ else "it has overwritten its variables"]
    for verb, numbers in (("listens on", program.listens), ("is connected to", program.connects - program.listens)):
        facts += [f"{verb} {', '.join(map(str, sorted(numbers)))}"] * bool(numbers)
    return "; ".join(facts)


def _idle_check(name: str, pane: Pane, workers: list[Worker], attach: str) -> Check:
    """tmux knows only of a pane's own process. What was typed into its shell has left nothing but its output."""
    lines = [line for line in pane.screen if not line.startswith("Pane is dead")]
    error = next((line for line in reversed(lines[-ERROR_LINES:]) if _ERROR.search(line)), None)
    last = f": {without_secrets(error)[:300]}" if error else ""
    if (
        error
        and re.search("No module named|not found", error)
        and (root := next((w.environment for w in workers if w.environment), None))
    ):
        last += f". It may have missed the environment {root}"
    if pane.is_hidden:
        return warn(name, "its processes are another user's, and cannot be read", attach)
    if pane.is_dead and pane.exit_status == 0:
        return ok(name, "its program has finished")
    if pane.is_dead:
        status = f" with status {pane.exit_status}" if pane.exit_status else ""
        return fail(name, f"its program has died{status}{last}", attach)
    if error:
        return fail(name, f"its program has died, and the shell is back{last}", attach)
    stem = re.sub(r"\d+", "", pane.name)
    if len(lines) > 1 or any(re.sub(r"\d+", "", worker.name) == stem != pane.name for worker in workers):
        return warn(name, "nothing runs in it: its program has ended or died, or was never started", attach)
    return ok(name, "a shell at its prompt")


def examine_session(session: str, socket: Path | None) -> list[Check]:
    panes = read_session(session, socket)
    repeats = Counter(pane.name for pane in panes)
    named = [(pane.name if repeats[pane.name] == 1 else f"{pane.name} ({pane.place})", pane) for pane in panes]
    workers = [Worker(name, program) for name, pane in named for program in pane.programs if not is_viewer(program)]
    tmux, checks = ["tmux", *(["-S", str(socket)] if socket else [])], []
    for name, pane in named:
        attach = shlex.join([*tmux, "attach", "-t", f"={session}:{pane.place}"])
        for program in pane.programs:
            if program.is_suspended:
                checks.append(warn(f"pane {name}", f"suspended: {_described(program)}", f"{attach}  # then type fg"))
            else:
                checks.append(ok(f"pane {name}", _described(program)))
        if not (pane.programs or pane.is_ours):
            checks.append(_idle_check(f"pane {name}", pane, workers, attach))
    for worker in workers:
        others = [other for other in workers if other is not worker]
        checks += filter(None, [_python_check(worker, others), _mask_check(worker, others)])
        checks += _port_checks(worker, others)
    return checks
