"""Whether `doctor` can tell that a run learns."""

import os
import shlex

import pytest
from harness import LEAN

from rlaunch.algos.settings import AgentSettings, FeudalSettings
from rlaunch.config.schema import Profile
from rlaunch.doctor.learning import learning_checks
from rlaunch.runs import metrics
from rlaunch.runs.records import Progress


def findings(cli, *arguments, code=0, **options):
    checks = cli.json("doctor", *arguments, code=code, **options)["checks"]
    assert all(check["fix"] for check in checks if check["status"] != "ok")
    return {check["name"]: check for check in checks}


def with_status(checks, status):
    return {name for name, check in checks.items() if check["status"] == status}


def diagnose(cli, profile, *settings, options=()):
    assignments = [word for setting in settings for word in ("--set", setting)]
    cli.run("up", profile, *LEAN, "-w", 1, "--seed", 0, "-m", "child", "--name", "run", *assignments, *options)
    return with_status(findings(cli, "run"), "warn")


SHORT = ("steps=20000", "patience_steps=10000")


@pytest.mark.parametrize(
    ("symptom", "profile", "settings"),
    [
        ("return", "cartpole-a3c", ["optimizer.learning_rate=0", "return_window=100"]),
        ("entropy", "cartpole-a3c", ["optimizer.name=adam", "optimizer.learning_rate=1", "agent.entropy_weight=0"]),
        ("value loss", "cartpole-a3c", ["optimizer.name=adam", "optimizer.learning_rate=30"]),
        (
            "goals",
            "walk-feudal",
            ["agent.feudal.goal_size=1", "optimizer.learning_rate=0", "agent.dense=[1]", "agent.activation=relu"],
        ),
    ],
)
def test_a_sick_run_is_diagnosed(cli, symptom, profile, settings):
    assert symptom in diagnose(cli, profile, *SHORT, *settings)
    if symptom == "return":  # its fix must work for this very run, whatever became of the profile
        command, *arguments = shlex.split(findings(cli, "run")["return"]["fix"], comments=True)
        assert (command, *arguments[:2]) == ("rlaunch", "rerun", "run")
        cli.run(*arguments, "--name=again", "--set=steps=1")


# With a deviation of 10 and windows of 20, three errors of the difference are 9.5, 8.7 and 8.2.
@pytest.mark.parametrize(("episodes_a_row", "needed"), [(0, 9.5), (10, 8.7), (20, 8.2), (500, 8.2)])
def test_a_rise_must_exceed_the_noise_of_both_the_first_and_the_latest_episodes(episodes_a_row, needed):
    def status(lately):
        first = {"first_return": 0, "first_return_deviation": 10}
        rows = [Progress(10**6 + n, n, 1, 20 + n * episodes_a_row, lately, first) for n in range(4)]
        return next(learning_checks(rows, Profile(return_window=20), inherited=False)).status

    assert (status(needed - 0.1), status(needed + 0.1)) == ("warn", "ok")


@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize(
    ("lately", "has_ended", "finding"),
    [(6.9, False, "worse than random"), (50, False, None), (50, True, "no better than random"), (99, True, None)],
)
def test_a_return_below_random_play_is_a_warning_however_patient_the_profile(rows, lately, has_ended, finding):
    first = {"first_return": 55.9, "first_return_deviation": 49}
    curve = [Progress(1000 * n, n, 1, 100 * n, lately, first) for n in range(1, rows + 1)]
    check = next(learning_checks(curve, Profile(return_window=100, patience_steps=10**9), False, has_ended))
    assert check.status == ("warn" if finding else "ok") and check.detail.startswith(finding or "")


def test_a_scripts_fall_and_broken_loss_are_found_but_not_a_ratio_that_is_nan(cli):
    rows = "".join(f"{step},{60 - step / 2},nan,{'nan' if step > 90 else 1}\n" for step in range(1, 100))
    cli.write("log.txt", "step,episode_return,train/explained_variance,train/value_loss\n" + rows)
    cli.run(
        "run", "-m", "child", "--name=run", "--set=tensorboard=false", "--", "cp", "log.txt", "{run_dir}/progress.csv"
    )
    checks = findings(cli, "run")
    assert with_status(checks, "warn") == {"return", "scalars"} and "worse than at first" in checks["return"]["detail"]
    assert "value_loss" in checks["scalars"]["detail"] and "explained_variance" not in checks["scalars"]["detail"]


@pytest.mark.parametrize(
    ("step", "intrinsic_reward", "manager_weight", "expected"),
    [(1000, 0.09, 1, "warn"), (1000, 0.1, 1, "ok"), (999, 0, 1, None), (10, 0.5, 0, "warn")],
)
def test_a_manager_passes_only_if_it_is_trained_and_followed(step, intrinsic_reward, manager_weight, expected):
    agent = AgentSettings("feudal", feudal=FeudalSettings(manager_weight=manager_weight))
    rows = [Progress(step, n, 1, 0, None, {"goal_spread": 0.5, "intrinsic_reward": intrinsic_reward}) for n in range(4)]
    checks = learning_checks(rows, Profile(agent=agent, patience_steps=1000), inherited=False)
    assert {check.name: check.status for check in checks}.get("manager") == expected


def test_stale_gradients_and_starved_workers_are_diagnosed(cli):
    crowded = ("server.rollouts_in_flight=3", "server.max_gradient_age=1", "steps=40000")
    one_core = ("--workers", 3, "--cpus", max(os.sched_getaffinity(0)))
    assert {"gradient age", "worker cpu"} <= diagnose(cli, "cartpole-a3c", *crowded, options=one_core)


def test_a_healthy_run_learns_and_gets_no_false_warning(cli):
    cli.write("random.py", "raise SystemExit('a file of the user shadowed a module')")
    warnings = diagnose(cli, "cartpole-a3c", "patience_steps=20000", "target_return=400", "steps=1e6")
    assert cli.status()["state"] == "finished" and cli.status()["mean_return"] >= 400  # a random policy scores 22
    # Tests that run beside this one can really starve it.
    was_starved = min(row.scalars.get("cpu_share", 1) for row in metrics.read_all(cli.dir())) < 0.6
    assert warnings <= ({"worker cpu"} if was_starved else set())
