"""Throw-away machines: each is a real sshd on loopback, with its own key and home, behind a link that can be cut.

ssh finds ~/.ssh through the password file, not HOME. So the commands under test get an `ssh` on their PATH that adds
`-F` with a configuration of our own, in which no other name leads anywhere.
"""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from harness import RLAUNCH, Cli, eventually

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
SERVER = """\
ListenAddress 127.0.0.1:{port}
HostKey {folder}/key
AuthorizedKeysFile {user_key}.pub
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
PermitUserRC no
PrintMotd no
PrintLastLog no
LoginGraceTime 0
MaxStartups 100
SetEnv HOME={folder}/user
ForceCommand {folder}/login
"""
# Like a lab machine's shell, it prints a greeting and has activated no environment.
LOGIN = """\
#!/bin/sh
export PATH=/usr/bin:/bin TMUX_TMPDIR={sockets} STARTED_BY_TEST={mark} OMP_NUM_THREADS=1
cd && printf 'Welcome to {name}' && exec sh -c "$SSH_ORIGINAL_COMMAND"
"""
CLIENT = """\
Host {name}
    HostName 127.0.0.1
    Port {port}
    HostKeyAlias {name}
    ProxyCommand none
"""
EVERY_CLIENT = """\
Host *
    ProxyCommand false
    User {user}
    IdentityFile {folder}/key
    IdentitiesOnly yes
    IdentityAgent none
    UserKnownHostsFile {folder}/known_hosts
    GlobalKnownHostsFile /dev/null
    UpdateHostKeys no
    KexAlgorithms curve25519-sha256
    ConnectTimeout {patience}
"""


def why_no_sshd():
    missing = [name for name in ("ssh", "ssh-keygen", "rsync") if not shutil.which(name)] + ["sshd"] * (not SSHD)
    return f"needs {', '.join(missing)} (.ci/run installs them)" if missing else None


def make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "test", "-f", path], check=True)
    return Path(f"{path}.pub").read_text()


class Link:
    """Carries connections to a port. While it is cut nothing arrives, and what was under way arrives afterwards."""

    def __init__(self, target):
        self._target, self._is_up, self._sockets = target, threading.Event(), []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.cut_at = None  # a condition, asked before anything is passed to the client
        self.mend()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", self._target))
                self._sockets += [near, far]
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for ends in ((near, far, False), (far, near, True)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target, is_answer):
        with suppress(OSError):
            while data := source.recv(65536):
                if is_answer and (condition := self.cut_at) and condition():
                    self.cut_at = None
                    self.cut()
                self._is_up.wait()
                target.sendall(data)
        self._is_up.wait()
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    @property
    def is_cut(self):
        return not self._is_up.is_set()

    def cut(self):
        self._is_up.clear()

    def mend(self):
        self._is_up.set()

    def reset(self):
        """End every connection, as a restarted router does."""
        while self._sockets:
            with self._sockets.pop() as end, suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.mend()
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self.reset()


class SshHost:
    """`cli` gives commands as someone who has logged in there."""

    def __init__(self, name, folder, user_key):
        self.name, self.folder, self.user_home = name, folder, folder / "user"
        (sockets := folder / "tmux").mkdir(parents=True)
        self.cli = Cli(folder, str(sockets))
        self.cli.home = self.user_home / ".local/share/rlaunch"
        self.cli.env["RLAUNCH_HOME"] = str(self.cli.home)
        self.program = self._write("user/.local/bin/rlaunch", f'#!/bin/sh\nexec {shlex.join(RLAUNCH)} "$@"\n')
        self._write("login", LOGIN.format(name=name, sockets=sockets, mark=self.cli.env["STARTED_BY_TEST"]))
        self.public_key = make_key(folder / "key")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        settings = self._write("sshd_config", SERVER.format(port=port, folder=folder, user_key=user_key))
        log = self._write("sshd.log", "")
        self._server = subprocess.Popen([SSHD, "-D", "-f", settings, "-E", log])
        eventually(lambda: "Server listening" in log.read_text() or self._server.poll() is not None)
        assert self._server.poll() is None, log.read_text()
        self.link = Link(port)

    def _write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o700)
        return path

    def close(self):
        """Returns the commands of the processes that were left behind."""
        self.link.close()
        self._server.terminate()
        self._server.wait()
        if any(self.cli.home.glob("runs/*")):
            self.cli.run("down", "--all", code=None)
        left = self.cli.leftovers(30)
        for process in left:
            process.kill()
        return [" ".join(process.info["cmdline"]) for process in left]


class Lab:
    """The hosts that `cli` can reach."""

    def __init__(self, cli, folder):
        self.folder, self.hosts = folder, {}
        make_key(folder / "key")
        (ssh := folder / "bin" / "ssh").parent.mkdir()
        ssh.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/config "$@"\n')
        ssh.chmod(0o700)
        cli.env |= {"PATH": f"{ssh.parent}:{cli.env['PATH']}", "XDG_RUNTIME_DIR": str(folder)}

    def __getitem__(self, name):
        return self.hosts[name]

    def add(self, name):
        self.hosts[name] = SshHost(name, self.folder / name, self.folder / "key")
        with (self.folder / "known_hosts").open("a") as known:
            known.write(f"{name} {self.hosts[name].public_key}")
        self.configure()

    def configure(self, patience=60):
        """A loaded machine needs patience. A test that waits for a silent host lowers it meanwhile."""
        own = [CLIENT.format(name=name, port=host.link.port) for name, host in self.hosts.items()]
        common = EVERY_CLIENT.format(user=getpass.getuser(), folder=self.folder, patience=patience)
        (draft := self.folder / "config.draft").write_text("".join([*own, common]))
        draft.replace(self.folder / "config")


@contextmanager
def lab_of(cli, *names):
    if os.geteuid() == 0:  # as root, sshd wants the empty folder that its service would make
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
    lab = Lab(cli, Path(tempfile.mkdtemp(prefix="rl-")))  # short, since a socket's path is limited
    try:
        for name in names:
            lab.add(name)
        yield lab
    finally:
        for record in cli.home.glob("hosts/*/host.json"):
            record.unlink()  # so that no later command asks a host that has gone
        left = [command for host in lab.hosts.values() for command in host.close()]
        shutil.rmtree(lab.folder)
    assert left == []


@pytest.fixture
def lab(cli):
    if reason := why_no_sshd():
        pytest.skip(reason)
    with lab_of(cli, "lab1", "lab2") as lab:
        yield lab
