"""What the process that owns the weights saves and reports."""

import math

import numpy as np
import pytest
import torch
from in_process import new_run, profile_with

from rlaunch.algos.optimizers import Soap
from rlaunch.algos.settings import OptimizerSettings
from rlaunch.common.errors import UserError
from rlaunch.curves.store import CurveWriter
from rlaunch.doctor.learning import curve_checks
from rlaunch.envs.base import Episode
from rlaunch.runs import metrics
from rlaunch.runs.records import Progress
from rlaunch.train import checkpoint, heartbeat
from rlaunch.train.leader import Leader


@pytest.fixture
def run(tmp_path):
    return new_run(tmp_path)


def leader_of(run):
    return Leader(run, profile_with("cartpole-a3c", "return_window=2", "agent.normalise=false"))


def play(leader, *scores, save=True):
    leader.logger.count(100, [Episode(0, score, 10, {}) for score in scores], {})
    leader.logger.publish(force=True)
    if save:
        leader.save()


def best(run):
    return checkpoint.load(run.best_checkpoint).tally


def test_best_is_not_replaced_by_a_worse_model_after_resuming_from_an_older_checkpoint(run):
    leader = leader_of(run)
    play(leader, 10, 10)
    play(leader, 90, 90)
    run.checkpoint(200).write_bytes(b"damaged")
    resumed = leader_of(run)
    assert resumed.tally.step == 100
    play(resumed, 50, 50)
    assert (best(run).step, best(run).recent_returns) == (200, [90, 90])
    play(resumed, 95, 95)
    assert best(run).step == 300


@pytest.mark.parametrize("score", [math.nan, math.inf, -math.inf])
def test_a_return_that_is_not_finite_shows_as_nan_and_is_never_the_best(run, score):
    leader = leader_of(run)
    play(leader, 10, score)
    assert math.isnan(run.progress.read().mean_return) and not run.best_checkpoint.exists()
    assert not leader.logger.goal_reached()
    (warning,) = (check for check in curve_checks(run, leader.profile) if check.status == "warn")
    assert warning.detail == "the return is NaN or infinite at step 100"
    play(leader_of(run), 20, 30)
    assert run.progress.read().mean_return == best(run).best_return == 25
    first, last = metrics.read_all(run)
    assert math.isnan(first.mean_return) and last.episodes == 4


def test_a_checkpoint_holds_only_what_loads_on_any_machine(run, monkeypatch):
    class OnGpu(torch.Tensor):
        def to(self, device, copy):
            return self.as_subclass(torch.Tensor).clone()

    leader = leader_of(run)
    leader.updater.optimizer.mean = leader.updater.optimizer.mean.as_subclass(OnGpu)
    leader.save()
    assert type(torch.load(run.checkpoint(0), weights_only=True)["optimizer"]["mean"]) is torch.Tensor
    assert type(checkpoint.portable({"groups": [{"rate": np.float64(1)}]})["groups"][0]["rate"]) is float
    with pytest.raises(UserError, match="cannot hold a ndarray"):
        checkpoint.portable({"counts": np.zeros(2)})


@pytest.mark.parametrize("failing", [{torch.float32}, {torch.float32, torch.float64}])
def test_soap_goes_on_when_the_eigensolver_does_not_converge(monkeypatch, failing):
    def eigh(matrix, solve=torch.linalg.eigh):
        if matrix.dtype in failing:
            raise torch.linalg.LinAlgError("failed to converge")
        return solve(matrix)

    monkeypatch.setattr(torch.linalg, "eigh", eigh)
    weights, gradient = torch.zeros(6), torch.tensor([1.0, 2, 3, 2, 4, 6])
    optimizer = Soap(weights, OptimizerSettings(name="soap"), [torch.Size([2, 3])])
    optimizer.step(gradient, 0.1)
    assert weights @ gradient < 0
    leading = [0, 1] if torch.float64 in failing else [1 / 5**0.5, 2 / 5**0.5]
    assert optimizer.tensors()["basis.0.0"][:, -1].abs().tolist() == pytest.approx(leading, abs=1e-5)


def test_every_process_prints_its_progress_soon_and_then_now_and_then(run, monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(heartbeat.time, "perf_counter", lambda: clock[0])
    run.progress.write(Progress(12_000, 5, 2_400, 30, 21.5))
    heart, printed_at = heartbeat.Heart(run, "worker-0", "cpu"), {}
    for second in range(1, 16):
        clock[0] = second
        heart.beat("waiting" if second > 9 else "environment")
        printed_at |= dict.fromkeys(capsys.readouterr().out.splitlines(), second)
    assert printed_at == {
        "step 12,000  2,400 steps/s  mean return 21.50  (environment 100%)": 2,
        "step 12,000  2,400 steps/s  mean return 21.50  (environment 70%, waiting 30%)": 12,
    }


@pytest.mark.parametrize(("earlier", "latest", "status"), [(-20, 18, "ok"), (18, -21, "warn")])
def test_doctor_judges_the_return_that_status_shows(run, earlier, latest, status):
    first = {"first_return": -20.5, "first_return_deviation": 0.7}
    curves = CurveWriter(run, 0)
    for step in range(1, 2000):
        curves.add(Progress(step * 1000, step, 1, 20 + step, earlier, first))
    run.progress.write(Progress(2_000_000, 2000, 1, 2020, latest, first))
    (check,) = (check for check in curve_checks(run, profile_with("pong-a3c")) if check.name == "return")
    assert check.status == status and f"{latest:.2f} lately, against -20.50" in check.detail
