"""From what was typed to the runs of a sweep, and what its folder keeps of them."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlaunch.common.errors import UserError
from rlaunch.config import load
from rlaunch.config.placeholders import fill_command
from rlaunch.queue import control
from rlaunch.queue import sweep as sweeps
from rlaunch.queue.definition import Asked, define
from rlaunch.queue.search import Trial, Trials, split_values


def swept(command, *settings, **flags):
    return define(command.split(), [*map(load.parse_assignment, settings)], Asked(**flags), None, None, print)


def argv(job):
    return fill_command(job.processes["main"].command, {f"vars.{name}": text for name, text in job.vars.items()})[1:]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("-1e-3, -2,0.10", ["-1e-3", "-2", "0.10"]),
        ("[[1,2],[3]],(4,5),{a:1,b:{c:2}}", ["[[1,2],[3]]", "(4,5)", "{a:1,b:{c:2}}"]),
        (r"a\,b,'c,d',it's,:(", ["a,b", "'c,d'", "it's", ":("]),
        ("-1,", ["-1", ""]),
        ("null,no,", ["null", "no", ""]),
    ],
)
def test_values_arrive_as_written(text, values):
    jobs = swept("echo --x {vars.agent.rollouts}", grid=[f"vars.agent.rollouts={text}"]).jobs
    assert [argv(job) for job in jobs] == [["--x", value] for value in values]


@given(st.lists(st.text("ab1-.=/ ,", min_size=1).map(str.strip).filter(bool), min_size=1, unique=True))
def test_any_values_can_be_listed(values):
    assert split_values("vars.x", ",".join(value.replace(",", r"\,") for value in values)) == values


@pytest.mark.parametrize("command", ["echo {vars.flag} --cuda", "echo --cuda {vars.flag}"])
def test_a_switch_that_is_off_is_left_out(command):
    grid = swept(command, grid=["vars.flag=--anneal,"]).jobs
    search = swept(command, search=["vars.flag=choice(--anneal,)"], trials=9)
    assert search.total == 2
    for jobs in (grid, [search.trial_job({"vars.flag": value}) for value in ("--anneal", "")]):
        assert [sorted(argv(job)) for job in jobs] == [["--anneal", "--cuda"], ["--cuda"]]


def test_the_grid_in_a_tune_experiment_is_swept_unless_the_key_is_given(tmp_path):
    (path := tmp_path / "x.yaml").write_text(
        "mine:\n  run: PPO\n  config:\n    lr:\n      grid_search: [1.0e-4, 5.0e-4]\n"
    )
    for settings, rates in ((["steps=100"], [1e-4, 5e-4]), (["steps=100", "optimizer.learning_rate=1"], [1])):
        jobs = define(path, [*map(load.parse_assignment, settings)], Asked(), None, None, print).jobs
        assert [job.optimizer.learning_rate for job in jobs] == rates


def test_the_code_that_is_frozen_covers_every_listed_value():
    grid = swept("echo {vars.a} {vars.b}", grid=["vars.a=1,2,3", "vars.b=x,y"], seeds=5).samples()
    assert len(grid) == 4 and {word for job in grid for word in argv(job)} == set("123xy")
    search = swept("echo {vars.a}", search=["vars.a=choice(p,q)"], trials=2).samples()
    assert [argv(job) for job in search] == [["p"], ["q"]]


def test_a_sweep_keeps_the_variables_that_its_code_reads_and_others_make_another(tmp_path, monkeypatch):
    monkeypatch.setenv("RLAUNCH_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(control, "start_runner", lambda: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.sh").write_text("echo $RATE $BATCH")
    names = []
    for rate in ("1", "100", "1"):
        monkeypatch.setenv("RATE", rate)
        names.append(control.open_sweep(swept("sh t.sh"), None, None, False, print).name)
    assert names == ["t-sweep", "t-sweep2", "t-sweep"]
    monkeypatch.setenv("BATCH", "8")
    control.begin(folder := sweeps.SweepDir("t-sweep2"), None, None, print)
    assert (environ := folder.attempt.require().environ)["RATE"] == "100" and "BATCH" not in environ


def test_a_sweeps_folder_holds_no_secret_and_its_best_profile_still_has_them(tmp_path, monkeypatch):
    monkeypatch.setenv("RLAUNCH_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TOKEN", "hush-of-the-shell")
    monkeypatch.setattr(control, "start_runner", lambda: None)
    monkeypatch.chdir(tmp_path)
    wanted = swept(
        "KEY=hush-1 echo {vars.x}", "notify.on_end=echo hush-2", search=["vars.x=int(1,9)"], trials=3, minimize=True
    )
    folder = control.open_sweep(wanted, "s", None, False, print)
    control.begin(folder, None, None, print)
    folder.trials.write(Trials(trials=[Trial(drawn={"vars.x": x}, state="finished", value=x) for x in (5, 2)]))
    folder.write_best()
    assert not [path for path in folder.path.rglob("*") if path.is_file() and b"hush" in path.read_bytes()]
    assert (
        sweeps.SweepDir("s").read().is_same_work(wanted)
        and folder.attempt.require().environ["TOKEN"] == "hush-of-the-shell"
    )
    best = load.load_profile(folder.best_profile)
    assert (best.environ, best.vars, best.metrics.minimize) == ({"KEY": "hush-1"}, {"x": "2"}, True)

    shutil.copytree(folder.path, folder.path.with_name("copy"))
    assert [one.name for one in sweeps.live_sweeps()] == ["s"]
    with pytest.raises(UserError, match="its variables and hooks have stayed"):
        control.begin(sweeps.SweepDir("copy"), None, None, print)
