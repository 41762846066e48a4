"""A shell that starts nothing. It notes each program that it is given, in the script itself or in a pane of tmux."""

import os
import re
import shlex
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from tree_sitter import Node

from rlaunch.config import document
from rlaunch.config.formats import shell
from rlaunch.config.formats.draft import placeholder
from rlaunch.config.formats.script import bash, tmux
from rlaunch.config.formats.script.bash import Bash, Command, Jump
from rlaunch.config.formats.script.findings import ARRANGES, DELETES, PRINTS, SETS_UP_SHELL, STOPS, Findings, Job, Line
from rlaunch.config.formats.script.tools import UnknownError
from rlaunch.config.formats.script.words import LATER, ScriptError, later, quote, shown
from rlaunch.config.schema import MAX_PROCESSES

MAX_STEPS = 20_000
SECRET = re.compile(r"(?i)(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASS(WORD|WD)?|CREDENTIALS?|AUTH|WEBHOOK)(_|$)")
LOG = re.compile(r"/dev/(null|std...)|.*\.(log|out|err|std(out|err))")
_OF_THE_SHELL = {"PWD", "OLDPWD", "DIRSTACK", "BASH_SOURCE", "BASH_REMATCH", "OPTIND", "OPTARG", "IFS", "SHLVL", "TMUX"}
_WRAPPED = r"((sudo|xargs|timeout \S+) (-\S+ )*)*"
_STOPS = re.compile(rf"{_WRAPPED}((p?kill|killall|fuser|scancel)\b|ray stop|docker (kill|stop)|screen .*-X)")
_DELETES = re.compile(rf"{_WRAPPED}((rm|rmdir|unlink|shred)\b|docker rm|git clean|find .*(-delete|-exec rm))")
_PRINTS = re.compile(
    r"(echo|printf|cat|tee|clear|reset|tput|stty|ls|ps|pgrep|df|du|free|env|printenv|whoami|id|jobs|grep|head|wc)( .*)?"
    r"|nvidia-smi( -L)?|\S+ (--version|-V)|git (status|log|diff|branch|rev-parse)\b.*|\w+ (list|freeze|info)",
    re.S,
)
_SERVICES = ("Xvfb", "redis-server", "visdom")  # they never end by themselves
_CHANGES_SHELL = ("module", "ml", "ulimit", "umask", "workon", "spack", "pyenv", "nvm")
_FINDS_NOTHING = ("pgrep", "pidof", "ps", "lsof", "fuser", "netstat", "ss", "screen", "grep", "docker")
_RUNS_MORE = ("run-shell", "if-shell", "source-file", "pipe-pane", "paste-buffer", "wait-for")


def read_source(path: str) -> str:
    content = document.read_limited(Path(path))
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        content = content.decode("utf-16", "replace").encode()
    return os.fsdecode(content).removeprefix("\ufeff").replace("\r\n", "\n")


def _conda_prefix(name: str, known_roots: tuple[str, ...]) -> str | None:
    """Where conda would find the environment, without asking it."""
    home, environ = Path.home(), os.environ
    programs = filter(None, (environ.get("CONDA_EXE"), shutil.which("conda"), shutil.which("mamba")))
    roots = [*map(Path, known_roots), *(Path(program).parent.parent for program in programs)]
    roots += map(Path, filter(None, [environ.get("MAMBA_ROOT_PREFIX")]))
    roots += [home / it for it in ("miniconda3", "anaconda3", "miniforge3", "mambaforge", "micromamba", ".conda")]
    folders = filter(None, f"{environ.get('CONDA_ENVS_PATH', '')}:{environ.get('CONDA_ENVS_DIRS', '')}".split(":"))
    places = [Path(folder, name) for folder in folders] + [root / "envs" / name for root in roots]
    with suppress(OSError):
        listed = map(Path, (home / ".conda/environments.txt").read_text().splitlines())
        places += [place for place in listed if place.name == name]
    return next((str(it) for it in (roots if name == "base" else places) if os.path.exists(it / "bin/python")), None)


@dataclass
class Launcher(Bash):
    found: Findings = field(kw_only=True)
    server: tmux.Server = field(kw_only=True)
    python: str | None = None
    prelude: tuple[str, ...] = ()
    conda_roots: tuple[str, ...] = ()
    needs: frozenset[Job] = frozenset()
    background: tuple[frozenset[Job], ...] = ()
    clock: float = 0
    place: tmux.Place | None = None

    def step(self, node: Node) -> None:
        found = self.found
        found.steps_left -= 1
        if self.file:
            text = " ".join(bash.source_of(node).replace("\\\n", "").split())
            found.line = Line(self.file, node.start_point.row + 1, text if len(text) <= 70 else f"{text[:67]}...")
            found.reached.setdefault(self.file, set()).add(found.line.number)
        if found.steps_left < 0:
            raise ScriptError(f"the script is still going after {MAX_STEPS:,} commands, the limit. Does this loop end?")

    def assign(self, name: str, value: str, key: str = "0") -> None:
        self.found.assigned.setdefault(name, []).append(value)
        super().assign(name, self.found.overrides.get(name, value), key)

    def inherited(self, name: str, has_default: bool) -> str | None:
        """A search path or a secret of the caller's is read at launch, and so is not written into the profile."""
        own = {"PWD": self.cwd, "?": str(self.status), "!": later(f"$!{len(self.background)}"), "SHELL": "bash"}
        own |= {"RANDOM": placeholder("seed"), "$": placeholder("seed"), "UID": str(os.getuid())}
        if name in own or name == "TMUX":
            return own.get(name, "inside" if self.place else None)
        if (value := os.environ.get(name)) and (name.endswith("PATH") or SECRET.search(name)):
            return later(f"${{{name}}}")
        if value is not None:
            self.found.inherited |= {name} - {"HOME", "USER"}
        elif not (has_default or self.is_condition or name.endswith("PATH")):
            fix = "Give arguments after `--`" if name.isdecimal() else "To give it a value, export it and import again"
            self.found.notes.append(f"${name} is not set, so it is taken as empty. {fix}.")
        return value

    def print(self, text: str) -> None:
        if self.output is None:
            self.found.printed.append(shown(text))
            self.found.leave_out(PRINTS)
        super().print(text)

    def doubt(self, outcome: str) -> None:
        self.found.tell(f"only running `{self.found.line.text}` would tell its result. It is taken as {outcome}.")

    def join(self, child: Self) -> None:
        super().join(child)
        self.needs, self.clock = child.needs, child.clock

    def in_background(self, node: Node) -> None:
        child = self.fork()
        with suppress(Jump):
            child.statement(node)
        self.background += (child.needs - self.needs,)

    def _variables(self) -> dict[str, str | None]:
        names = (name for name in self.values if name in self.exported and name not in _OF_THE_SHELL)
        return {name: self.values[name].get("0") for name in names}

    def _add(self, pipeline: list[Command], script: str | None, is_viewer: bool) -> None:
        if self.in_substitution:
            raise UnknownError
        if len(self.found.jobs) == MAX_PROCESSES:
            raise ScriptError(f"the script starts more than {MAX_PROCESSES:,} programs, the limit. Split it.")
        environ = self._variables() | (pipeline[0].environ if len(pipeline) == 1 else {})
        job = Job(
            self.found.line, [pipeline] * bool(pipeline), script, self.prelude, self.cwd, environ, self.python,
            self.needs, self.clock, self.place, is_viewer, self.stops_on_error,
        )  # fmt: skip
        self.found.jobs.append(job)
        if not is_viewer:
            self.needs, self.found.main = frozenset([job]), frozenset()

    def _extends(self, pipeline: list[Command]) -> bool:
        """After `a &&`, a program must not start if that failed, and so it joins that one's process."""
        last = self.found.jobs[-1] if self.found.jobs else None
        if not (last and last.pipelines and self.needs == {last} and len(self.found.jobs) > self.chain_start):
            return False
        if (last.cwd, last.python, last.prelude, last.environ) != (
            self.cwd,
            self.python,
            self.prelude,
            self._variables(),
        ):
            last.is_strict = True
            return False
        last.pipelines += [[Command(["sleep", f"{self.clock - last.clock:g}"], {}, [])]] * (self.clock > last.clock)
        last.pipelines.append(pipeline)
        self.clock = last.clock
        return True

    def skip_fallback(self, node: Node) -> None:
        if not re.match(r"[\s{(]*(true|:|exit|echo|return)", text := bash.source_of(node)):
            self.found.leave_out("it runs only if the program before it fails", f"|| {shown(text)}")

    def count(self) -> int:
        return len(self.found.jobs)

    def follows(self, loop: Node) -> bool:
        """A `while` that counts or reads is followed. One that waits, or repeats for ever, is left to the launch."""
        source, inside = bash.source_of(loop), list(bash.walk(loop))[1:]
        names = [bash.source_of(node).split()[0] for node in inside if node.type == "command"]
        work = [name for name in names if name not in ("sleep", "echo", "true", ":")]
        condition = re.split(r"\bdo\b", source)[0]
        is_endless = re.fullmatch(r"while\s+(true|:|\[ 1 \]|\(\( ?1 ?\)\))[\s;]*", condition)
        counts = re.match(r"\w+\s+(! )?(\[|\(\(|test )", condition) and not re.search(
            r"\s-[efds]\s|\$\(\w|`", condition
        )
        if "has-session" in condition and "sleep" in names and work == ["tmux"]:
            self.found.leave_out(ARRANGES)
        elif {"tmux", "shift", "getopts", "read"} & set(names) or (counts and not is_endless):
            return True
        elif is_endless and len(work) == 1 and not re.search(r"\(\(|&\s|\b(break|exit|while|until|for)\b", source[5:]):
            first, clock = self.count(), self.clock
            self.block(bash.statements(loop.children_by_field_name("body")[0]))
            for job in self.found.jobs[first:]:
                job.restarts = True
            self.clock = clock
        else:
            self.defer(source)
        self.found.reached.setdefault(self.file, set()).update(node.start_point.row + 1 for node in inside)
        return False

    def defer(self, source: str) -> None:
        texts = [bash.source_of(node) for node in bash.walk(bash.parse(source)) if node.type == "command"]
        if any(text.startswith("tmux ") for text in texts):
            raise ScriptError("what this gives tmux is not known before the script runs. Write the values out.")
        self._add([], self.with_definitions(source), shell.is_viewer([it for it in texts if it not in ("true", ":")]))
        self.found.tell("only a shell can follow this, so it is kept whole, and bash runs it at launch.")

    def start(self, pipeline: list[Command]) -> int:
        first, found = pipeline[0], self.found
        if not first.argv:
            return found.leave_out("rlaunch keeps a log of each process", f"> {shown(first.redirects[0][1])}")
        texts = [shown(" ".join([os.path.basename(it.argv[0]), *it.argv[1:]])) for it in pipeline if it.argv]
        name, typed = texts[0].split(" ")[0], " | ".join(texts) if self.place else None
        writes = any(how in (">", ">>") and not LOG.fullmatch(to) for how, to in pipeline[-1].redirects)
        if self.is_condition and not re.match(r"\S+\.sh|(bash|python\S*) (?!-c|--version)", texts[0]):
            self.doubt("false" if name in _FINDS_NOTHING or name == "kill" else "true")
            return int(name in _FINDS_NOTHING or name == "kill")
        if any(map(_STOPS.match, texts)):
            found.main = self.needs if self.background and not self.place else found.main
            return found.leave_out(STOPS, typed)
        if any(map(_DELETES.match, texts)):
            return found.leave_out(DELETES, typed)
        if re.search(r"\$!\d", "".join(texts)):
            return found.leave_out("rlaunch keeps track of the processes", typed)
        if all(map(_PRINTS.fullmatch, texts)) and not writes:
            return found.leave_out(PRINTS)
        if name == "mkdir" and not LATER.search("".join(first.argv)):
            words = re.sub(r"(^|\0)-m\0\d+", "", "\0".join(first.argv[1:])).split("\0")
            found.folders += [os.path.join(self.cwd, word) for word in words if word and not word.startswith("-")]
        elif not self._extends(pipeline):
            is_fed = any("<" in how and source != "/dev/null" for how, source in first.redirects)
            self._add(
                pipeline, None, name in _SERVICES or (not is_fed and shell.is_viewer([texts[0].replace(";", "")]))
            )
        return 0

    def intercept(self, command: Command) -> int | None:
        name, found, words = os.path.basename(command.argv[0]), self.found, command.argv[1:]
        match [name, *words]:
            case ["tmux", *_]:
                caller = self._new_shell(command.environ)
                return int(not all(self._tmux(call, caller) for call in tmux.calls(command.argv)))
            case ["sleep", seconds] if amount := re.fullmatch(r"(\d+\.?\d*|\.\d+)([smh]?)", seconds):
                self.clock += float(amount[1]) * {"m": 60, "h": 3600}.get(amount[2], 1)
                found.sleeps.append((found.line, self.clock))
            case ["sleep", "infinity"] | ["trap", *_]:
                found.leave_out(STOPS)
            case ["wait", *_]:
                chosen = [int(number) - 1 for number in re.findall(r"\$!(\d+)", shown(" ".join(words)))]
                awaited = (jobs for index, jobs in enumerate(self.background) if index in chosen or not chosen)
                self.needs = self.needs.union(*awaited)
            case ["source" | ".", path, *rest]:
                return self._source(path, rest)
            case ["conda" | "mamba" | "micromamba", "activate", *rest]:
                self._activate_conda(name, next((word for word in rest if not word.startswith("-")), "base"))
            case ["conda" | "mamba" | "micromamba", "deactivate"] | ["deactivate"]:
                self.python, self.prelude = None, tuple(line for line in self.prelude if "activate" not in line)
            case ["eval", text] if LATER.match(text) and not re.search(r"\bhook\b", shown(text)):
                self._keep(f"eval {quote(text)}")
            case ["eval", text] if LATER.match(text):
                found.leave_out(SETS_UP_SHELL)
            case ["conda", "init", *_] | ["shopt" | "disown" | "alias" | "unalias" | "exec", *_]:
                found.leave_out(SETS_UP_SHELL)
            case ["cd", path] if LATER.search(path):
                self._keep(f"cd {quote(path)}")
            case ["screen", flags, _, *program] if re.fullmatch("-[mLA]*d[mLA]*S", flags) and program:
                self._new_shell(command.environ).run_text(shlex.join(program))
            case _ if name in _CHANGES_SHELL:
                self._keep(" ".join(map(quote, command.argv)))
            case _:
                return self._inner_shell(command)
        return 0

    def _keep(self, line: str) -> None:
        self.prelude += (line,)
        self.found.tell(f"import cannot tell what `{line}` changes, so bash runs it at launch, before each program.")

    def _activate_conda(self, tool: str, name: str) -> None:
        self.prelude = tuple(line for line in self.prelude if not re.match(r"\w+ activate ", line))
        is_path = "/" in name and not LATER.search(name)
        self.python = (
            os.path.normpath(os.path.join(self.cwd, name)) if is_path else _conda_prefix(name, self.conda_roots)
        )
        if not self.python:
            self.prelude += (f"{tool} activate {quote(name)} || exit",)
            self.found.tell(f"there is no conda environment '{shown(name)}' here now, so bash activates it at launch.")

    def _source(self, name: str, words: list[str]) -> int:
        path = name if LATER.match(name) else os.path.normpath(os.path.join(self.cwd, name))
        root, file = os.path.dirname(os.path.dirname(path)), os.path.basename(path)
        near = [Path.cwd(), *(Path(source).absolute().parent.parent for source in self.found.sources)]
        is_own = os.path.isfile(path) and any(Path(path).is_relative_to(folder) for folder in near)
        if re.search(r"/etc/profile\.d/(conda|mamba)\.sh$", path):
            self.conda_roots += (os.path.dirname(root),)
            self.found.leave_out(SETS_UP_SHELL)
        elif re.fullmatch(r"\.(bashrc|zshrc|bash_profile|profile)", file):
            self.found.leave_out("a run gets the variables of the shell that starts it", f"source {name}")
        elif file == "activate" and (words or os.path.isdir(f"{root}/conda-meta")):
            self.conda_roots += (root,)
            self._activate_conda("conda", words[0] if words else root)
        elif path == f"{root}/bin/activate" and shell.is_stock_venv(root):
            self.python = root
        elif path == f"{root}/bin/activate" and not (os.path.exists(path) or LATER.search(path)):
            self.python = root
            self.found.tell(f"there is no venv at {root} now. Make it before the run starts.")
        elif is_own and not re.search(r"activate$|setup\.(ba|z)sh$|\.env\b|secret", file):
            return self.follow(path, name, words or None)
        else:
            line = " ".join(map(quote, ["source", path, *words]))
            self._keep(f"set -a; {line}; set +a" if self.exports_all else line)
        return 0

    def follow(self, path: str, name: str, arguments: list[str] | None) -> int:
        """Go through a file in this shell. `name` is how the script spells it."""
        label = os.path.relpath(path) if Path(path).is_relative_to(os.getcwd()) else path
        before = self.arguments, self.values.get("BASH_SOURCE", {})
        self.found.sources[label] = source = read_source(path)
        self.values["BASH_SOURCE"] = {"0": name}
        self.arguments = self.arguments if arguments is None else [self.arguments[0], *arguments]
        try:
            return self.run_file(source, label)
        except Jump as jump:
            if jump.kind != "return":
                raise
            return jump.number
        finally:
            self.arguments, self.values["BASH_SOURCE"] = before

    def _new_shell(self, environ: dict[str, str]) -> Self:
        """A program's shell: it has only what was exported."""
        child = self.fork()
        child.values = {name: value for name, value in self.values.items() if name in self.exported}
        child.values |= {name: {"0": value} for name, value in environ.items()}
        child.exported |= environ.keys()
        child.functions, child.hidden, child.background, child.arguments = {}, [], (), ["bash"]
        child.is_condition = child.exports_all = child.stops_on_error = False
        return child

    def _inner_shell(self, command: Command) -> int | None:
        """`bash -c` is followed, and so is another script that drives tmux. Any other script is a program."""
        words, flags = list(command.argv), list[str]()
        if is_shell := re.fullmatch(r"(\S*/)?(ba|z|da)?sh", words[0]):
            while words and (not flags or words[0].startswith("-")):
                flags.append(words.pop(0))
        if not words:
            return None if command.redirects or self.input is not None else self.found.leave_out(SETS_UP_SHELL)
        path, is_text = os.path.join(self.cwd, words[0]), any(re.fullmatch(r"-\w*c\w*", flag) for flag in flags)
        is_script = (is_shell or words[0].endswith(".sh")) and os.path.isfile(path)
        drives_tmux = is_script and re.search(r"(?m)^[^#\n]*\btmux\s+(new|split|send)", read_source(path))
        if not (is_text or drives_tmux):
            return None
        child = self._new_shell(command.environ)
        child.arguments = (words[1:] or ["bash"]) if is_text else words[:1]
        try:
            child.run_text(words[0]) if is_text else child.follow(os.path.normpath(path), words[0], words[1:])
        except Jump as jump:
            child.status = jump.number
        self.join(child)
        self.background += child.background
        return self.status

    def _open(self, place: tmux.Place, call: tmux.Call, caller: Self) -> None:
        """A pane has the variables of the shell that started tmux, and only the PATH and folder of its caller."""
        self.server.shell = self.server.shell or caller
        place.pane.shell = child = self.server.shell._new_shell(place.session.environ | call.environ)
        child.values |= {name: value for name, value in caller.values.items() if name == "PATH"}
        child.python, child.prelude, child.conda_roots = caller.python, caller.prelude, caller.conda_roots
        child.cwd = os.path.normpath(os.path.join(self.cwd, call.get("c").replace("#{pane_current_path}", "")))
        child.place, child.output, child.input, child.in_substitution = place, None, None, False
        child.needs, child.clock, given = self.needs, self.clock, child._variables()
        for name, value in caller._variables().items():
            if given.get(name) != value and name not in call.environ and name not in place.session.environ:
                self.found.notes.append(f"${name} is exported after tmux has started, so as in tmux no pane gets it.")
        if "P" in call.flags:
            self.print(self.server.formatted(call.get("F") or "#S:#I.#P", place) + "\n")
        if call.words:
            self._type(place.pane, (call.words[0] if len(call.words) == 1 else shlex.join(call.words)) + "\n")

    def _type(self, pane: tmux.Pane, text: str) -> None:
        child: Launcher = pane.shell
        child.needs, child.clock = child.needs | self.needs, max(child.clock, self.clock)
        *lines, rest = text.split("\n")
        for line in lines:
            self._enter(pane, pane.typed + line)
        pane.typed += rest

    def _enter(self, pane: tmux.Pane, entered: str) -> None:
        """A line runs at its Enter, unless it leaves a quote or a loop open."""
        pane.typed = ""
        last = next((job for job in reversed(self.found.jobs) if job.place and job.place.pane is pane), None)
        if last and entered and last.argv and shell.opens_prompt(shown(" ".join(last.argv))):
            last.typed_in, last.is_viewer = [*last.typed_in, shown(entered)], False
            self.found.tell(f"`{shown(entered)}` is typed at a program's prompt, and becomes its standard input.")
        elif entered.endswith("\\") or bash.first_error(bash.parse(entered)):
            pane.typed = entered + "\n"
        else:
            with suppress(Jump):
                pane.shell.run_text(entered)

    def _target(self, call: tmux.Call, caller: Self) -> tmux.Place:
        """A script may count on panes that were open before it."""
        target, strangers = call.get("t"), self.found.strangers
        if not (place := self.server.find(target) or strangers.get(target)):
            self.found.tell(
                f"the script never opens the pane '{target}', which is taken as a new shell in this folder."
            )
            place = strangers[target] = self.server.new_session(target.partition(":")[0], None)
            self._open(place, tmux.Call("", {}, []), caller)
        return place

    def _tmux(self, call: tmux.Call, caller: Self) -> bool:
        """Whether the command succeeds."""
        found, server = self.found, self.server
        if call.name in ("new-session", "new-window"):
            if place := server.create(call):
                self._open(place, call, caller)
            else:
                found.leave_out(ARRANGES if "A" in call.flags else "tmux refuses a second session of the same name")
            return bool(place) or "A" in call.flags
        if call.name in ("split-window", "respawn-pane", "respawn-window"):
            place = self._target(call, caller)
            self._open(server.split(place, call) if call.name == "split-window" else place, call, caller)
        elif call.name == "send-keys":
            place, (text, other_keys) = self._target(call, caller), call.typed()
            if other_keys:
                found.leave_out("a profile presses no keys", other_keys)
            for pane in place.window.panes if place.window.is_synchronized else [place.pane]:
                if pane.shell is None:
                    self._open(place._replace(pane=pane), tmux.Call("", {}, []), caller)
                self._type(pane, text)
        elif call.name == "set-environment" and len(call.words) == 2:
            if "g" in call.flags:
                server.shell = (server.shell or caller)._new_shell({call.words[0]: call.words[1]})
            elif place := server.find(call.get("t")):
                place.session.environ[call.words[0]] = call.words[1]
        else:
            if call.name.startswith("kill"):
                found.leave_out(STOPS, f"tmux {call.name}" if self.place else None)
                found.main = self.needs if server.sessions and not self.place else found.main
            elif not call.name.startswith(("has", "list", "display")):
                found.leave_out("import does not follow it" if call.name in _RUNS_MORE else ARRANGES)
            answer = server.answer(call)
            if answer:
                self.print(answer)
            return answer is not None
        return True


class Setting(NamedTuple):
    """What a script takes for granted of the user's tmux."""

    first_window: int = 0
    first_pane: int = 0
    is_inside: bool = False


def find_jobs(path: Path, arguments: list[str], setting: Setting, found: Findings) -> Findings:
    server = tmux.Server(setting.first_window, setting.first_pane)
    script = Launcher(os.getcwd(), arguments=[str(path)], exported=set(os.environ), found=found, server=server)
    if setting.is_inside:
        server.shell = script.fork()
        script.values["TMUX"] = {"0": "inside"}
        server.new_session("0", None)
    try:
        with suppress(Jump):
            script.follow(os.path.abspath(path), str(path), arguments)
    except RecursionError:
        raise ScriptError(f"{found.line}: this nests too deeply to follow. Does a function call itself?") from None
    except (ScriptError, ValueError) as error:
        raise ScriptError(f"{found.line}: {error}") from None
    for pane in (place.pane for place in server.places() if place.pane.typed.strip()):
        why = "it is not a whole command" if "\n" in pane.typed else "the script types it and never presses Enter"
        found.notes.append(f"`{shown(pane.typed.strip())}` is left out: {why}.")
    return found
