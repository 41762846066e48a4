from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rlaunch.algos.make import make_agent
from rlaunch.algos.optimizers import WARM_UP_UPDATES, make_optimizer
from rlaunch.algos.settings import AgentSettings, OptimizerSettings
from rlaunch.envs.base import Spaces
from rlaunch.train.asynchronous import RolloutScheduler
from rlaunch.train.weights import Updater

SHAPES = [torch.Size([3]), torch.Size([4, 5])]


def test_adam_agrees_with_torch():
    torch.manual_seed(0)
    ours, theirs = torch.zeros(23), torch.zeros(23, requires_grad=True)
    adam = make_optimizer(ours, OptimizerSettings("adam", beta1=0.8, beta2=0.9, epsilon=1e-3), SHAPES)
    reference = torch.optim.Adam([theirs], 0.1, (0.8, 0.9), 1e-3)
    for _ in range(10):
        theirs.grad = torch.randn(23)
        adam.step(theirs.grad, 0.1)
        reference.step()
    assert_close(ours, theirs.detach())


def test_soaps_first_step_is_the_gradient_with_its_singular_values_made_one():
    weights = torch.zeros(4)
    soap = make_optimizer(weights, OptimizerSettings("soap", epsilon=1e-3), [torch.Size([2, 2])])
    turn = torch.tensor([[0.6, -0.8], [0.8, 0.6]])
    soap.step((turn @ torch.diag(torch.tensor([9.0, 2.0]))).flatten(), WARM_UP_UPDATES)
    assert_close(weights.view(2, 2), -turn, atol=3e-3, rtol=0)


def test_soap_solves_an_ill_conditioned_problem_that_adam_is_slow_on():
    def final_loss(name):
        torch.manual_seed(0)
        inputs = torch.logspace(0, -2, 5).diag() @ torch.linalg.qr(torch.randn(5, 5)).Q
        weights = torch.randn(23)
        optimizer = make_optimizer(weights, OptimizerSettings(name, beta2=0.99, epsilon=1e-9), SHAPES)
        for _ in range(300):
            gradient = weights[3:].view(4, 5) @ inputs.T @ inputs
            optimizer.step(torch.cat([weights[:3], gradient.flatten()]), 0.03)
        return weights.square().sum()

    assert final_loss("soap") < final_loss("adam") / 10


@pytest.mark.parametrize("name", ["adam", "soap"])
def test_a_restored_optimizer_goes_on_exactly(name):
    torch.manual_seed(0)
    gradients, settings = torch.randn(60, 23), OptimizerSettings(name)
    first = make_optimizer(torch.zeros(23), settings, SHAPES)
    for gradient in gradients[:33]:
        first.step(gradient, 0.1)
    second = make_optimizer(first.weights.clone(), settings, SHAPES)
    second.load_state_dict(first.state_dict())
    for gradient in gradients[33:]:
        first.step(gradient, 0.1)
        second.step(gradient, 0.1)
    assert torch.equal(first.weights, second.weights)


def test_soap_survives_zero_and_tiny_gradients():
    soap = make_optimizer(torch.zeros(23), OptimizerSettings("soap"), SHAPES)
    for size in (0.0, 1e-22, 1e-40, 1.0):
        for _ in range(6):
            soap.step(torch.full((23,), size), 0.1)
    assert soap.weights.isfinite().all()


@pytest.mark.parametrize(
    ("before", "after", "size"), [("soap", "adam", 23), ("adam", "soap", 23), ("adam", "adam", 26)]
)
def test_moments_start_afresh_in_another_optimizer_or_for_other_weights(before, after, size):
    torch.manual_seed(0)
    first = make_optimizer(torch.zeros(23), OptimizerSettings(before), SHAPES)
    for gradient in torch.randn(50, 23):
        first.step(gradient, 0.1)
    resumed, new = (make_optimizer(torch.zeros(size), OptimizerSettings(after), SHAPES) for _ in range(2))
    resumed.load_state_dict(first.state_dict())
    for gradient in torch.randn(3, size):
        resumed.step(gradient, 0.1)
        new.step(gradient, 0.1)
    assert torch.equal(resumed.weights, new.weights)


def updater(last_step=None, **settings):
    agent = make_agent(Spaces((1,), 2), AgentSettings("random"))
    return Updater(agent, OptimizerSettings(**settings), last_step)


def test_the_learning_rate_falls_as_stated():
    assert list(map(updater(learning_rate=6, half_rate_step=100).learning_rate, (0, 100, 200))) == [6, 3, 2]
    assert list(map(updater(200, learning_rate=6, anneal=True).learning_rate, (0, 100, 200, 300))) == [6, 3, 0, 0]


@given(st.lists(st.tuples(st.floats(0, 1), st.integers(1000, 10**6)), min_size=1, max_size=4))
def test_an_annealed_rate_never_jumps_when_a_resume_moves_the_last_step_and_an_extension_still_learns(resumes):
    step, last_step = 0, 1000
    before = updater(last_step, learning_rate=1, anneal=True)
    for done, added in resumes:
        step += round(done * (last_step - step))
        after = updater(step + added, learning_rate=1, anneal=True)
        after.resume(before.state_dict(), step, last_step)
        rates = [after.learning_rate(step + added * part // 1000) for part in range(1001)]
        assert rates[0] == pytest.approx(before.learning_rate(step)) and rates[-1] == 0
        assert max(abs(b - a) for a, b in pairwise(rates)) < 0.003
        assert 0.08 < max(rates) <= max(rates[0], 0.1)
        before, last_step = after, step + added


def test_surplus_workers_take_turns_and_a_dead_one_holds_no_one_up():
    turns = RolloutScheduler(limit=2)
    for worker in (0, 1, 2, 3, 2):
        turns.ask(worker, now=0)
    assert list(turns.grant(0)) == [0, 1]
    turns.ask(0, now=0.1)
    assert list(turns.grant(0.1)) == [2]
    assert list(turns.grant(0.5)) == []
    assert list(turns.grant(1.05)) == [3]
