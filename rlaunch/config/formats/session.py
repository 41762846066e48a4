"""A live tmux session as a profile: what each pane really runs, whatever started it."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

from rlaunch.config.formats import shell
from rlaunch.config.formats.draft import Draft, Entry
from rlaunch.machine.panes import Pane, Program, read_session

# What a terminal, a login, a shell or an activated environment sets, and no program was given on purpose.
_AMBIENT = re.compile(
    r"_|__.*|(OLD)?PWD|SHLVL|SHELL|HOME|USER|LOGNAME|MAIL|HOSTNAME|LANG|LANGUAGE|LC_.*|TERM.*|COLOR.*|LINES|COLUMNS"
    r"|TMUX.*|STY|WINDOW.*|DISPLAY|XAUTHORITY|(SSH|XDG|DBUS|VSCODE|WAYLAND|GNOME|KITTY|ITERM|MOTD|SUDO|RLAUNCH)_.*"
    r"|LS_?COLORS|LESS.*|PAGER|EDITOR|VISUAL|PS\d|PROMPT.*|HIST.*|BASH.*|ZSH.*|VIRTUAL_ENV.*|_?(CONDA|MAMBA|PYENV)_.*"
    r"|_CE_.*|_OLD_.*|GSETTINGS_.*|XML_CATALOG_FILES|PATH"
)
# These decide how a run behaves, so they are written even where the caller's shell has the same value.
_DECISIVE = re.compile(r"\w+_VISIBLE_DEVICES|(NCCL|XLA|JAX|MUJOCO|MASTER)_\w+|PYTHON(PATH|HASHSEED)|\w+_NUM_THREADS")
_KEEPS_OPEN = re.compile(r"(exec )?(\S*/)?(\w{0,2}sh|\$SHELL)( -\w+)*|read\b.*")
_PASSWORD = re.compile(
    r"(?i)(secret|passw(or)?d|passphrase|(?<![a-z])(pass|pwd)|api.?key|access.?key(.id)?|private.?key|webhook(.url)?|cookie|dsn)s?(?![a-z])"
)
_CREDENTIAL = re.compile(r"(?i)(key|token|credential|auth(orization)?|(?<![a-z])pat)s?(?![a-z])")
_KNOWN_FORM = re.compile(
    r"(?<=://)[^/\s@]+(?=@)|\b(hf_|sk-|gh[pous]_|github_pat_|glpat-|xox\w-|AKIA|eyJ)[\w.-]{16,}|(?<=(?i:bearer) )\S+"
    r"|https://(hooks\.slack\.com|discord(app)?\.com/api/webhooks)/\S+"
)


def _is_secret(name: str, value: str) -> bool:
    """`--obs-key image`, `--max-tokens 512` and `--key-file /keys/a` are none."""
    if _KNOWN_FORM.search(value):
        return True
    if not value or value.casefold() in ("true", "false") or value.startswith("--") or os.path.exists(value):
        return False
    is_word = re.fullmatch(r"[a-z_/]{1,12}|\d{1,8}|\W.*\W", value)
    return bool(_PASSWORD.search(name) or (_CREDENTIAL.search(name) and not is_word))


def _secrets(program: Program) -> dict[str, str]:
    """By value, the name of the variable that is to supply each secret of its variables and arguments."""
    found = {value: name for name, value in program.environ.items() if _is_secret(name, value)}
    for before, word in zip(["", *program.argv], program.argv, strict=False):
        flag, equals, value = word.partition("=")
        if not (equals and re.fullmatch(r"[-+\w.]+", flag)):
            flag, value = before if before.startswith("-") and "=" not in before else "", word
        if _is_secret(flag, value):
            found.setdefault(value, re.sub(r"\W+", "_", flag).strip("_").upper() or f"SECRET_{len(found) + 1}")
    return found


def without_secrets(text: str) -> str:
    """A line that is only shown."""
    named = re.compile(r"""([-\w.]+)(=|: +| +)(?=(['"]?)([^\s'"]+))""")
    for match in list(named.finditer(text)):
        if (match[2].strip() or match[1].startswith("-")) and _is_secret(match[1], match[4]):
            text = text.replace(match[4], "<hidden>")
    return _KNOWN_FORM.sub("<hidden>", text)


def _argv(program: Program) -> list[str]:
    """As a person would type it with the environment active: `python train.py`, or `tensorboard`."""
    first, *rest = program.argv
    if not program.python or program.worker_argv != program.argv:
        return program.argv
    if rest and os.path.isabs(rest[0]) and os.path.dirname(rest[0]) == os.path.dirname(program.python):
        return [os.path.basename(rest[0]), *rest[1:]]
    return ["python", *rest] if re.match("python|pypy", os.path.basename(first)) else program.argv


def _quoted(word: str, secrets: dict[str, str]) -> str:
    """A word for a shell, with a variable in the place of each secret. A short one could be a part of anything."""
    for value, name in sorted(secrets.items(), key=lambda pair: -len(pair[0])):
        if value in word and (len(value) >= 6 or value == word.rpartition("=")[2]):
            before, _, after = word.rpartition(value)
            return (
                f'{_quoted(before, secrets) if before else ""}"${{{name}:?}}"{_quoted(after, secrets) if after else ""}'
            )
    return shlex.quote(word)


def _pipeline(program: Program | None) -> Iterator[Program]:
    while program:
        yield program
        program = program.piped_to


def shown_command(program: Program) -> str:
    """As a line for a shell, with its pipes and redirections, and without its secrets."""
    commands = []
    for one in _pipeline(program):
        words = [_quoted(word, _secrets(one)) for word in _argv(one)]
        for number, (path, appends) in sorted(one.files.items()):
            if not (number == 2 and one.joins_errors) and not path.endswith("/nohup.out"):
                target = os.path.relpath(path, program.cwd) if Path(path).is_relative_to(program.cwd) else path
                words.append(f"{('<', '>', '2>')[number]}{'>' * (appends and number > 0)} {shlex.quote(target)}")
        is_redirected = one.piped_to or (1 in one.files and not one.files[1][0].endswith("/nohup.out"))
        commands.append(" ".join(words + ["2>&1"] * bool(one.joins_errors and is_redirected)))
    return " | ".join(commands)


def is_viewer(program: Program) -> bool:
    first, *rest = _argv(program)
    if first == "python" and rest and os.path.basename(os.path.dirname(rest[0])) == "bin":
        first, *rest = rest  # a tool that another Python has installed
    return shell.is_viewer([shlex.join([os.path.basename(first), *rest])])


def _environ(program: Program, everyone: list[Program], draft: Draft) -> dict[str, str | list[str]]:
    """What the caller's shell would not give it anyway."""
    environ: dict[str, str | list[str]] = {}
    for name, value in sorted(program.environ.items()):
        if _AMBIENT.fullmatch(name) or not name.isidentifier():
            continue
        differs = os.environ.get(name) != value or any(other.environ.get(name) != value for other in everyone)
        if not _is_secret(name, value):
            environ |= {name: value} if differs or _DECISIVE.fullmatch(name) else {}
        elif differs:
            draft.tell(f"{name} may be a secret, so it is not written. Export it before `rlaunch up`.")
    known = {*os.environ.get("PATH", "").split(os.pathsep), os.path.dirname(program.python or "")}
    folders = dict.fromkeys(program.environ.get("PATH", "").split(os.pathsep))
    name = _argv(program)[0]
    # Of the pane's PATH, only the folders that hold more than a system's or an environment manager's own programs.
    added = [
        f
        for f in folders
        if f and f not in known and not re.fullmatch(r"(/usr(/local)?)?/(s?bin|games)|.*/(condabin|shims)", f)
    ]
    if added and (program.python or "/" in name or not shutil.which(name) or name in ("bash", "sh")):
        environ["PATH"] = [*added, "$PATH"]
    return environ


def _entry(program: Program, everyone: list[Program], draft: Draft) -> Entry:
    argv, line = _argv(program), shown_command(program)
    if line != shlex.join(argv):
        argv = ["bash", "-c", f"set -o pipefail; {line}" if program.piped_to else f"exec {line}"]
    for name in dict.fromkeys(re.findall(r'"\$\{(\w+):\?\}"', line)):
        draft.tell(f"A command holds what may be a secret, and reads it from ${name}. Export that before `rlaunch up`.")
    root = Path(program.python or "/").parent.parent
    is_environment = (root / "pyvenv.cfg").exists() or (root / "conda-meta").is_dir()
    python = str(root) if is_environment else program.python
    cwd = None if program.cwd == os.getcwd() else program.cwd
    settings = {"python": python, "independent": True}
    return Entry(argv, cwd, _environ(program, everyone, draft), is_viewer(program), settings)


def _left_out(pane: Pane) -> Iterator[str]:
    if pane.is_hidden:
        yield f"Pane {pane.place} ({pane.name}) runs another user's process, which cannot be read and is left out."
    elif not (pane.programs or pane.is_ours):
        was = f" It was started with {without_secrets(pane.start_command)}." * bool(pane.is_dead and pane.start_command)
        yield f"Nothing runs in pane {pane.place} ({pane.name}) now, so it is left out.{was}"
    for line in pane.shell_lines:
        work = [
            command
            for command in shell.commands_in(line)
            if not (shell.is_idle([command]) or _KEEPS_OPEN.fullmatch(command))
        ]
        if len(work) > sum(len(list(_pipeline(program))) for program in pane.programs):
            yield f"Of pane {pane.place}'s line, only what runs now is carried over: {without_secrets(line)}"


def _order(draft: Draft, programs: dict[str, Program]) -> None:
    """A client waits for the server that it is connected to, where that will have the same port again."""
    for name, client in programs.items():
        for server_name, server in programs.items():
            named = " ".join([*server.argv, *server.environ.values()])
            ports = [port for port in sorted(client.connects & server.listens) if port < 32768 or str(port) in named]
            if ports and not client.listens:  # peers that all listen may each need the others before they do
                draft.entries[server_name].settings.setdefault("ready", {"port": ports[0]})
                draft.entries[name].settings.setdefault("after", []).append(server_name)


def read(name: str, socket: Path | None = None) -> Draft:
    panes, draft, programs = read_session(name, socket), Draft(Path(name)), {}
    everyone = [program for pane in panes for program in pane.programs if "TMUX_PANE" in program.environ]
    for pane in panes:
        for note in _left_out(pane):
            draft.tell(note)
        for program in pane.programs:
            if program.is_retitled:
                lost = f"The program in pane {pane.place} has overwritten its command line and variables"
                if program.pid != pane.pid or not pane.start_command:
                    draft.tell(f"{lost}, so it is left out. Add it by hand.")
                    continue
                draft.tell(f"{lost}. Its command is the one that tmux started: check its folder and variables.")
                words = shlex.split(pane.start_command)
                if without_secrets(" ".join(words)) != " ".join(words):
                    words = shlex.split(without_secrets(pane.start_command))
                    draft.tell(f"The command of pane {pane.place} held a secret. Put a variable in place of <hidden>.")
                program.argv = program.worker_argv = ["bash", "-c", *words] if len(words) == 1 else words
            # tmux names a window after its program, unless it was given a name.
            script = next((Path(word).stem for word in program.argv[:3] if word.endswith((".py", ".sh"))), None)
            is_unnamed = re.fullmatch(r"(python[\d.]*|\w*sh|uv|tmux|\[tmux\])(-\d+)?", pane.name)
            programs[
                draft.add(
                    script if script and is_unnamed else re.sub(r"(?a)\W+", "-", pane.name),
                    _entry(program, everyone, draft),
                )
            ] = program
    _order(draft, programs)
    return draft
