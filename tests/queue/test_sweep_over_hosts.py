"""`sweep --hosts`, over links that are cut."""

import json
import os
import signal

from harness import eventually

# It notes each start in `ledger`, and then waits until the test makes a file named after its host.
TRAIN = """
import os, pathlib, sys, time
folder, seed, host = pathlib.Path(sys.argv[1]), sys.argv[2], pathlib.Path.home().parent.name
with open(folder / "ledger", "a") as ledger:
    print(seed, host, file=ledger)
while not (folder / host).exists():
    time.sleep(0.1)
print("step 1 return", seed)
"""


def sweep(cli, lab, seeds):
    for host in lab.hosts.values():
        host.cli.run("queue", "--cores", 1)
    cli.write("train.py", TRAIN)
    pattern = r"--set=metrics.pattern=step (?P<step>\d+) return (?P<value>\d+)"
    flags = ["--hosts", "lab1,lab2", "--name", "s", "--seeds", seeds, "--seed", 1, pattern, "--detach"]
    cli.run("sweep", *flags, "--", "python", "train.py", cli.write("ledger", "").parent, "{seed}")


def ledger(cli):
    return [line.split() for line in (cli.folder / "ledger").read_text().splitlines()]


def test_each_run_is_made_once_though_a_host_is_cut_off_and_the_runner_killed(cli, lab):
    link, made = lab["lab2"].link, lab["lab2"].cli.home / "runs"
    link.cut_at = lambda: any(made.glob("*/run.json"))  # the worst moment: it has made a run, and cannot say so
    sweep(cli, lab, seeds=4)
    eventually(lambda: link.is_cut and len(ledger(cli)) == 2)
    cli.write("train.py", "raise SystemExit('an edit reached the sweep')")
    (runner,) = cli.home.glob("queue/*/runner.json")
    os.kill(json.loads(runner.read_text())["pid"], signal.SIGKILL)  # and no command follows that could revive it
    link.reset()
    for host in lab.hosts:
        cli.write(host, "")
    eventually(lambda: len(list(cli.home.glob("sweeps/s/fetched/*/outcome.json"))) == 3, 120)
    assert cli.json("wait", "s", "--timeout", 0, code=124), "it waits for lab2's run, and does not make it elsewhere"

    link.mend()
    runs = cli.json("sweep", "s")["runs"]
    assert sorted((run["state"], run["final_return"]) for run in runs) == [("finished", n) for n in (1, 2, 3, 4)]
    assert sorted(seed for seed, _ in ledger(cli)) == ["1", "2", "3", "4"]
    assert [host for _, host in ledger(cli)].count("lab2") == len(list(made.iterdir())) == 1


def test_a_stopped_sweep_goes_on_where_its_runs_are_or_without_a_forgotten_host(cli, lab):
    sweep(cli, lab, seeds=2)
    first = dict(eventually(lambda: len(ledger(cli)) == 2 and ledger(cli)))
    assert sorted(first.values()) == ["lab1", "lab2"], "each host has room for one"
    eventually(lambda: sorted(status["host"] for status in cli.json("status", "s")) == ["lab1", "lab2"])
    lab["lab2"].link.close()
    assert "lab2 is unreachable" in cli.refused("down", "s", code=1)
    (stopped,) = (status for status in cli.json("status") if status["host"] == "lab1")
    assert stopped["state"] == "stopped"

    cli.write("lab1", "")
    cli.run("hosts", "--forget", "lab2")
    assert [run["state"] for run in cli.json("sweep", "s", "--hosts", "lab1")["runs"]] == ["finished"] * 2
    assert sorted(ledger(cli)[2:]) == [["1", "lab1"], ["2", "lab1"]]
    assert len(lab["lab1"].cli.dir(stopped["name"]).manifest().launches) == 2, "it was resumed, not made again"
    assert [copy["name"] for copy in cli.json("fetch", "s")] == ["lab1:s-1", "lab1:s-2"]
