"""Drives the real `rlaunch` command as a user would."""

import json
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import yaml

from rlaunch.runs.rundir import RunDir

TESTS = Path(__file__).parent
REPOSITORY = TESTS.parent
RLAUNCH = [sys.executable, "-P", "-m", "rlaunch"]
SLEEP = ["sleep", "600"]
# A built-in run that starts fast and goes on until it is stopped.
LEAN = ["--set", "tensorboard=false", "--set", "htop=false"]
ENDLESS = ["cartpole-a3c", *LEAN, "--set", "target_return=null", "--steps", "1e9"]
_NOT_INHERITED = ("TMUX", "VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "NO_COLOR")


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not so within {seconds} s: {condition}"
        time.sleep(0.1)
    return result


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def python(code, *arguments):
    return ["python", "-c", code, *arguments]


class Cli:
    def __init__(self, folder, sockets):
        self.folder, self.home = folder / "work", folder / "home"
        self.folder.mkdir()
        self._mark = uuid.uuid4().hex
        self.env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        self.env |= {"RLAUNCH_HOME": str(self.home), "TMUX_TMPDIR": sockets, "STARTED_BY_TEST": self._mark}
        self.env |= {"TERM": "xterm-256color", "LANG": "C.UTF-8"}
        self._started = []
        self.prefix = []  # a command that runs rlaunch somewhere else

    def _environ(self, changes):
        return {name: value for name, value in (self.env | (changes or {})).items() if value is not None}

    def run(self, *arguments, code=0, env=None, cwd=None, stdin=""):
        done = subprocess.run(
            [*self.prefix, *RLAUNCH, *map(str, arguments)],
            env=self._environ(env),
            cwd=cwd or self.folder,
            input=stdin,
            capture_output=True,
            text=True,
        )
        done.text = done.stdout + done.stderr
        assert code is None or done.returncode == code, done.text
        return done

    def refused(self, *arguments, code=2, **options):
        done = self.run(*arguments, code=code, **options)
        assert "Traceback" not in done.text
        return done.stderr

    def json(self, *arguments, **options):
        return json.loads(self.run(arguments[0], "--json", *arguments[1:], **options).stdout)

    def spawn(self, *arguments, env=None, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
        command = [*RLAUNCH, *map(str, arguments)]
        self._started.append(subprocess.Popen(command, env=self._environ(env), cwd=self.folder, **options))
        return self._started[-1]

    def up(self, *arguments, mode="nohup", name="run", env=None):
        """Start a run in any mode, and return its status once it works."""
        command = ("up", *arguments, "--mode", mode, "--name", name)
        if mode != "child":
            return self.json(*command, env=env)
        self.foreground = self.spawn(*command, env=env)
        eventually(self.dir(name).manifest_file.path.exists)
        return self.until(lambda status: status["state"] != "starting", name)

    def dir(self, name="run"):
        return RunDir(self.home / "runs" / name)

    def status(self, name="run"):
        """What `status --json` prints, without the cost of starting a command."""
        import msgspec

        from rlaunch.runs.status import read_status

        status = msgspec.to_builtins(read_status(self.dir(name)))
        return status | {"by_name": {process["name"]: process for process in status["processes"]}}

    def until(self, condition, name="run", seconds=60):
        return eventually(lambda: condition(status := self.status(name)) and status, seconds)

    def process(self, process, name="run"):
        return self.status(name)["by_name"][process]

    def kill(self, process, number=signal.SIGKILL, name="run"):
        pid = self.process(process, name)["pid"]
        os.kill(pid, number)
        return pid

    def until_restarted(self, process, old_pid, name="run"):
        def is_back(status):
            now = status["by_name"][process]
            return now["state"] == "running" and now["pid"] not in (None, old_pid)

        return self.until(is_back, name)

    def until_advanced(self, name="run"):
        step = self.status(name)["step"]
        return self.until(lambda status: status["step"] > step, name)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def profile(self, file="own.yaml", settings=None, **processes):
        """A profile of own scripts. A process is its settings, or just its command."""
        processes = {k: v if isinstance(v, dict) else {"command": v} for k, v in processes.items()}
        return self.write(file, yaml.safe_dump({**(settings or {}), "processes": processes}, sort_keys=False))

    def read(self, name):
        """A file that a process writes, once it has."""
        path = self.folder / name
        return eventually(lambda: path.exists() and path.read_text())

    def leftovers(self, seconds=5):
        """Every live process that descends from this test's commands."""
        deadline = time.monotonic() + seconds
        while True:
            for started in self._started:
                started.poll()
            found = [
                process
                for process in psutil.process_iter(["environ", "cmdline"])
                if (process.info["environ"] or {}).get("STARTED_BY_TEST") == self._mark
            ]
            if not found or time.monotonic() > deadline:
                return found
            time.sleep(0.1)


class Pane:
    def __init__(self, cli, argv, size=(80, 24), env=None):
        self._env = cli._environ(env)
        self.socket = str(Path(cli.env["TMUX_TMPDIR"]) / uuid.uuid4().hex[:8])
        # tmux 3.3 sometimes never collects a pane's exit status, so a shell writes it down.
        self._status = Path(f"{self.socket}.status")
        argv = ["sh", "-c", 'trap : INT; "$@"; echo $? > "$0"', self._status, "env", *argv]
        self.tmux(
            "-f", os.devnull, "set", "-g", "remain-on-exit", "on", ";", "set", "-g", "status", "off", ";",
            "set", "-gq", "remain-on-exit-format", "", ";",  # "Pane is dead" would push the first line off the screen
            "new-session", "-d", "-x", size[0], "-y", size[1], "-c", cli.folder, *argv,
        )  # fmt: skip

    def tmux(self, *arguments):
        command = ["tmux", "-u", "-S", self.socket, *map(str, arguments)]
        return subprocess.run(command, env=self._env, capture_output=True, text=True).stdout

    def screen(self, *options):
        return self.tmux("capture-pane", "-p", *options)

    def shows(self, *texts):
        try:
            return eventually(lambda: all(text in (self._note()) for text in texts) and self._last)
        except AssertionError:
            raise AssertionError(f"{texts} never showed:\n{self._last}") from None

    def _note(self):
        self._last = self.screen()
        return self._last

    def type(self, *keys):
        self.tmux("send-keys", *keys)

    def exit_status(self):
        return int(eventually(lambda: self._status.exists() and self._status.read_text()))

    def close(self):
        self.tmux("kill-server")
