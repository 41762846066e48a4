"""Generated files, run by real tmuxp or honcho and by rlaunch. Each program must get the same from both.

Set IMPORT_SEEDS to try more files.
"""

import os
import random
import shutil
import subprocess
import sys

import pytest
import yaml
from harness import eventually

SEEDS = range(int(os.environ.get("IMPORT_SEEDS", 2)))
PROBE = """#!/bin/sh
printf '%s\\0' "$(pwd -P)" "${A-unset}" "${B-unset}" "${DATA_PATH-unset}" "${PORT-unset}" "${CALLER-unset}" \\
    "${HONCHO_PROCESS_NAME-unset}" "$@" > "$OUT/.$1" && mv "$OUT/.$1" "$OUT/$1"
"""
PLAIN = [
    "--lr=1e-4",
    "010",
    "no",
    "'a b'",
    '"c  d"',
    "''",
    "a=b",
    "é",
    "'{seed}'",
    "x:y,z",
    "'#1'",
    "'it'\"'\"'s'",
    "%d",
]
FOR_A_SHELL = [
    "~", "~/d", "--data=~/d", "{1..3}", "{a,b}", "out-{index}", "*.txt", "'*.txt'", "$A", '"$B"', "${A:-none}",
    "$CALLER/x", "$MISSING", "$PORT", "$(echo a b)", "`echo c`", "a\\ b", "a#b", "$((1 + 2))", "2>&1", "</dev/null",
]  # fmt: skip
VALUES = ["1", "010", "a b", "~/d", "./rel", "$CALLER:/more", "${CALLER}x", "{seed}", "", "it's"]
PREFIXES = ["A=1", "A=", "B='x y'", "A=~/d", "A=$CALLER B=2", "env A=3", "nohup"]
STEPS = ["cd sub", "cd ..", "cd ~", "cd missing", "export A=2", "export B='p q' A=010", "A=local", "unset B", "false"]
STEPS += [". ~/vars.sh", "export A=$B", "export B=~/e"]


class Generator:
    def __init__(self, seed):
        self.random, self.count = random.Random(seed), 0
        self.pick = self.random.choice

    def maybe(self, chance=0.35):
        return self.random.random() < chance

    def probe(self):
        self.count += 1
        words = self.random.choices(self.pick([PLAIN, PLAIN + FOR_A_SHELL]), k=self.random.randrange(4))
        return " ".join([*[self.pick(PREFIXES)] * self.maybe(), "probe", str(self.count), *words])

    def line(self):
        """Its last probe always runs."""
        if self.maybe(0.55):
            return self.probe()
        forms = ["{step}; {0}", "export A=4 && {0}", "{0} | cat", "{0} # note", "({0})", "false || {0}", "{0} & wait"]
        return self.pick(forms).format(self.probe(), step=self.pick(STEPS))

    def level(self, folders):
        level = {"start_directory": self.pick(folders)} if self.maybe(0.5) else {}
        if self.maybe():
            names = self.random.sample(["A", "B", "DATA_PATH"], 2)
            level["environment"] = {name: self.pick(VALUES) for name in names}
        if self.maybe(0.2):
            level["shell_command_before"] = self.pick([self.pick(STEPS), [self.pick(STEPS), self.pick(STEPS)]])
        return level

    def pane(self, folders):
        lines = [self.pick(STEPS) if self.maybe(0.6) else self.line() for _ in range(self.pick([0, 0, 1, 2]))]
        lines.append(self.line())
        if self.maybe():
            return lines[0] if len(lines) == 1 else lines
        typed_only = [{"cmd": "probe never", "enter": False}] * self.maybe(0.2)
        return self.level(folders) | {"shell_command": [{"cmd": x} if self.maybe() else x for x in lines] + typed_only}

    def workspace(self):
        session, windows = self.level(["./", "./sub", "~/sub", "sub", "$HOME", ".."]), []
        for _ in range(6):
            # tmuxp itself fails on a folder that begins with a dot, unless the level above has one.
            window = self.level(["sub", "~", "$HOME/sub", *["./sub", ".."] * ("start_directory" in session)])
            folders = ["sub", "~/sub", *["./sub", ".."] * ("start_directory" in window)]
            windows.append(
                window | {"layout": "tiled", "panes": [self.pane(folders) for _ in range(self.pick([1, 3]))]}
            )
        return {"session_name": "s", **session, "windows": windows}


@pytest.fixture
def lab(cli, tmp_path):
    cli.write("bin/probe", PROBE).chmod(0o755)
    for name in ("a.txt", "b.txt", "sub/sub/sub/c.txt", "conf/sub/sub/sub/d.txt", "me/sub/sub/sub/e.txt"):
        cli.write(name, "")
    cli.write("me/vars.sh", "export A=sourced\n")
    cli.env = {name: value for name, value in cli.env.items() if name not in ("A", "B", "PORT", "PWD")}
    cli.env |= {"PATH": f"{cli.folder}/bin:{cli.env['PATH']}", "HOME": str(cli.folder / "me"), "CALLER": "callers"}
    cli.env["OUT"] = str(tmp_path / "out")
    (tmp_path / "out").mkdir()
    return cli


def collect(lab, count):
    out = lab.folder.parent / "out"
    eventually(lambda: all((out / str(number + 1)).exists() for number in range(count)))
    seen = {path.name: path.read_text().split("\0") for path in out.iterdir()}
    shutil.rmtree(out)
    out.mkdir()
    return seen


def import_with_folders(lab, file):
    lab.run("import", file, "-o", "profile.yaml")
    for process in yaml.safe_load(lab.read("profile.yaml"))["processes"].values():
        (lab.folder / process.get("cwd", ".")).mkdir(parents=True, exist_ok=True)


def under_rlaunch(lab, count):
    lab.run("up", "profile.yaml", "--mode", "child", code=None)
    return collect(lab, count)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_workspace_does_what_tmuxp_does(lab, seed):
    generator, socket = Generator(seed), os.path.join(lab.env["TMUX_TMPDIR"], "tmuxp")
    file = lab.write("conf/s.yaml", yaml.safe_dump(generator.workspace(), sort_keys=False))
    import_with_folders(lab, file)
    config = lab.write("tmux.conf", "set -g default-command 'exec bash --norc'\nset -g default-shell /bin/sh\n")
    load = [sys.executable, "-c", "from tmuxp.cli import cli; cli()", "load", "-d", "-S", socket, "-f", config, file]
    try:
        subprocess.run(load, env=lab.env, cwd=lab.folder, stdin=subprocess.DEVNULL, check=True)
        expected = collect(lab, generator.count)
    finally:
        subprocess.run(["tmux", "-S", socket, "kill-server"])
    assert under_rlaunch(lab, generator.count) == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_a_procfile_does_what_honcho_does(lab, seed):
    generator = Generator(seed)
    lines = [f"job_{index}:{generator.pick(['', ' ', '  '])}{generator.line()}" for index in range(12)]
    lines[3:3] = ["# a comment", "", "  indented: probe never"]
    variables = [
        "A=1",
        "A='a b'",
        'B="x\\ny"',
        "B=a b",
        "export A=2",
        "PORT=7000",
        "B=$CALLER",
        "A={seed} # c",
        "B=",
        "A=~",
    ]
    file = lab.write("conf/Procfile", "\n".join(lines))
    lab.write("conf/.env", "\n".join(generator.random.sample(variables, 3)))
    lab.env |= {"PORT": "6100"} if generator.maybe() else {}
    import_with_folders(lab, file)
    # honcho stops them all when one exits, so under it each probe stays until all have reported.
    lab.write("bin/probe", f'{PROBE}until [ "$(ls "$OUT" | wc -l)" = {generator.count} ]; do sleep 0.5; done\n')
    start = [sys.executable, "-m", "honcho", "start"]
    subprocess.run(start, env=lab.env, cwd=file.parent, stdin=subprocess.DEVNULL, capture_output=True, timeout=100)
    expected = collect(lab, generator.count)
    assert under_rlaunch(lab, generator.count) == expected
