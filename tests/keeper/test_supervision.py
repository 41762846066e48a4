"""Deaths, freezes, debuggers and clearing up, with own scripts."""

import os
import shlex
import signal
import stat
import subprocess

import psutil
import pytest
from harness import RLAUNCH, SLEEP, eventually, is_running, python

from rlaunch.runs.liveness import Identity
from rlaunch.runs.logs import MAX_LOG_BYTES
from rlaunch.runs.records import RUN_FORMAT

STEADY = {"command": SLEEP, "restart": "on-failure"}
SAVES_ON_SIGTERM = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), open("saved", "w").write("yes"), sys.exit(0)))
open("up", "w").write("yes")
time.sleep(600)
"""
SAVES_IN_FINALLY = """
try:
    print("went on")
    for _ in range(6000):
        time.sleep(0.1)
finally:
    open("saved", "w").write("yes")
"""
ESCAPES = """
import os, signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGHUP, signal.SIG_IGN)
for env in (None, {}):
    if os.fork() == 0:
        escaped = subprocess.Popen(["/bin/sleep", "600"], start_new_session=True, env=env)
        print(escaped.pid, file=open("pids", "a"), flush=True)
        os._exit(0)
    os.wait()
time.sleep(600)
"""
IMPATIENT = {"supervision": {"stop_timeout": 0.5}}


@pytest.fixture(params=["tmux", "child"])
def mode(request):
    """nohup mode starts its supervisors as child mode does, and the tests that name no mode use it."""
    return request.param


def supervisor(cli, name):
    return cli.dir().record(name).read().supervisor


def test_a_killed_process_restarts(cli, mode):
    cli.up(cli.profile(job=STEADY), mode=mode)
    job = cli.until_restarted("job", cli.kill("job"))["by_name"]["job"]
    assert job["restarts"] == 1 and "signal 9" in job["cause"]


def test_a_crash_loop_backs_off_and_ends_as_failed_with_its_traceback(cli, mode):
    crash = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.1)\nraise ValueError('bad [frame]')"
    settings = {"supervision": {"max_restarts": 3}}
    cli.up(
        cli.profile(settings=settings, job={"command": python(crash), "restart": "on-failure"}, other=SLEEP), mode=mode
    )
    cli.write("go", "")
    cli.run("wait", code=1)
    shown = cli.run("status", "run").stdout
    assert "crash loop" in shown and "Traceback" in shown and "ValueError: bad [frame]" in shown
    log = cli.run("logs", "run", "job").stdout
    assert [line.rpartition("in ")[2] for line in log.splitlines() if "Restarting" in line] == [
        "0.5 s.",
        "1.0 s.",
        "2.0 s.",
    ]
    assert mode != "child" or cli.foreground.wait() == 1


def test_a_death_without_restart_is_never_silent(cli):
    cli.up(cli.profile(job=SLEEP, other=SLEEP))
    cli.kill("job")
    assert "job was killed by signal 9" in cli.json("wait", code=1)["reason"]


def test_the_error_is_the_programs_own_and_not_that_of_a_child_that_was_stopped_after_it(cli):
    child = "import time; open('up', 'w'); time.sleep(600)"
    code = f"import os, subprocess, sys\nsubprocess.Popen([sys.executable, '-c', {child!r}])\n"
    code += "while not os.path.exists('up'): pass\nraise ValueError('the cause')"
    (folder := cli.folder / "line\nbreak #(touch x);").mkdir()
    failed = cli.run("up", cli.profile(job={"command": python(code), "ready": {"exit": True}}), cwd=folder, code=1)
    assert "ValueError: the cause" in failed.stderr and "KeyboardInterrupt" not in failed.stderr


def test_a_killed_supervisor_is_replaced_and_leaves_no_twin(cli, mode):
    deaf = python("import signal, time; signal.signal(signal.SIGHUP, signal.SIG_IGN); time.sleep(600)")
    cli.up(cli.profile(job={"command": deaf, "restart": "on-failure"}), mode=mode)
    old = cli.process("job")["pid"]
    supervisor(cli, "job").signal(signal.SIGKILL)
    assert cli.until_restarted("job", old)["by_name"]["job"]["cause"] == "lost its supervisor"
    assert not is_running(old)


def test_a_killed_keeper_is_replaced(cli, mode):
    cli.up(cli.profile(job=STEADY, other=STEADY), mode=mode)
    keeper, other = cli.dir().keeper.read().identity, cli.process("other")["pid"]
    keeper.signal(signal.SIGKILL)
    supervisor(cli, "job").signal(signal.SIGKILL)
    cli.until(lambda status: status["by_name"]["job"]["restarts"] == 1 and status["state"] == "running")
    successor = cli.dir().keeper.read().identity
    assert successor != keeper and cli.process("other")["pid"] == other
    cli.until_restarted("other", cli.kill("other"))  # whose supervisor started the successor
    assert successor.is_alive()


def test_a_frozen_supervisor_or_keeper_is_replaced_even_as_the_last_process_ends(cli):
    for name in ("run", "second"):
        cli.up(cli.profile(job=STEADY), name=name)
    ending = {"frozen": signal.SIGSTOP, "killed": signal.SIGKILL}
    for name in ending:
        cli.up(cli.profile(job=python("import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)")), name=name)
    frozen = [supervisor(cli, "job"), cli.dir("second").keeper.read().identity]
    old = cli.process("job")["pid"]
    for identity in frozen:
        identity.signal(signal.SIGSTOP)
    for name, fault in ending.items():
        cli.dir(name).keeper.read().identity.signal(fault)
    (cli.folder / "go").touch()
    cli.until_restarted("job", old)
    eventually(lambda: cli.dir("second").keeper.read().identity != frozen[1])
    assert not any(identity.is_alive() for identity in frozen)
    for name in ending:
        assert cli.until(lambda status: status["state"] in ("finished", "failed"), name)["state"] == "finished"


def test_a_killed_tmux_server_stops_the_run_and_status_says_so(cli):
    cli.up(cli.profile(job=python(SAVES_ON_SIGTERM)), mode="tmux")
    cli.read("up")
    cli.dir().tmux.read().server.signal(signal.SIGKILL)
    final = cli.json("wait")
    assert final["state"] == "stopped" and "tmux" in final["reason"]
    assert cli.read("saved") == "yes" and cli.leftovers() == []


def test_after_every_supervisor_vanishes_status_tells_the_truth_and_down_finds_the_rest(cli):
    cli.up(cli.profile(settings=IMPATIENT, job=python(ESCAPES.replace("(None, {})", "(None,)"))))
    gone = [cli.dir().keeper.read().identity, supervisor(cli, "job")]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for identity in gone:
            identity.signal(number)
    status = cli.until(lambda status: status["state"] == "failed")
    assert "vanished" in status["reason"] and is_running(status["by_name"]["job"]["pid"])
    assert "Some processes are left" in cli.run("status", "run").stdout
    assert cli.json("status", "run")["cause"] == "vanished" and "had to kill job" in cli.run("down", code=1).stdout
    assert cli.leftovers() == [] and cli.status()["state"] == "failed"


def test_after_a_reboot_a_reused_pid_is_not_ours(cli):
    cli.up(cli.profile(job=SLEEP))
    cli.run("down")
    run = cli.dir()
    with subprocess.Popen(SLEEP) as stranger:
        before_reboot = Identity(stranger.pid, "another-boot:" + Identity.of(stranger.pid).birth.partition(":")[2])
        record, keeper = run.record("job").read(), run.keeper.read()
        record.supervisor = record.program = keeper.identity = before_reboot
        record.state = "running"
        run.record("job").write(record)
        run.keeper.write(keeper)
        os.utime(run.keeper.path, (0, 0))
        run.outcome.remove()
        status = cli.json("status", "run")
        cli.run("down")
        survived = stranger.poll() is None
        stranger.kill()
    assert survived and (status["state"], status["processes"][0]["pid"]) == ("failed", None)


def test_down_removes_grandchildren_that_ignore_sigterm_and_call_setsid(cli, mode):
    cli.up(cli.profile(settings=IMPATIENT, job=python(ESCAPES)), mode=mode)
    pids = eventually(lambda: len(pids := [int(pid) for pid in cli.read("pids").split()]) == 2 and pids)
    assert len(pids) == 2 and all(map(is_running, pids))
    assert "had to kill job" in cli.run("down", code=1).stdout
    assert not any(map(is_running, pids))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_child_mode_saves_and_stops(cli, number):
    cli.up(cli.profile(job=python(SAVES_ON_SIGTERM)), mode="child")
    cli.read("up")
    cli.foreground.send_signal(number)
    assert cli.foreground.wait() == (-number if number == signal.SIGKILL else 0)
    assert cli.json("wait")["state"] == "stopped" and cli.read("saved") == "yes"


@pytest.mark.parametrize("mode", ["tmux", "nohup"])
def test_closing_the_terminal_does_not_end_the_run(cli, pane, mode):
    up = shlex.join([*RLAUNCH, "up", str(cli.profile(job=SLEEP)), "--name", "run", "--mode", mode])
    terminal = pane(cli, "bash", "--norc", "-i", "-c", f"{up}; {shlex.join(RLAUNCH)} attach")
    terminal.shows("overview" if mode == "tmux" else "these are the logs")
    pid, shell = cli.process("job")["pid"], int(terminal.tmux("display", "-p", "#{pane_pid}"))
    terminal.close()
    eventually(lambda: not is_running(shell))
    cli.run("wait", "--timeout", "1.5", code=124)
    assert cli.process("job")["pid"] == pid


def test_pdb_opens_where_a_process_fails(cli, pane, mode):
    cli.write("helper.py", "def fail():\n    answer = 6 * 7\n    raise KeyError('oops')\n")
    cli.write("main.py", "import helper\nif __name__ == '__main__':\n    helper.fail()\n")
    cli.up(cli.profile(job="python -u main.py", other=SLEEP), "--pdb", mode=mode)
    assert "job waits in the debugger" in cli.run("status", "run").stdout
    terminal = pane(cli, *RLAUNCH, "attach", "run", "job")
    terminal.shows("(Pdb)")
    terminal.type("p answer + 1000", "Enter")
    terminal.shows("1042")
    terminal.type("q", "Enter")
    assert "KeyError" in cli.json("wait", code=1)["error"]


def test_breakpoint_works_in_a_pane(cli, pane):
    cli.write("main.py", "import time\nbreakpoint()\n" + SAVES_IN_FINALLY)
    cli.up(cli.profile(job="python main.py"), mode="tmux")
    cli.until(lambda status: status["by_name"]["job"]["state"] == "debugging")
    terminal = pane(cli, *RLAUNCH, "attach", "job")
    terminal.shows("(Pdb)")
    terminal.type("c", "Enter")
    terminal.shows("went on")
    cli.until(lambda status: status["by_name"]["job"]["state"] == "running")
    cli.run("down")  # pdb has taken over SIGINT
    assert cli.read("saved") == "yes"


def test_scale_adds_and_removes_workers_with_the_runs_own_environment(cli, mode):
    cli.up(cli.profile(actor={"command": SLEEP, "count": "{workers}"}), "-w", 2, mode=mode, env={"ORIGIN": "up"})
    first = cli.process("actor-0")["pid"]
    cli.run("scale", "run", "--workers", 4, env={"ORIGIN": "scale"})
    added = cli.process("actor-3")["pid"]
    assert psutil.Process(added).environ()["ORIGIN"] == "up"
    cli.run("scale", "run", "--workers", 1)
    assert not is_running(added) and list(cli.status()["by_name"]) == ["actor-0"]
    cli.run("scale", "run", "--workers", 2)
    assert [p["state"] for p in cli.status()["processes"]] == ["running"] * 2
    assert cli.process("actor-0")["pid"] == first


def test_logs_are_bounded_and_keep_their_end(cli):
    cli.up(cli.profile(job=python("for i in range(3500): print(i, 'x' * 10000)\nprint('last words')")))
    cli.run("wait")
    assert sum(path.stat().st_size for path in (cli.dir().path / "logs").iterdir()) <= 2 * MAX_LOG_BYTES
    numbers = [int(line.split()[0]) for line in cli.run("logs", "job").stdout.splitlines()[1:-2]]
    assert numbers == list(range(numbers[0], 3500)) and len(numbers) > 1000


def test_secrets_reach_no_readable_file_listing_or_dry_run(cli, mode):
    profile = cli.profile(
        settings={"environ": {"A": "s3cret-profile"}}, job={"command": SLEEP, "environ": {"B": "s3cret-job"}}
    )
    arguments, env = (profile, "--set", "environ.C=s3cret-flag"), {"D": "s3cret-shell"}
    for form in ([], ["--json"]):
        assert "s3cret" not in cli.run("up", *arguments, "--dry-run", *form, env=env).text
    cli.up(*arguments, mode=mode, env=env)

    def holders(secret):
        files = (path for path in cli.home.rglob("*") if path.is_file() and path.suffix != ".draft")
        return [path for path in files if secret in path.read_bytes()]

    assert {stat.S_IMODE(path.stat().st_mode) for path in holders(b"s3cret")} == {0o600}
    assert not [p for p in cli.leftovers(0) if "s3cret" in str(p.info["cmdline"]) and "up" not in p.info["cmdline"]]
    assert "s3cret" not in cli.run("doctor", "run").text + cli.run("status", "run", "--json").text
    cli.run("down")
    assert holders(b"s3cret-shell") == []
    cli.run("resume", "--mode", "nohup")
    environ = psutil.Process(cli.process("job")["pid"]).environ()
    assert [environ[name] for name in "ABC"] == ["s3cret-profile", "s3cret-job", "s3cret-flag"]


def test_a_run_records_where_it_came_from(cli):
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com"]
    subprocess.run([*git, "init", "-q"], cwd=cli.folder, check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "x"], cwd=cli.folder, check=True)
    cli.up(cli.profile(job=SLEEP), "--seed", 7)
    manifest = cli.dir().manifest()
    launch = manifest.launches[0]
    assert launch.git_commit == subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=cli.folder, text=True).strip()
    assert launch.packages["psutil"] == psutil.__version__ and "--seed" in launch.command and manifest.seed == 7


def test_clean_asks_first_and_spares_live_runs(cli):
    cli.up(cli.profile(job=SLEEP), name="live")
    cli.up(cli.profile(job="true"), "--log-dir", "logs", name="over")
    cli.run("wait", "over")
    kept = cli.write("logs/notes.txt", "mine")
    for answer in ("", "n\n"):
        assert "logs/over" in cli.run("clean", stdin=answer).stdout and (cli.folder / "logs/over").exists()
    assert "is live" in cli.refused("clean", "live", "--yes", code=1)
    cli.run("clean", stdin="y\n")
    assert os.listdir(kept.parent) == ["notes.txt"] and os.listdir(cli.home / "runs") == ["live"]


def test_deleting_a_live_runs_folder_leaves_no_process(cli, mode):
    cli.up(cli.profile(job=SLEEP), mode=mode)
    subprocess.run(["rm", "-rf", cli.dir().path])
    assert cli.leftovers(20) == []


def test_a_run_of_a_newer_format_asks_for_an_upgrade(cli):
    cli.run("up", cli.profile(job="true"), "--name", "run", "--mode", "child")
    path = cli.dir().manifest_file.path
    path.write_text(path.read_text().replace(f'"format": {RUN_FORMAT}', '"format": 99'))
    assert "Upgrade rlaunch" in cli.refused("status", "run", code=1)
    assert cli.json("status") == []


def test_a_copy_of_a_live_run_has_no_power_over_its_original(cli):
    pid = cli.up(cli.profile(job=SLEEP), mode="tmux")["processes"][0]["pid"]
    subprocess.run(["cp", "-a", cli.dir().path, cli.folder / "copy"])
    status = cli.json("status", "copy")
    assert (status["state"], status["processes"][0]["pid"]) == ("stopped", None)
    cli.run("down", "copy")
    assert cli.json("resume", "copy")["processes"][0]["pid"] != pid
    cli.run("down", "copy")
    cli.run("clean", "copy", "--yes")
    assert cli.process("job")["pid"] == pid


def test_restart_always_repeats_a_process_that_succeeds(cli):
    cli.up(cli.profile(job={"command": "true", "restart": "always"}))
    assert cli.until(lambda status: status["by_name"]["job"]["restarts"] > 6)["state"] == "running"


def test_closing_one_window_restarts_its_process_in_a_new_one(cli):
    cli.up(cli.profile(job=STEADY), mode="tmux")
    old, tmux = cli.process("job")["pid"], ["tmux", "-S", cli.status()["tmux_socket"]]
    subprocess.run([*tmux, "kill-window", "-t", "=job"], check=True)
    cli.until_restarted("job", old)
    assert subprocess.check_output([*tmux, "list-windows", "-F", "#W"], text=True).split() == ["overview", "job"]
