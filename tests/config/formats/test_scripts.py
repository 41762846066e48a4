"""Importing shell scripts: what the profile says, what is named as left out, and that it does what tmux does."""

import json
import os
import random
import shutil
import subprocess
import venv
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from harness import REPOSITORY, eventually

from rlaunch.common.errors import UserError
from rlaunch.config.formats.importing import convert
from rlaunch.config.formats.script.findings import Findings
from rlaunch.config.formats.script.launcher import MAX_STEPS, Setting, find_jobs
from rlaunch.config.formats.script.words import ScriptError


@pytest.fixture
def imported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "me"))

    def read(script, *arguments):
        Path("launch.sh").write_bytes(script if isinstance(script, bytes) else script.encode())
        text, differences = convert(Path("launch.sh"), arguments)
        return yaml.safe_load(text), "\n".join(differences)

    return read


def commands(profile):
    return {name: process["command"] for name, process in profile["processes"].items()}


LEARNER_AND_ACTORS = """#!/bin/bash
ACTORS=${1:-2}
LR=3e-4
SEED=7
pkill -f learner.py
rm -rf results
tmux kill-server
mkdir -p results
tmux new-session -d -s rl -n learner
tmux send-keys -t rl:learner "conda activate rl" C-m "cd src && python learner.py --lr $LR --actors $ACTORS" C-m
sleep 5
for ((i = 0; i < ACTORS; i++)); do
  tmux new-window -t rl -n actor$i
  tmux send-keys "export CUDA_VISIBLE_DEVICES=$((i % 2))" Enter
  tmux send-keys "python actor.py --id $i --seed $SEED > actor$i.log 2>&1" Enter
done
if [ -n "$2" ]; then
  tmux new-window -t rl htop
fi
echo started
tmux attach -t rl
"""


def test_a_script_becomes_the_profile_that_one_would_write(imported, tmp_path):
    (tmp_path / "me/miniconda3/envs/rl/bin").mkdir(parents=True)
    (tmp_path / "me/miniconda3/envs/rl/bin/python").touch()
    assert imported(LEARNER_AND_ACTORS, "3")[0]["vars"] == {"lr": "3e-4", "gpu-0": "0", "gpu-1": "1", "gpu-2": "0"}
    profile, said = imported(LEARNER_AND_ACTORS.replace("$((i % 2))", "$i"), "3")
    assert (profile["workers"], profile["seed"], profile["vars"]) == (3, 7, {"lr": "3e-4"})
    assert profile["processes"] == {
        "folders": {"command": "mkdir -p results", "ready": {"exit": True}},
        "learner": {
            "command": "python learner.py --lr {vars.lr} --actors {workers}",
            "cwd": "src",
            "python": "./me/miniconda3/envs/rl",
            "after": ["folders"],
            "ready": {"command": "sleep 5"},
            "independent": True,
        },
        "actor": {
            "command": "python actor.py --id {index} --seed {seed}",
            "environ": {"CUDA_VISIBLE_DEVICES": "{index}"},
            "count": "{workers}",
            "after": ["learner"],
            "independent": True,
        },
    }
    for line in ("5: `pkill -f learner.py` is left", "6: `rm -rf results` is left", "7: `tmux kill-server` is left"):
        assert f"launch.sh:{line}" in said
    assert "launch.sh:15: its output goes to `rlaunch logs`" in said
    for why, number in (("would not run this time", 18), ("only print", 20), ("windows", 21)):
        assert f"{why}, and are left out: {number}." in said
    as_windows_saves_it = b"\xef\xbb\xbf" + LEARNER_AND_ACTORS.replace("\n", "\r\n").encode()
    assert imported(as_windows_saves_it, "4") == imported(LEARNER_AND_ACTORS, "4")


def test_importing_runs_nothing_and_changes_no_file(cli):
    for name in ("tmux", "python", "rm", "pkill", "bash", "sh", "date", "mkdir", "nvidia-smi", "conda", "tee"):
        cli.write(f"bin/{name}", f"#!/bin/sh\necho {name} >> {cli.folder}/ran\n").chmod(0o755)
    cli.write("helpers.sh", "rm kept\nGPUS=$(nvidia-smi -L | wc -l)")
    cli.write("kept", "kept")
    script = 'source helpers.sh\necho x > kept\n: > kept\ncat <(pkill x) | tee kept\neval "$(conda shell.bash hook)"\n'
    cli.write("launch.sh", script + LEARNER_AND_ACTORS + "python eval.py `date +%F` $GPUS &\n")
    before = {path: path.read_bytes() for path in cli.folder.rglob("*") if path.is_file()}
    done = cli.run("import", "launch.sh", "--", "3", env={"PATH": str(cli.folder / "bin")})
    assert "python eval.py '{run_name}' \"$(nvidia-smi -L | wc -l)\"" in done.stdout.replace("''", "'")
    assert {path: path.read_bytes() for path in cli.folder.rglob("*") if path.is_file()} == before
    assert not (cli.folder / "results").exists()


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("python prepare.py\npython a.py &\npython b.py &\nwait\npython report.py", {
            "prepare": {"ready": {"exit": True}}, "b": {"after": ["prepare"]}, "report": {"after": ["a", "b"]},
        }),
        ("python actor.py & A=$!\npython learner.py & L=$!\nwait $L\nkill $A", {"learner": {"main": True}}),
        ("set -e\npython prepare.py\npython train.py", {"prepare": {"independent": None}}),
        ("(sleep 3; python client.py) &\npython server.py &", {
            "client": {"after": ["server"]}, "server": {"ready": {"command": "sleep 3"}},
        }),
        ("python server.py &\nsleep 2m\npython client.py", {
            "client": {"command": ["sh", "-c", 'sleep 120 && exec "$@"', "sh", "python", "client.py"]},
        }),
        ("while true; do python actor.py; sleep 1; done &", {"actor": {"restart": "always"}}),
        ("P=80\nuntil nc -z localhost $P; do sleep 1; done\npython a.py", {
            "wait": {"command": ["bash", "-c", "P={vars.p}; until nc -z localhost $P; do sleep 1; done"]},
            "a": {"after": ["wait"]},
        }),
        ("python train.py && python eval.py > score.json", {
            "train": {"command": ["bash", "-c", "python train.py && python eval.py > score.json"]},
        }),
        ("nohup python a.py > a.log 2>&1 &\ntail -f a.log", {
            "a": {"command": ["bash", "-c", "exec python a.py > a.log 2>&1"]}, "tail": {"optional": True},
        }),
        ("for game in Pong Qbert; do nohup python dqn.py --env=$game | tee $game.txt & done", {
            "dqn": {"command": "python dqn.py --env={vars.env-{index}}", "count": 2},
        }),
        ("python t.py --job_name ps &\npython t.py --job_name worker 0 &\npython t.py --job_name worker 1 &", {
            "ps": {"count": None}, "worker": {"command": "python t.py --job_name worker {index}", "count": 2},
        }),
        ("tmux new -d -s s\ntmux splitw\ntmux send -t s:1.1 'cd a' C-m\ntmux send -t s:1.1 first C-m", {
            "first": {"cwd": "a"},
        }),
        ('[ -z "$TMUX" ] && exit 1\ntmux new-window -n job "train \'{seed}\'; read"', {
            "job": {"command": "train {vars.brace}seed}"},
        }),
        ("tmux new -d -n far\ntmux send 'ssh node2' Enter 'python actor.py' Enter", {
            "far": {"command": ["bash", "-c", "exec ssh node2 <<'END_OF_INPUT'\npython actor.py\nEND_OF_INPUT"]},
        }),
        ("python - <<EOF\nprint(1)\nEOF\ntrain", {"python": {"optional": None}, "train": {"after": ["python"]}}),
        ("tmux new -d\ntmux send 'module load cuda' Enter 'train *.yaml' Enter", {
            "train": {"command": ["bash", "-c", "module load cuda\nexec train *.yaml"]},
        }),
    ],
)  # fmt: skip
def test_order_replicas_and_what_needs_a_shell(imported, script, expected):
    processes = imported(script)[0]["processes"]
    assert {name: {key: processes[name].get(key) for key in keys} for name, keys in expected.items()} == expected


def test_the_callers_secrets_and_search_paths_are_read_at_launch(imported, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    monkeypatch.setenv("PYTHONPATH", "/mine")
    profile, said = imported("export KEY=$HF_TOKEN PYTHONPATH=src:$PYTHONPATH\nserve --token $HF_TOKEN ${HF_TOKEN:0:3}")
    assert "hun" not in f"{profile}{said}" and '--token "${HF_TOKEN}"' in commands(profile)["serve"][2]
    assert profile["processes"]["serve"]["environ"] == {"KEY": ["${HF_TOKEN}"], "PYTHONPATH": ["src", "${PYTHONPATH}"]}


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ('[ $# = 1 ] || { echo "usage: $0 GAME"; exit 1; }\ntrain', r"(?s)usage: launch.sh GAME.*after `--`"),
        ("train ${GAME:?name a game}", r"launch.sh:1: \$GAME is not set \(name a game\)"),
        ("\nif true; then\ntrain", "launch.sh:.: this cannot be read as bash"),
        ("train 'a", "launch.sh:1: this cannot be read as bash"),
        ("for i in $(seq $(count_gpus)); do tmux neww train; done", "launch.sh:1: .*not known before the script runs"),
        ("f() { f; }; f", "nests too deeply"),
        ("for i in {1..2000}; do train $i & done", "more than 1,024 programs"),
        ("echo {1..9999}{1..9999}", "more than 100,000 words"),
        ("x=a; for i in {1..99}; do x=$x$x; done", "longer than 1,000,000 characters"),
    ],
)
def test_a_script_that_cannot_be_followed_is_refused_with_its_line(imported, script, message):
    with pytest.raises(UserError, match=message):
        imported(script)


def test_a_fallback_is_named(imported):
    assert "`|| train --cpu` is left out" in imported("train --gpu || train --cpu")[1]


def test_a_damaged_script_is_imported_or_refused(imported):
    choose = random.Random(0)
    for _ in range(25):
        script = choose.choice([LEARNER_AND_ACTORS, AGAINST_TMUX, PREAMBLE + WORDS.replace(" | ", " ")])
        start = choose.randrange(len(script))
        with suppress(UserError):
            assert imported(script[:start] + script[start + choose.randint(1, 30) :])[0]["processes"]


def test_the_example_becomes_a_learner_and_its_actors():
    profile = yaml.safe_load(convert(REPOSITORY / "examples/tmux/launch.sh", ["3"])[0])
    assert profile["workers"] == 3 and profile["processes"]["actor"]["after"] == ["learner"]
    assert "--logdir runs/{run_name}" in commands(profile)["learner"]


def test_a_loop_that_never_ends_is_given_up(tmp_path):
    (tmp_path / "launch.sh").write_text("for ((;;)); do :; done")
    with pytest.raises(ScriptError, match="Does this loop end"):
        find_jobs(tmp_path / "launch.sh", [], Setting(), Findings({}, steps_left=100))


PREAMBLE = """
A='a b' E= N=7 F=dir/sub/model.tar.gz
L=(one 'two words' "$N")
declare -A M=([k]=v)
twice() { local N=$1; echo $((N * 2)); }
while getopts g:v option; do case $option in g) G=$OPTARG ;; v) V=1 ;; esac; done
shift $((OPTIND - 1))
IFS=, read -ra PARTS <<< "x,y z"
"""
WORDS = r"""
plain | 'a  b' | "a  $A" | $A | "$E" | $E | x$A"$A"y | a\ b | "\$A\"" | '' | $'a\tb' | ~/d | x=~/d | --x=~/d | a#b
"$@" | $* | "$*" | $# | "${@:2}" | ${9:-none} | "${E:-"$A"}" | ${E-unset} | ${N:+set} | ${#A} | $G$V | "$1"
${F##*/} | ${F%.*} | ${F%%.*} | ${F#*/} | ${F/sub/x} | ${F//./_} | ${F:4:3} | ${F: -2} | ${F::-3} | ${A^^} | ${A^}
"${L[@]}" | ${L[@]} | "${L[*]}" | ${#L[@]} | "${L[1]}" | ${L[-1]} | ${!L[@]} | ${L[N - 7]} | ${M[k]} | "${PARTS[@]}"
$((N / 2)) | $((-N % 4)) | $((N > 3 ? 1 : 2)) | $((2 ** N)) | $(($N+1)) | $((10#08)) | $((!N)) | $((N > 1 && N < 3))
{1..3} | {a,b}{c,d} | {08..10} | {a} | {5..1..2} | x{$N,"$A"} | [a] | a=[1,2] | $(twice 4)$N | `echo a  b`
$(seq 2 4) | $(seq -s, 0 2 5) | $(seq -w 9 10) | $(expr $N + 1) | $(basename $F .gz) | $(dirname $F) | "$(pwd)"
$(printf '%03d-%s' $N x) | $(echo $F @ cut -d/ -f2) | $(echo $A @ tr a-z A-Z) | $(echo $A @ wc -w) | $(cd / && pwd)
$([ $N -gt 3 -a -n "$A" ] && echo y @@ echo n) | $([[ $F == *.gz && ! -e $F ]] && echo y) | $(test -z "$E"; echo $?)
$([[ $F =~ ^([a-z]+)/ ]] && echo ${BASH_REMATCH[1]}) | $(i=0; while ((i < 3)); do let i+=2; done; echo $i)
$(for x in 1 2 3; do [ $x = 2 ] && continue; echo $x; done) | $(if false; then echo a; elif :; then echo b; fi)
"""


def test_words_expand_as_in_bash(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = [
        word.replace(" @@ ", " || ").replace(" @ ", " | ") for word in WORDS.strip().replace("\n", " | ").split(" | ")
    ]
    pick = random.Random(0).choices
    lines = [*words, *("".join(pick(words, k=2)) for _ in range(150))]
    Path("a.sh").write_text(PREAMBLE + "".join(f"probe {line}\n" for line in lines))
    arguments = ["-vg", "3", "first one", "second"]
    probe = "probe() { printf '%s\\1' probe \"$@\"; printf '\\2'; }; source a.sh"
    printed = subprocess.run(
        ["bash", "-c", probe, "a.sh", *arguments], capture_output=True, text=True, check=True
    ).stdout
    jobs = find_jobs(Path("a.sh"), arguments, Setting(), Findings({}, MAX_STEPS)).jobs
    expected = [line.split("\1")[:-1] for line in printed.split("\2")[:-1]]
    assert [it for it in zip(lines, [job.argv for job in jobs], expected, strict=True) if it[1] != it[2]] == []


PROBE = """import json, os, sys
seen = [sys.argv[1:], os.getcwd(), sys.prefix, [os.environ.get(name) for name in ("A", "B", "LATE")]]
with open(os.environ["OUT"], "a") as file:
    file.write(json.dumps(seen) + "\\n")
"""
AGAINST_TMUX = r"""
ROOT=$(cd "$(dirname "$0")" && pwd)
P="python $ROOT/probe.py"
export A=exported
tmux new -d -s first -n main -c "$ROOT/sub" \; split-window -h \; split-window -v -c "$ROOT/sub"
export LATE=1
run() { local target=$1; shift; tmux send-keys -t "$target" "$*" C-m; }
run first:main.0 "source $ROOT/one/bin/activate && $P left 'two words' '{seed}' \$A $1"
tmux select-pane -U
tmux send "cd sub" Enter "export B=typed" KPEnter "$P" Space upper C-m
pane=$(tmux split-window -d -P -F '#{pane_id}' -t first:0.0 -e B=given)
run "$pane" "for n in 1 2; do"
run "$pane" "A=\$n $P loop \$n &"
run "$pane" "done; wait; unset A; $P last"
tmux new-session -d -s second "B=inline $P second > $ROOT/second.log 2>&1; bash"
for gpu in 3 5; do
  tmux neww -t second -n "gpu$gpu" ". $ROOT/two/bin/activate; cd sub; $P --port=$((2220 + gpu)) $gpu | tee log$gpu"
done
tmux neww -d -t first: env B=direct python "$ROOT/probe.py" "no shell" '$A'
cd sub && nohup $P outside "$@" &
"""


def test_each_program_gets_what_it_gets_under_tmux(cli):
    for name in ("one", "two"):
        venv.create(cli.folder / name, symlinks=True)
    cli.write("sub/probe.py", "")
    cli.write("probe.py", PROBE)
    cli.write("launch.sh", AGAINST_TMUX)
    config = cli.write("tmux.conf", "set -g default-shell /bin/bash\nset -g default-command 'exec bash --norc'\n")
    tmux = [shutil.which("tmux"), "-S", os.path.join(cli.env["TMUX_TMPDIR"], "script"), "-f", str(config)]
    cli.write("bin/tmux", f'#!/bin/sh\nexec {" ".join(tmux)} "$@"\n').chmod(0o755)
    venv.create(cli.folder / "base", symlinks=True)
    cli.env |= {"PATH": f"{cli.folder}/base/bin:{cli.env['PATH']}"}

    def seen(name):
        path = cli.folder / name
        eventually(lambda: path.exists() and path.read_text().count("\n") == 10)
        return sorted(map(json.loads, path.read_text().splitlines()), key=str)

    env = cli.env | {"PATH": f"{cli.folder}/bin:{cli.env['PATH']}", "OUT": str(cli.folder / "by-tmux")}
    try:
        subprocess.run(["bash", "launch.sh", "x y"], env=env, cwd=cli.folder, stdin=subprocess.DEVNULL, check=True)
        expected = seen("by-tmux")
    finally:
        subprocess.run([*tmux, "kill-server"])
    assert "$LATE is exported after tmux" in cli.run("import", "launch.sh", "-o", "p.yaml", "--", "x y").stderr
    cli.run("up", "p.yaml", "--mode", "child", env={"OUT": str(cli.folder / "by-rlaunch")})
    assert seen("by-rlaunch") == expected
