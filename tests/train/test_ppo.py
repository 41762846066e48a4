"""PPO's mathematics, its group of workers, and Procgen's generalisation tests."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from harness import LEAN
from in_process import new_run, profile_with

from rlaunch.algos import losses
from rlaunch.algos.make import make_agent
from rlaunch.algos.normalisation import RunningStatistics, mean_and_deviation
from rlaunch.algos.ppo_additions import RandomPreferences
from rlaunch.config.stored import public_settings
from rlaunch.envs.base import Spaces
from rlaunch.envs.make import make_env
from rlaunch.train.checkpoint import Checkpoint, Tally, restore_weights
from rlaunch.train.group import Group
from rlaunch.train.hardware import uses_bfloat16
from rlaunch.train.logger import Throughput
from rlaunch.train.player import Player, RolloutBuffer
from rlaunch.train.synchronous import Epochs, minibatches, prepare
from rlaunch.train.weights import Updater


def test_the_clipped_losses_agree_with_worked_examples():
    ratio, advantage = torch.tensor([1.5, 1.5, 0.5, 0.5]), torch.tensor([2.0, -2, 2, -2])
    assert losses.clipped_policy_loss(ratio, advantage, 0.2).item() == pytest.approx(-(2.4 - 3 + 1 - 1.6) / 4)
    values, old, returns = torch.tensor([1.0, -1]), torch.zeros(2), torch.ones(2)
    assert losses.clipped_value_loss(values, old, returns, 0.2).item() == pytest.approx((0.64 + 4) / 2)
    assert losses.clipped_value_loss(values, old, returns, None).item() == 2


def test_an_epoch_takes_every_step_once():
    parts = list(minibatches(10, range(3, 6), 4, 0))
    pairs = [pair for times, envs in parts for pair in zip(times.tolist(), envs.tolist(), strict=True)]
    assert len(parts) == 4 and sorted(pairs) == [(t, env) for t in range(10) for env in range(3)]


def group_of(tmp_path, size):
    (folder := tmp_path / f"group-{size}").mkdir()
    run = new_run(folder, size)
    for rank in range(size):
        run.membership(rank).write("before")
    return [Group(run, rank, "127.0.0.1", lambda: None) for rank in range(size)]


def played(*settings):
    """A profile, a maker of identical agents, and a rollout of four games that such an agent played."""
    base = ["env.id=rlaunch/SparseMaze-v0", "env.size=[16,16]", "env.max_steps=5", "agent.rollout=8", "agent.dense=[8]"]
    profile = profile_with("cartpole-ppo", *base, "agent.impala=[4]", "agent.convolutions=[]", *settings)
    env = make_env(profile.env, range(4), training=True)

    def fresh():
        torch.manual_seed(0)
        agent = make_agent(env.spaces, profile.agent)
        torch.nn.init.normal_(agent.policy.weight)
        return agent

    def make(agent=None):
        agent = agent or fresh()
        if profile.env.augment == "random":
            torch.manual_seed(0)
            agent.before_rollout("random")
        return Updater(agent, profile.optimizer)

    player = Player(fresh(), env, seed=0)
    make(player.agent)  # as in a worker, the player is older than the batch's random convolution
    buffer, random = RolloutBuffer(8, env.observations, player.starts, player.state), np.random.default_rng(0)
    with torch.inference_mode():
        while buffer.steps_left:
            step = player.step(choice := player.choose())
            rewards = random.normal(size=4).astype(np.float32)
            buffer.add(choice.actions, choice.outputs, rewards, step.truncated, step.observations, player.starts)
    return make, buffer.rollout("cpu")


def prepared(agent, rollout, total=lambda sums: sums):
    return prepare(agent, rollout, RunningStatistics(agent, agent.settings), total)


def learn(updater, rollout, group):
    group.join()
    batch = prepared(updater.agent, rollout, group.total)
    return [scalars for _, scalars in Epochs(updater).run(batch, group, 0, lambda: None)]


@pytest.mark.parametrize(
    "setting", ["curiosity.variant=none", "curiosity.variant=action", "ppo.normalise_over=minibatch"]
)
def test_two_workers_give_the_same_update_as_one_with_both_batches(tmp_path, setting):
    make, rollout = played(f"agent.{setting}", "agent.curiosity.hidden=8", "agent.ppo.epochs=2")
    untrained, alone, *pair = (make() for _ in range(4))
    learn(alone, rollout, *group_of(tmp_path, 1))
    halves = [rollout.columns(slice(0, 2)), rollout.columns(slice(2, 4))]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(learn, pair, halves, group_of(tmp_path, 2)))
    assert torch.equal(pair[0].weights.values, pair[1].weights.values)
    torch.testing.assert_close(pair[0].weights.values, alone.weights.values, atol=2e-5, rtol=0)
    assert (alone.weights.values - untrained.weights.values).abs().max() > 2e-3


@pytest.mark.parametrize("augmentation", ["none", "cutout", "cross", "randcrop", "randcuts", "jitter", "random"])
def test_the_first_ratio_of_a_batch_is_one(tmp_path, augmentation):
    make, rollout = played(f"env.augment={augmentation}", "agent.trace=true")
    scalars = learn(make(), rollout, *group_of(tmp_path, 1))
    assert scalars[0]["first_ratio_error"] < 1e-5 < 1e-3 < scalars[-1]["ratio_error"]
    assert ("feature_matching_loss" in scalars[0]) == (augmentation == "random")


@pytest.mark.parametrize("curiosity", ["none", "action"])
def test_a_minibatch_in_parts_gives_the_same_update(tmp_path, monkeypatch, curiosity):
    settings = ("agent.ppo.minibatches=1", "agent.ppo.epochs=2", "agent.curiosity.hidden=8")
    make, rollout = played(f"agent.curiosity.variant={curiosity}", *settings)
    whole, in_parts, (group,) = make(), make(), group_of(tmp_path, 1)
    learn(whole, rollout, group)
    monkeypatch.setattr("rlaunch.train.synchronous.PART_VALUES", 20 * whole.agent.encoder.widest)
    learn(in_parts, rollout, group)
    torch.testing.assert_close(in_parts.weights.values, whole.weights.values, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "setting", ["ppo.normalise_over=batch", "ppo.normalise_over=minibatch", "curiosity.variant=action", "memory=4"]
)
def test_a_replayed_gradient_gives_the_same_weights_over_several_batches(tmp_path, setting):
    weights, (group,) = [], group_of(tmp_path, 1)
    group.join()
    for trace in (True, False):
        make, rollout = played(
            "env.id=CartPole-v1", f"agent.trace={trace}", f"agent.{setting}", "agent.ppo.minibatches=3"
        )
        epochs = Epochs(updater := make())
        for step in range(3):
            batch = prepared(updater.agent, rollout._replace(rewards=rollout.rewards + step))
            weights.append([terms for _, terms in epochs.run(batch, group, step, lambda: None)])
        weights.append(updater.weights.values)
        assert bool(epochs._traced._recordings) == trace
    torch.testing.assert_close(weights[:4], weights[4:], atol=1e-6, rtol=1e-5)


def test_with_memory_learning_meets_each_step_in_the_state_that_acting_did(tmp_path):
    make, rollout = played("agent.memory=6", "agent.ppo.minibatches=2")
    agent = make().agent
    batch = prepared(agent, rollout).batch
    for times, columns in minibatches(8, range(4), 2, 0, agent.sequence_length):
        assert agent.sample_loss(batch, times, columns)[1]["ratio_error"] < 1e-5
    forgetful = batch._replace(rollout=rollout._replace(starts=torch.ones_like(rollout.starts)))
    assert agent.sequence_length == 4 and agent.sample_loss(forgetful, times, columns)[1]["ratio_error"] > 1e-3


def alone(sums):
    return sums


def test_advantages_can_be_standardised_within_each_minibatch():
    make, rollout = played("agent.normalise_advantages=true", "agent.ppo.normalise_over=minibatch")
    agent, steps = make().agent, (torch.tensor([0, 1, 2]), torch.tensor([3, 3, 0]))
    batch, _ = agent.prepare(rollout, alone)
    assert torch.allclose(batch.advantages, batch.returns - batch.values, atol=1e-6)
    batch.advantages[steps] = torch.tensor([1.0, 2, 3])
    assert agent.before_minibatch(batch, *steps, alone).advantages[steps].tolist() == pytest.approx(
        [-(1.5**0.5), 0, 1.5**0.5]
    )


@pytest.mark.parametrize("bootstraps", [True, False])
def test_a_time_limit_can_count_as_an_end(bootstraps):
    make, rollout = played(f"agent.ppo.bootstrap_time_limits={bootstraps}", "agent.normalise_rewards=false")
    agent = make().agent
    torch.nn.init.constant_(agent.critic.bias, 3)
    returns = agent.prepare(rollout, alone)[0].returns
    assert rollout.truncated[4].all() and torch.allclose(returns[4], rollout.rewards[4], atol=1e-5) != bootstraps


def test_the_critic_can_have_a_lambda_of_its_own():
    own = ["agent.gae_lambda=0", "agent.ppo.critic_lambda=1", "agent.gamma=1", "agent.ppo.bootstrap_time_limits=false"]
    make, rollout = played(*own, "agent.normalise_rewards=false", "agent.normalise_advantages=false")
    batch, _ = make().agent.prepare(rollout, alone)
    torch.testing.assert_close(batch.returns[0], rollout.rewards[:5].sum(0))
    torch.testing.assert_close(batch.advantages[0], rollout.rewards[0] + batch.values[1] - batch.values[0])


def test_only_games_that_pay_nothing_get_preferences_until_rewards_are_plenty():
    torch.manual_seed(0)
    preferences, (_, rollout) = RandomPreferences(100, deviation=3), played()
    rewards = torch.zeros(256, 4)
    rewards[100, 0] = 1

    def deviations_after(rewards):
        before = preferences.offsets.clone()
        preferences.observe(rollout._replace(rewards=rewards), alone)
        assert torch.equal(preferences.offsets, before)  # the rollout has yet to be learned from
        preferences.begin_rollout()
        return preferences(torch.zeros(4, 100), slice(4)).std(1).tolist()

    assert deviations_after(rewards) == [0, 0, 0, 0]
    assert deviations_after(rewards) == pytest.approx([0, 3, 3, 3], rel=0.2)
    assert deviations_after(torch.ones(1250, 4)) == deviations_after(torch.zeros(1000, 4)) == [0, 0, 0, 0]


def test_preferences_are_part_of_the_policy_in_training_and_absent_in_evaluation():
    make, rollout = played("agent.ppo.random_preferences=3")
    agent, seen = make().agent, rollout.observations[0]
    agent.preferences.offsets[:4].normal_()
    outputs = torch.stack([agent.act(observations, None, ())[0] for observations in rollout.observations[:-1]]).detach()
    batch, _ = agent.prepare(rollout._replace(outputs=outputs), alone)
    assert agent.sample_loss(batch, torch.tensor([0, 5, 2]), torch.tensor([3, 1, 1]))[1]["ratio_error"] < 1e-5
    plain = agent.eval().act(seen, None, ())[0]
    torch.testing.assert_close((outputs[0] - plain)[:, :-1], agent.preferences.offsets[:4])


@pytest.mark.parametrize(
    ("before", "after", "env_id", "seen"),
    [(3, 3, "CartPole-v1", 70), (3, 3, "CartPole-v0", 0), (0, 3, "CartPole-v1", 0), (3, 0, "CartPole-v1", None)],
)
def test_preferences_can_be_switched_on_or_off_for_saved_weights_and_begin_anew_in_another_game(
    before, after, env_id, seen
):
    spaces = Spaces((4,), 2)
    old, new = (profile_with("cartpole-ppo", f"agent.ppo.random_preferences={value}") for value in (before, after))
    weights, agent = make_agent(spaces, old.agent).state_dict(), make_agent(spaces, new.agent)
    weights.get("preferences.rewards_seen", torch.zeros(1)).fill_(70)
    saved = Checkpoint(profile=public_settings(old), spaces=spaces, tally=Tally(), weights=weights, optimizer={})
    restore_weights(agent, saved, env_id)
    assert torch.equal(agent.policy.weight, weights["policy.weight"])
    assert (agent.preferences and agent.preferences.rewards_seen.item()) == seen


def test_glorot_weights_are_uniform_within_their_bound():
    dense = played("agent.initial_weights=glorot")[0]().agent.encoder.dense[0].weight
    bound = (6 / sum(dense.shape)) ** 0.5
    assert 0.98 * bound < dense.abs().max() <= bound and dense.std().item() == pytest.approx(bound / 3**0.5, rel=0.05)


@pytest.mark.parametrize("has_flag", [True, False])
def test_bfloat16_is_chosen_for_large_pictures_by_the_cpus_flags(monkeypatch, has_flag):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_flag)
    settings = profile_with("procgen-ppo").agent
    pictures, small, vectors = (make_agent(Spaces(s, 2), settings) for s in ((64, 64, 6), (16, 16, 1), (20_000,)))
    chosen = [uses_bfloat16("auto", "cpu", agent) for agent in (pictures, small, vectors, None)]
    assert chosen == [has_flag, False, False, False]
    assert uses_bfloat16("bfloat16", "cpu", small) and not uses_bfloat16("float32", "cpu", pictures)


@pytest.mark.parametrize("discount", ["gamma", "ppo.scale_gamma"])
def test_rewards_are_scaled_by_the_deviation_of_returns_within_episodes(discount):
    make, rollout = played(f"agent.{discount}=0.5")
    agent = make().agent
    scaled = prepared(agent, rollout._replace(rewards=torch.ones(8, 4))).rollout.rewards
    returns = [1, 1.5, 1.75, 1.875, 1.9375, 1, 1.5, 1.75]
    assert mean_and_deviation(agent.reward_normaliser.moments) == pytest.approx((np.mean(returns), np.std(returns)))
    torch.testing.assert_close(scaled, torch.ones(8, 4) / np.std(returns))


@pytest.mark.parametrize("limit", [None, 3])
def test_a_rare_large_reward_keeps_its_size_unless_a_limit_is_set(limit):
    make, rollout = played(f"agent.scaled_reward_limit={limit or 'null'}", "agent.gamma=0")
    rewards = torch.full((8, 4), 0.1)
    rewards[3, 0] = 1000
    agent = make().agent
    for _ in range(9):
        prepared(agent, rollout._replace(rewards=torch.zeros(8, 4)))
    scaled = prepared(agent, rollout._replace(rewards=rewards)).rollout.rewards
    assert scaled.max() == 3 if limit else scaled.max() > 10 and scaled.max() / scaled.min() == pytest.approx(10_000)


def test_the_group_forms_again_after_kills_freezes_and_scaling_and_learns(cli):
    def groups():
        return [line.split()[4] for line in cli.dir().log("worker-0").read_text().splitlines() if "In a group" in line]

    def recover(name, number):
        formed = len(groups())
        cli.until_restarted(name, cli.kill(name, number))
        cli.until(lambda _: len(groups()) > formed)
        cli.until_advanced()

    quick = ["--set", "supervision.stall_timeout=6", "--set", "checkpoints.every_seconds=2"]
    cli.up("cartpole-ppo", *LEAN, *quick, "--set", "target_return=null", "--steps", "1e9", "--seed", 0)
    leader = cli.process("worker-0")["pid"]
    recover("worker-1", signal.SIGSTOP)
    assert cli.process("worker-0")["pid"] == leader and cli.dir().saved_steps()[0] > 0
    recover("worker-0", signal.SIGKILL)
    listening = [c for p in cli.leftovers(0) if p.is_running() for c in p.net_connections() if c.status == "LISTEN"]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    cli.run("scale", "--workers", 1)
    cli.until(lambda status: groups()[-1] == "1" and status["mean_return"] > 150)


def test_the_logged_losses_are_those_of_all_workers(cli):
    # A policy that cannot move loses its mean advantage, which is 0 over the whole batch but not in one worker's half.
    cli.up("cartpole-ppo", *LEAN, "-w", 2, "--steps", 4000, "--seed", 0, "--set", "optimizer.learning_rate=1e-12")
    cli.until(lambda status: status["state"] == "finished")
    scalars = cli.dir().progress.read().scalars
    assert abs(scalars["policy_loss"]) < 1e-4 and scalars["entropy"] == pytest.approx(np.log(2), abs=0.01)


def test_a_procgen_run_follows_held_out_levels_and_eval_tests_intervals(cli):
    small = [
        "env.batch=4",
        "env.max_steps=25",
        "agent.normalise=false",
        "holdout.episodes=2",
        "checkpoints.every_seconds=1",
    ]
    cli.up("fruitbot-augment", *LEAN, "-w", 1, *(f"--set={setting}" for setting in small))
    cli.until(lambda status: "test_return" in status["metrics"])
    cli.run("down")
    last_step = cli.status()["step"] + 300
    cli.run("resume", "--steps", last_step, "--set=learner.precision=bfloat16", "--set=checkpoints.every_seconds=600")
    status, held_out = cli.until(lambda status: status["state"] == "finished"), cli.dir().held_out.read()
    assert (held_out.step, held_out.mean_return) == (status["step"], status["metrics"]["test_return"])
    assert status["step"] >= last_step and cli.dir().progress.read().scalars["first_ratio_error"] > 1e-6
    result = cli.json("eval", "--start-levels", "0, 1000,40", "--episodes", 4, "--plot", "gap.png")
    same, unseen, partly = result["intervals"]
    assert same["returns"] == result["returns"] and (same["trained_on"], unseen["trained_on"]) == (True, False)
    assert partly["trained_on"] and unseen["gap"] == result["mean_return"] - unseen["mean_return"]
    assert unseen["normalised"] == pytest.approx((unseen["mean_return"] + 1.5) / 33.9)
    assert (cli.folder / "gap.png").read_bytes().startswith(b"\x89PNG")
    assert "000 is no level" in cli.refused("eval", "--start-levels", "10,000")
    assert "test return" in cli.run("compare").stdout


def test_the_speed_covers_playing_and_learning_however_long_an_update_takes():
    pace, step = Throughput(), 0
    # Each round plays 4,000 steps in 4 s, and then learns for 96 s.
    for now in range(400):
        if now % 100 < 4:
            step += 1000
            pace.note_steps(now, step, updates=now // 100)
        if now >= 100:
            assert pace.steps_per_second(now, step) == 40
    assert pace.steps_per_second(1200, step) == 7, "in a stall: the 7,000 steps since 200 s"


def test_first_reports_that_arrive_together_give_no_speed_yet():
    pace = Throughput()
    pace.note_steps(1.0, 500, 0)
    pace.note_steps(1.0001, 1000, 0)
    assert pace.steps_per_second(1.0002, 1000) == 0
    assert pace.steps_per_second(1.5, 2500) == 4000
