"""The mathematics, on numbers worked by hand."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rlaunch.algos import feudal_additions, goal_space, losses
from rlaunch.common.intervals import half_width, t_quantile


def column(*values):
    return torch.tensor(values)[:, None]


NEVER = column(False, False, False)
REWARDS, VALUES = column(1.0, 0.0, 2.0), column(1.0, 2.0, 4.0, 8.0)


def test_advantages():
    # With gamma 0.5 the errors are 1, 0 and 2; with lambda 0.5 each passes a quarter back.
    assert_close(losses.advantages(REWARDS, VALUES, NEVER, NEVER, 0.5, 0.5), column(1.125, 0.5, 2.0))


def test_nothing_passes_back_over_an_episodes_end():
    ended = column(False, True, False)
    assert_close(losses.advantages(REWARDS, VALUES, ended, NEVER, 0.5, 0.5), column(0.5, -2.0, 2.0))


def test_a_time_limit_is_not_treated_as_death():
    ended = column(False, True, False)
    assert_close(losses.advantages(REWARDS, VALUES, ended, ended, 0.5, 0.5), column(1.0, 0.0, 2.0))


@given(st.integers(0, 10_000), st.integers(1, 12), st.floats(0, 1))
def test_with_lambda_one_the_target_is_the_discounted_return(seed, length, gamma):
    torch.manual_seed(seed)
    rewards, values, never = torch.randn(length, 3), torch.randn(length + 1, 3), torch.zeros(length, 3).bool()
    expected = sum(gamma**t * rewards[t] for t in range(length)) + gamma**length * values[-1]
    assert_close(losses.advantages(rewards, values, never, never, gamma, 1.0)[0] + values[0], expected)


def test_the_critic_is_pulled_towards_its_own_steps_return_only():
    values = VALUES.clone().requires_grad_()
    loss = losses.critic_loss(values, column(3.0, 0.0, -3.0))
    loss.backward()
    assert loss.item() == 6
    assert_close(values.grad, column(-2.0, 0.0, 2.0, 0.0))


def test_policy_loss_and_entropy():
    logits = torch.tensor([[[0.25, 0.75]]]).log()
    loss, entropy = losses.policy_loss_and_entropy(logits, column(0), column(2.0))
    assert loss.item() == pytest.approx(2 * math.log(4))
    assert entropy.item() == pytest.approx(0.562335)


def test_standardised_advantages():
    assert_close(losses.standardised(column(1.0, 3.0)), column(-1.0, 1.0) / 1.01)
    assert losses.standardised(column(5.0)).item() == 0


def points(*pairs):
    return torch.tensor(pairs, dtype=torch.float32)[:, None]


def test_intrinsic_reward_averages_the_cosines_of_the_last_goals():
    latents, goals = points((0, 0), (1, 0), (1, 1)), points((1, 0), (0, 1), (-1, 0))
    # One step back the move is (0, 1) along its goal; two back it is (1, 1) against the goal (1, 0).
    expected = {2: (1 + 0.5**0.5) / 2, 1: 1 / 2, 0: 0}
    for age, reward in expected.items():
        assert goal_space.intrinsic_rewards(latents, goals, column(age), 2).item() == pytest.approx(reward)


def test_the_managers_goal_is_judged_by_the_move_a_horizon_later():
    latents, goals = points((0, 0), (0, 4), (3, 4), (3, 0)), points(*[(1, 0)] * 4)
    assert_close(goal_space.goal_alignment(latents, goals, column(0, 1, 2, 3), 2), column(0.6, 0.6, 0.0))
    # With an episode starting at step 2, step 0 sees only as far as step 1, and step 1 sees nothing.
    up = points(*[(0, 1)] * 4)
    assert_close(goal_space.goal_alignment(latents, up, column(0, 1, 0, 1), 2), column(1.0, 0.0, -1.0))


def test_a_move_shorter_than_the_least_counts_in_proportion():
    latents, goals = points((0, 0), (1, 0), (1, 0)), points(*[(1, 0)] * 3)
    assert_close(goal_space.goal_alignment(latents, goals, column(0, 1, 2), 2, least=4), column(0.25, 0.0))


def test_progress_is_the_latest_move_along_the_mean_of_the_last_goals():
    latents, goals = feudal_additions.STEP_LENGTH * points((0, 0), (1, 0), (1.6, 0.8)), points((1, 0), (0, 1), (-1, 0))
    for age, reward in {2: (0.6 + 0.8) / 2, 1: 0.8 / 2, 0: 0}.items():
        assert feudal_additions.progress_rewards(latents, goals, column(age), 2).item() == pytest.approx(reward)
    assert feudal_additions.progress_rewards(-9 * latents, goals, column(2), 2).item() == -1


def test_the_distance_loss_pulls_a_step_together_and_pushes_other_states_apart():
    latents = feudal_additions.STEP_LENGTH * points((0, 0), (3, 0))
    # With one game, a third of the pairs are a state and itself, and the others are three steps apart.
    apart = 2 / 3 * math.log(1 + 3)
    assert feudal_additions.distance_loss(latents, column(True, False)).item() == pytest.approx((3 - 1) ** 2 - apart)
    assert feudal_additions.distance_loss(latents, column(True, True)).item() == pytest.approx(-apart)


def test_novelty_is_how_much_lonelier_a_state_is_than_the_others():
    crowded, alone = math.log(1 + 3), math.log(1 + 1)
    mean = (3 * crowded + alone) / 4
    expected = column(*[mean - crowded] * 3, mean - alone)
    assert_close(feudal_additions.novelty(points((0, 0), (0, 0), (0, 0), (5, 5))), expected)


def test_confidence_intervals():
    for freedom, published in {2: 4.30265, 6: 2.44691, 10: 2.22814, 29: 2.04523}.items():
        assert t_quantile(freedom) == pytest.approx(published, abs=2e-5)
    assert half_width([1, 2, 3]) == pytest.approx(4.302653 / 3**0.5)
    assert half_width([1]) is None
